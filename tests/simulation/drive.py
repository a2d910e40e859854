"""The stand-in's Drive, mounted on simulated machines, and uploading by the controlled clock."""

import shutil
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from colab_persist_ext.checkpoints import (
    FolderStore,
    Repository,
    repository,
)
from colab_persist_ext.checkpoints.format import layout
from colab_persist_ext.checkpoints.saving import save
from colab_persist_ext.checkpoints.upkeep import compaction
from colab_persist_ext.errors import StoreError
from colab_persist_ext.stores import drive_mount
from tests.simulation.world import SimulatedProvider, World, simulated
from tests.standin.drive import Drive, Mount
from tests.support.stand_ins import stand_ins

SCALE = 1000  # Real sizes are this many times larger.


class SimulatedDrive(Drive):
    """A new file reaches Google `upload_seconds` after it was written, and a delete sooner."""

    upload_seconds, delete_seconds = 600, 0

    def __init__(self, world):
        (root := world.folder / "google").mkdir()
        super().__init__(root)
        self._world = world
        self._mounts = {}
        self._seen_at = {}
        self.repository = Repository(FolderStore(self.folder / "colab-persist"), "default")

    def connect(self, machine):
        mount = self._mounts[machine.layout.drive] = Mount(self, machine.root)

        def colabs_mount(path, force_remount, timeout_ms):
            mount.attach(Path(path))

        machine.mount_drive = partial(
            drive_mount.mount_drive, machine.layout.drive, mount=colabs_mount
        )

    def sync(self, after_each=lambda: None):
        """Let the changes through that have waited long enough. Manifests go before their packs."""
        now, (machine,) = self._world.clock.time(), self._world.live
        mount = self._mounts[machine.layout.drive]
        self._seen_at = {path: self._seen_at.get(path, now) for path in mount.pending()}
        for path, seen_at in self._seen_at.items():
            is_file = (mount.folder / path).is_file()
            if now >= seen_at + (self.upload_seconds if is_file else self.delete_seconds):
                mount.upload(only=path.__eq__)
                after_each()

    def reclaim(self):
        self._mounts[self._world.live[0].layout.drive].detach()
        self._world.reclaim()

    def install(self, patch):
        def disk_usage(path):
            if self.quota and any(Path(path).is_relative_to(root) for root in self._mounts):
                return SimpleNamespace(total=self.quota, free=self.free)
            return real_disk_usage(path)

        def flush_drive(path):
            if not self._mounts[path].flush():
                raise StoreError(f"Drive did not take {self._mounts[path].pending()}.")

        real_disk_usage = shutil.disk_usage
        patch(shutil, "disk_usage", disk_usage)
        patch(drive_mount, "is_mounted", lambda path: self._mounts[path].state == "mounted")
        patch(drive_mount, "flush_drive", flush_drive)
        patch(compaction, "_SMALL_PACK", compaction._SMALL_PACK // SCALE)
        for module in (layout, repository, save):  # So that checkpoints and packs grow old.
            patch(module, "time", self._world.clock)


class DriveProvider(SimulatedProvider):
    stores = ("drive",)

    def allocate(self, key, hardware, timeout):
        granted = super().allocate(key, hardware, timeout)
        World.current.drive.connect(World.current.machines[key])
        return granted

    def authorize_drive(self, endpoint):
        return None


@contextmanager
def simulated_with_drive(folder):
    with simulated(folder, DriveProvider) as world, stand_ins() as patch:
        world.drive = SimulatedDrive(world)
        world.drive.install(patch)
        try:
            yield world
        finally:
            for mount in list(world.drive.mounts):
                mount.detach()
