"""The store as this runtime reaches it: whether it can be written, and what a write is worth."""

import functools
import time
from pathlib import Path

from colab_persist_ext.checkpoints import FolderStore, Store
from colab_persist_ext.errors import StoreError
from colab_persist_ext.protocol.layout import Layout
from colab_persist_ext.protocol.records import DURABILITY, Setup, StoreState
from colab_persist_ext.protocol.wire import StoreOfflineError
from colab_persist_ext.vm import drive
from colab_persist_ext.vm.history import wrong_store


class Storage:
    """A store whose writes are safe as soon as a save returns."""

    writes_back = False
    offline = ""

    def __init__(self, store: Store, durability: str, dataset_root: str) -> None:
        self.store = store
        self.durability = durability
        self.dataset_root = dataset_root

    def state(self) -> StoreState:
        return "mounted"

    def require(self) -> None:
        if self.state() != "mounted":
            raise StoreOfflineError(self.offline)

    def refuse_foreign(self, project: str) -> None:
        """Raise if a project that has no checkpoints here has some in the other Drive store."""

    def mount_id(self) -> str:
        """Saves that were not flushed are gone once this has changed."""
        return ""

    def settle(self) -> None:
        """Runs after every save."""

    def flush(self) -> None:
        """Make all saves so far durable."""


class FolderStorage(Storage):
    def __init__(self, folder: Path) -> None:
        self._folder_store = FolderStore(folder)
        super().__init__(self._folder_store, DURABILITY["folder"], str(folder / "datasets"))

    def settle(self) -> None:
        self._folder_store.sync()


class MountStorage(Storage):
    writes_back = True
    offline = "Drive is not mounted. The next cell, save or stop mounts it again."

    def __init__(self, mount: Path) -> None:
        folder = mount / "MyDrive" / "colab-persist"
        store = FolderStore(folder, self._guard)
        super().__init__(store, DURABILITY["drive"], str(folder / "datasets"))
        self._mount = mount
        self._state: StoreState = "unmounted"
        self._flushing = False

    def state(self) -> StoreState:
        if not self._flushing:
            if drive.is_mounted(self._mount):
                self._state = "mounted"
            elif self._state == "mounted":
                self._state = "broken"
        return self._state

    def refuse_foreign(self, project: str) -> None:
        if (self._mount / "MyDrive" / "colab-persist-api" / project).exists():
            raise wrong_store(project, "drive-api")

    def mount_id(self) -> str:
        return drive.mount_id(self._mount)

    def flush(self) -> None:
        self._guard()  # With nothing mounted, a flush may report success.
        self._flushing = True
        try:
            drive.flush_drive(self._mount)
            self._state = "flushed"
        finally:
            self._flushing = False

    def _guard(self) -> None:
        if not drive.is_mounted(self._mount):
            raise StoreError(self.offline)


class ApiStorage(Storage):
    offline = "The Drive token has lapsed, so saves are paused. Any client's next call renews it."

    def __init__(self, access_file: Path) -> None:
        from colab_persist_ext.checkpoints.drive_api import DriveAccess, DriveApiStore

        self._access = functools.partial(DriveAccess.read, access_file)
        self._file = access_file
        super().__init__(DriveApiStore(self._access), DURABILITY["drive-api"], "drive-api:")

    def state(self) -> StoreState:
        if not self._file.exists():
            return "unmounted"
        return "mounted" if self._access().expires_at > time.time() else "broken"


def open_storage(setup: Setup, layout: Layout) -> Storage | None:
    """`None` on an ephemeral runtime, which saves nothing."""
    if setup.store == "drive":
        return MountStorage(layout.drive)
    if setup.store == "drive-api":
        return ApiStorage(layout.drive_access)
    return FolderStorage(Path(setup.folder)) if setup.folder else None
