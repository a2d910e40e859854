"""Drive as Colab mounts it, and telling a real mount from a folder that looks like one."""

import os
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from colab_persist_ext.base.drafts import write_atomically
from colab_persist_ext.base.logs import logged
from colab_persist_ext.checkpoints import FolderStore
from colab_persist_ext.errors import StoreError
from colab_persist_ext.protocol.layout import HOME
from colab_persist_ext.protocol.records import StoreState
from colab_persist_ext.stores.base import Storage
from colab_persist_ext.stores.drive_quota import QuotaWatch

MOUNTING_KERNEL = "mounting-kernel.json"  # Where the kernel that mounts leaves its address.
_FLUSH_SECONDS = 24 * 3600
_UNMOUNT_SECONDS = 30


class MountStore(FolderStore):
    """A folder on the mount, whose room is judged by `quota`."""

    def __init__(self, root: Path, guard: Callable[[], None], quota: QuotaWatch) -> None:
        super().__init__(root, guard)
        self._quota = quota

    def write(self, key: str, source: BinaryIO) -> None:
        super().write(key, source)
        self._quota.note_write(source.tell())

    def free_space(self) -> int | None:
        reported = super().free_space()
        return None if reported is None else self._quota.free(reported)

    def purge(self, key: str) -> None:
        """Empty the file first. The bin counts against the quota, and may keep its last version."""
        path = self._path(key)
        with self._operation("delete from"), suppress(FileNotFoundError):
            self._quota.note_deletion(path.stat().st_size)
            with logged(OSError):  # A full Drive may refuse even this write.
                os.truncate(path, 0)
        self.delete(key)


class MountStorage(Storage):
    kind = "drive"
    durability = "drive_flush_confirmed"
    writes_back = needs_mount = True
    twin = "drive-api"
    offline = "Drive is not mounted. The next cell, save or stop mounts it again."
    _state: StoreState = "unmounted"
    _flushing = False

    @cached_property
    def store(self) -> MountStore:
        return MountStore(self._mount / "MyDrive" / "colab-persist", self._guard, self.quota)

    @property
    def dataset_root(self) -> str:
        return str(self.store.root / "datasets")

    def state(self) -> StoreState:
        if not self._flushing:
            if is_mounted(self._mount):
                self._state = "mounted"
                _failure_file(self._mount).unlink(missing_ok=True)  # A slow mount came after all.
            elif self._state == "mounted" or self.is_out_of_reach:
                self._state = "broken"
        return self._state

    @property
    def is_out_of_reach(self) -> bool:
        return _failure_file(self._mount).exists()

    def twin_holds(self, project: str) -> bool:
        return (self._mount / "MyDrive" / "colab-persist-api" / project).exists()

    def mount_id(self) -> str:
        with suppress(FileNotFoundError):
            return _id_file(self._mount).read_text()
        return ""

    def purge(self, key: str) -> None:
        self.store.purge(key)

    def flush(self) -> None:
        self._guard()  # With nothing mounted, a flush may report success.
        self._flushing = True
        try:
            flush_drive(self._mount)
            self._state = "flushed"
            self.quota.note_flush()
        finally:
            self._flushing = False

    @property
    def _mount(self) -> Path:
        assert self.reach.mount is not None
        return self.reach.mount

    def _guard(self) -> None:
        if not is_mounted(self._mount):
            raise StoreError(self.offline)


def is_mounted(path: Path) -> bool:
    """Whether Drive is there and answers. A dead mount stays in the table, and gives errno 107."""
    try:
        return os.path.ismount(path) and in_mount_table(path) and (path / "MyDrive").is_dir()
    except OSError:
        return False


def in_mount_table(path: Path) -> bool:
    try:
        with open("/proc/mounts") as table:
            return any(line.split()[1:3] == [str(path), "fuse.drive"] for line in table)
    except FileNotFoundError:
        return False


def mount_drive(path: Path, seconds: float, mount: Callable[..., object]) -> None:
    """`mount` is Colab's own function. A failure stays on record until a mount succeeds."""
    try:
        if not is_mounted(path):
            _mount_anew(path, seconds, mount)
    except StoreError:
        with logged(OSError):
            _failure_file(path).touch()
        raise
    _failure_file(path).unlink(missing_ok=True)


def _mount_anew(path: Path, seconds: float, mount: Callable[..., object]) -> None:
    dead = in_mount_table(path)
    if not dead and path.is_dir() and any(path.iterdir()):
        # Code wrote here while Drive was away. Those files block a mount, or pass for one.
        path.rename(path.with_name(f"drive-not-mounted-{time.time_ns()}"))
    write_atomically(_id_file(path), os.urandom(6).hex())
    try:
        mount(str(path), force_remount=dead, timeout_ms=int(seconds * 1000))
    except Exception as error:
        raise StoreError(f"Drive did not mount: {error}.") from error
    if not is_mounted(path):
        raise StoreError(f"Drive reported a mount, but {path} is a plain folder.")


def flush_drive(path: Path) -> None:
    """Upload all and unmount. We run Drive's program, since a cell can break `google.colab`."""
    root = Path(os.environ["CLOUDSDK_CONFIG"]).resolve().parents[1]
    options = ["--push_changes_and_quit", "--single_process", f"--timeout_sec={_FLUSH_SECONDS}"]
    try:
        flush = subprocess.run([root / "opt/google/drive/drive", *options], capture_output=True)
    except OSError as error:
        raise StoreError(f"Drive's own program did not start ({error}). Try again.") from error
    if flush.returncode:
        raise StoreError(
            f"Drive did not flush (exit code {flush.returncode}). Check that it has room."
        )
    deadline = time.monotonic() + _UNMOUNT_SECONDS
    while in_mount_table(path):
        if time.monotonic() > deadline:
            raise StoreError("Drive reported a flush, but is still mounted.")
        time.sleep(0.05)


def _id_file(path: Path) -> Path:
    return path.parent / HOME / "mount-id"


def _failure_file(path: Path) -> Path:
    return path.parent / HOME / "mount-failed"
