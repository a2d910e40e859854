"""Makes a restored folder appear all at once, or not at all."""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterable
from pathlib import Path

from colab_persist_ext.base.logs import logged
from colab_persist_ext.checkpoints.format.tree import Tree
from colab_persist_ext.errors import CheckpointError, InvalidRequestError
from colab_persist_ext.events import format_bytes

_BLOCK = 4096


def is_vacant(target: Path) -> bool:
    """Whether `target` is missing, or holds nothing but empty folders."""
    if not os.path.lexists(target):
        return True
    folders = [str(target)]
    try:
        while folders:
            with os.scandir(folders.pop()) as entries:
                for entry in entries:
                    if not entry.is_dir(follow_symlinks=False):
                        return False
                    folders.append(entry.path)
    except OSError:
        return False
    return True


def require_vacant(target: Path) -> None:
    if not is_vacant(target):
        raise InvalidRequestError(
            f"{target} is not an empty folder, and a restore never overwrites. Restore into "
            "a new folder."
        )


class StagingFolder:
    """A private folder beside `target`, in which `folder` is filled and then moved into place."""

    def __init__(self, target: Path) -> None:
        self._target = target.resolve()
        if os.path.ismount(self._target):
            raise InvalidRequestError(f"{target} is a mount point. Restore into a folder in it.")
        self._target.parent.mkdir(parents=True, exist_ok=True)
        prefix = f".{self._target.name[:48]}.restoring-"
        leftovers = [path for path in self._target.parent.iterdir() if path.name.startswith(prefix)]
        self._private = Path(tempfile.mkdtemp(prefix=prefix, dir=self._target.parent))
        for leftover in leftovers:  # From restores that were killed.
            with logged(OSError):
                # Rename it first, so that a restore that is still running fails and publishes
                # nothing.
                _remove(leftover.rename(self._private / "leftover"))
        self.folder = self._private / "new"
        self.folder.mkdir()

    def require_room(self, trees: Iterable[Tree]) -> None:
        needed = sum(entry.size + _BLOCK for tree in trees for entry in tree.values())
        free = shutil.disk_usage(self.folder).free
        if needed > free:
            raise CheckpointError(
                f"The checkpoint needs {format_bytes(needed)}, and the disk of {self._target} has "
                f"{format_bytes(free)} free. Free some space, or restore somewhere else."
            )

    def publish(self) -> None:
        """Move the restored folder to the target, which must be vacant. No file can be deleted."""
        require_vacant(self._target)
        if self._target.exists():
            shutil.copymode(self._target, self.folder)
            *inner, _ = (folder for folder, _, _ in os.walk(self._target, topdown=False))
            for folder in inner:
                os.rmdir(folder)
            if os.path.samefile(self._target, os.curdir):
                # A swap would strand the caller's shell in a deleted folder.
                for child in list(self.folder.iterdir()):
                    child.rename(self._target / child.name)
                return
            self._target.rmdir()
        self.folder.rename(self._target)

    def replace(self, unsaved: Iterable[str] = ()) -> Path | None:
        """Replace the target, and carry over its `unsaved` paths, which no checkpoint holds.

        If one of them is in the way of a restored path, the old folder is kept, and its path
        returned.
        """
        if not self._target.exists():
            self.folder.rename(self._target)
            return None
        shutil.copymode(self._target, self.folder)
        old = self._target.with_name(f"{self._target.name[:48]}.replaced-{os.urandom(4).hex()}")
        self._target.rename(old)
        try:
            self.folder.rename(self._target)
        except BaseException:
            old.rename(self._target)
            raise
        stranded = [path for path in unsaved if not _move(Path(path), old, self._target)]
        if stranded:
            return old
        old.rename(self._private / "old")
        return None

    def close(self) -> None:
        _remove(self._private)


def _move(path: Path, old: Path, new: Path) -> bool:
    destination = new / path
    if os.path.lexists(destination) or any((new / above).is_symlink() for above in path.parents):
        return False
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        before = destination.parent.stat()
        (old / path).rename(destination)
        os.utime(destination.parent, ns=(before.st_atime_ns, before.st_mtime_ns))
    except OSError:
        return not os.path.lexists(old / path)
    return True


def _remove(root: Path) -> None:
    shutil.rmtree(root, ignore_errors=True)
    # What is left is read-only: folders on POSIX, files on Windows.
    for folder, folders, files in os.walk(root):
        for name in folders if os.name == "posix" else files:
            if not os.path.islink(location := os.path.join(folder, name)):
                with logged(OSError):
                    os.chmod(location, stat.S_IRWXU)
    shutil.rmtree(root, ignore_errors=True)
