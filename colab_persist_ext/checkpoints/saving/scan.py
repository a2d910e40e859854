"""Walks a folder and notes what is there, without reading any file."""

import os
import stat
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from colab_persist_ext.checkpoints.format.tree import Entry, Tree, display_name
from colab_persist_ext.checkpoints.saving.exclusions import IGNORE_FILE
from colab_persist_ext.checkpoints.saving.secrecy import SecretSearch
from colab_persist_ext.errors import CheckpointError
from colab_persist_ext.events import format_bytes

TICK_NS = 20_000_000
_COARSE_TICK_NS = 2_000_000_000

Stamp = tuple[int, int, int, int, int]
"""A file's size, mode, times and inode. If it `has_settled`, an equal stamp means equal content."""


def stamp_of(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mode, status.st_mtime_ns, changed_at(status), status.st_ino


def changed_at(status: os.stat_result) -> int:
    """When the file last changed: its ctime, which programs cannot set, or on Windows its mtime."""
    return status.st_mtime_ns if os.name == "nt" else status.st_ctime_ns


def has_settled(stamp: Stamp) -> bool:
    """Whether the file clock has ticked since the change, so that a new write would show."""
    changed = stamp[3]
    tick = TICK_NS if changed % 10_000_000 else _COARSE_TICK_NS
    return time.time_ns() - changed > tick


@dataclass
class Scan:
    root: Path | None
    files: dict[str, Stamp] = field(default_factory=dict)
    others: Tree = field(default_factory=dict)
    """Folders and links, which have no content to read."""
    left_out: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(stamp[0] for stamp in self.files.values())

    @property
    def is_empty(self) -> bool:
        only_folders = all(entry.kind == "folder" for entry in self.others.values())
        return only_folders and not self.files and not self.unreadable

    def refuse_over(self, limit: int) -> None:
        if self.size <= limit:
            return
        sizes: Counter[str] = Counter()
        for path, stamp in self.files.items():
            sizes["".join(path.partition("/")[:2])] += stamp[0]
        largest = ", ".join(
            f"{display_name(p)} ({format_bytes(n)})" for p, n in sizes.most_common(5)
        )
        raise CheckpointError(
            f"The workspace holds {format_bytes(self.size)}, over the limit of "
            f"{format_bytes(limit)}. The largest parts are {largest}. Move them out, "
            f"list them in {IGNORE_FILE}, or raise the limit."
        )


def scan(root: Path | None, secrets: SecretSearch, excludes: Callable[[str, bool], bool]) -> Scan:
    """Walk `root`. `excludes` gets each path, and whether it is a folder."""
    found = Scan(root)

    def visit(path: str) -> None:
        location = f"{root}/{path}"
        status = os.lstat(location)
        mode, is_folder = status.st_mode, stat.S_ISDIR(status.st_mode)
        target = os.readlink(location) if stat.S_ISLNK(mode) else ""
        if excludes(path, is_folder) or secrets.appear_in(f"{path}\0{target}"):
            found.left_out.append(path + "/" * is_folder)
        elif stat.S_ISREG(mode):
            found.files[path] = stamp_of(status)
        elif is_folder:
            found.others[path] = Entry("folder", stat.S_IMODE(mode), status.st_mtime_ns)
            pending.extend(f"{path}/{name}" for name in os.listdir(location))
        elif target:
            found.others[path] = Entry("link", 0o777, status.st_mtime_ns, (), target)
        else:
            found.left_out.append(path)  # A socket, pipe or device.

    pending = os.listdir(root) if root and root.exists() else []
    while pending:
        path = pending.pop()
        try:
            visit(path)
        except (FileNotFoundError, NotADirectoryError):
            continue  # Removed since its folder was listed.
        except OSError:
            found.unreadable.append(path)
    return found
