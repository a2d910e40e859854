"""Makes a restored folder appear all at once, or not at all."""

import os
import shutil
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ..errors import CheckpointError, InvalidRequestError
from ..events import format_bytes
from .tree import Tree

_BLOCK = 4096


def is_vacant(target: Path) -> bool:
    """Missing, or nothing but empty folders."""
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
            f"a new folder, or roll a workspace back with --replace."
        )


class Stage:
    """A private folder beside `target`, in which `folder` is filled and then moved into place."""

    def __init__(self, target: Path) -> None:
        self._target = target.resolve()
        self._target.parent.mkdir(parents=True, exist_ok=True)
        self._private = self._target.with_name(f".{self._target.name[:64]}.restoring")
        self.folder = self._private / "new"
        self._displaced = self._private / "old"
        if self._displaced.exists() and not self._target.exists():
            self._displaced.rename(self._target)  # A kill came between the two renames.
        self.close()
        self._private.mkdir(mode=0o700)
        self.folder.mkdir()

    def require_room(self, trees: Iterable[Tree]) -> None:
        needed = sum(entry.size + _BLOCK for tree in trees for entry in tree.values())
        free = shutil.disk_usage(self.folder).free
        if needed > free:
            raise CheckpointError(
                f"The checkpoint needs {format_bytes(needed)}, and the disk of {self._target} has "
                f"{format_bytes(free)} free. Free some space, or restore somewhere else."
            )

    def publish(self, *, replace: bool, carry_over: Iterable[str] = ()) -> None:
        """`carry_over` names what no checkpoint holds, and so must outlive the old folder."""
        if not replace:
            require_vacant(self._target)
        if not self._target.exists():
            self.folder.rename(self._target)
            return
        shutil.copymode(self._target, self.folder)
        if not replace and os.path.samefile(self._target, os.curdir):
            self._fill_in_place()  # A swap would strand the caller's shell in a deleted folder.
            return
        self._target.rename(self._displaced)
        try:
            self.folder.rename(self._target)
        except BaseException:
            self._displaced.rename(self._target)
            raise
        for path in carry_over:
            self._carry_over(path.removesuffix("/"))

    def close(self) -> None:
        if self._private.exists():
            _remove(self._private)

    def _fill_in_place(self) -> None:
        for folder, _, _ in os.walk(self._target, topdown=False):
            if folder != str(self._target):
                os.rmdir(folder)
        for child in list(self.folder.iterdir()):
            child.rename(self._target / child.name)

    def _carry_over(self, path: str) -> None:
        destination = self._target / path
        blocked = any(
            (above := self._target / parent).is_symlink() or above.is_file()
            for parent in Path(path).parents
        )
        if blocked or os.path.lexists(destination):
            return
        destination.parent.mkdir(parents=True, exist_ok=True)
        before = destination.parent.stat()
        with suppress(FileNotFoundError):
            (self._displaced / path).rename(destination)
        os.utime(destination.parent, ns=(before.st_atime_ns, before.st_mtime_ns))


def _remove(root: Path) -> None:
    shutil.rmtree(root, ignore_errors=True)
    # What is left is read-only: folders on POSIX, files on Windows.
    for folder, folders, files in os.walk(root):
        for name in folders if os.name == "posix" else files:
            if not os.path.islink(location := os.path.join(folder, name)):
                with suppress(OSError):
                    os.chmod(location, stat.S_IRWXU)
    shutil.rmtree(root, ignore_errors=True)
