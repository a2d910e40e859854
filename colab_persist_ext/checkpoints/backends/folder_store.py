"""A store in a folder: on a local disk, in a synced folder, or on the Drive mount."""

import errno
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from colab_persist_ext.base.logs import logged
from colab_persist_ext.checkpoints.backends.store import MissingObjectError
from colab_persist_ext.errors import InvalidRequestError, StoreError

_FULL = "Free some space there (on Drive, empty the bin too), then try again."
_DISCONNECTED = "If this is Drive, mount it again; then try again."
_FORBIDDEN = "Check the folder's permissions, or choose another store."
_NEXT_STEPS: dict[int | None, str] = {
    errno.ENOSPC: _FULL,
    errno.EDQUOT: _FULL,
    errno.ENOTCONN: _DISCONNECTED,
    errno.EIO: _DISCONNECTED,
    errno.EACCES: _FORBIDDEN,
    errno.EROFS: _FORBIDDEN,
}


class FolderStore:
    """Each object is a file under `root`, which the first write creates.

    `guard` runs before and after each operation, and raises `StoreError` if `root` is not on
    the disk that it should be on. Without one, an absent mount would read as an empty store.
    """

    def __init__(self, root: Path, guard: Callable[[], None] | None = None) -> None:
        self.root = root
        self._guard = guard or (lambda: None)
        self._unsynced: set[Path] = set()

    def list(self, folder: str) -> dict[str, int]:
        with self._operation("list"):
            return dict(self._walk(folder)) if self._exists(folder) else {}

    def folders(self) -> set[str]:
        with self._operation("list"), suppress(FileNotFoundError):
            return {entry.name for entry in os.scandir(self.root) if entry.is_dir()}
        return set()

    def read(self, key: str, offset: int = 0, length: int | None = None) -> bytes:
        path = self._path(key)
        with self._operation("read from"), suppress(FileNotFoundError), path.open("rb") as file:
            file.seek(offset)
            return file.read(length)
        raise MissingObjectError(f"{key} is not in the store at {self.root}.")

    def write(self, key: str, source: BinaryIO) -> None:
        path = self._path(key)
        with self._operation("write to"):
            path.parent.mkdir(parents=True, exist_ok=True)
            file = path.open("xb")
            try:
                with file:
                    shutil.copyfileobj(source, file, 1 << 20)
                    _start_writeback(file)
            except BaseException:
                with logged(OSError):
                    path.unlink()
                raise
        self._unsynced.add(path)

    def delete(self, key: str) -> None:
        with self._operation("delete from"):
            self._path(key).unlink(missing_ok=True)
        self._unsynced.discard(self._path(key))

    def free_space(self) -> int | None:
        with self._operation("measure"):
            existing = next(path for path in self._path("_").absolute().parents if path.exists())
            usage = shutil.disk_usage(existing)
        return usage.free if usage.total else None

    def sync(self) -> None:
        """Force what this object wrote onto the disk. On the Drive mount that proves nothing."""
        written = set(self._unsynced)
        with self._operation("sync"):
            for path in written:
                _fsync(path, os.O_RDWR)
            if os.name == "posix":
                above = {folder for path in written for folder in path.parents}
                for folder in above.difference(self.root.parent.parents):
                    with logged(PermissionError):  # The one above the root may not be ours.
                        _fsync(folder, os.O_RDONLY)
        self._unsynced -= written

    def _path(self, key: str) -> Path:
        parts = key.split("/")
        if any(part in ("", ".", "..") or "\\" in part or ":" in part for part in parts):
            raise InvalidRequestError(f"{key!r} is not a key. Use plain names joined by slashes.")
        return self.root.joinpath(*parts)

    def _exists(self, key: str) -> bool:
        # Path.exists() also says no for some failures, which must not read as an empty store.
        try:
            self._path(key).stat()
        except FileNotFoundError:
            return False
        return True

    def _walk(self, folder: str) -> Iterator[tuple[str, int]]:
        with os.scandir(self.root / folder) as entries:
            for entry in entries:
                key = f"{folder}/{entry.name}"
                if entry.is_dir():
                    yield from self._walk(key)
                else:
                    with suppress(FileNotFoundError):  # Pruned a moment ago.
                        yield key, entry.stat().st_size

    @contextmanager
    def _operation(self, verb: str) -> Iterator[None]:
        self._guard()
        try:
            yield
        except OSError as error:
            self._guard()
            step = _NEXT_STEPS.get(error.errno, "Check that it is a folder that you can reach.")
            cause = error.strerror or error
            raise StoreError(f"Cannot {verb} the store at {self.root}: {cause}. {step}") from error
        self._guard()


def _start_writeback(file: BinaryIO) -> None:
    """Ask the disk to start writing now, while the next pack is made. A mount may ignore this."""
    if sys.platform == "linux":
        with logged(OSError):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _fsync(path: Path, flags: int) -> None:
    with suppress(FileNotFoundError):  # Pruned since it was written.
        descriptor = os.open(path, flags)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
