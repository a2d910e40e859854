"""Walks a folder and notes what is there, without reading any file."""

import os
import stat
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import CheckpointError
from ..events import format_bytes
from .exclusions import IGNORE_FILE, Exclusions
from .tree import Entry, Tree, printable

TICK_NS = 20_000_000
_COARSE_TICK_NS = 2_000_000_000

Stamp = tuple[int, int, int, int, int]
"""Size first. While this stays the same, a file that had settled has the same content."""


def stamp_of(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mode, status.st_mtime_ns, changed_at(status), status.st_ino


def changed_at(status: os.stat_result) -> int:
    """Programs can set the mtime back but not the ctime, which Windows lacks."""
    return status.st_mtime_ns if os.name == "nt" else status.st_ctime_ns


def has_settled(stamp: Stamp) -> bool:
    """File clocks move in ticks, so a second write in the same tick leaves the same stamp."""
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
        largest = ", ".join(f"{printable(p)} ({format_bytes(n)})" for p, n in sizes.most_common(5))
        raise CheckpointError(
            f"The workspace holds {format_bytes(self.size)}, over the limit of "
            f"{format_bytes(limit)}. The largest parts are {largest}. Move them out, "
            f"list them in {IGNORE_FILE}, or raise the limit."
        )


def scan(root: Path | None, rules: Exclusions | None = None, skip: tuple[Path, ...] = ()) -> Scan:
    """`skip` names folders that may lie inside `root` and must not be saved, such as the store."""
    found = Scan(root)
    if root is None or not root.exists():
        return found
    base = root.resolve()
    inside = [path for path in map(Path.resolve, skip) if path.is_relative_to(base)]
    skipped = {path.relative_to(base).as_posix() for path in inside}
    folders = [""]
    while folders:
        folder = folders.pop()
        try:
            names = os.listdir(f"{root}/{folder}")
        except OSError as error:
            if not folder:
                raise
            if not isinstance(error, FileNotFoundError):
                found.unreadable.append(folder[:-1])
            continue
        for name in names:
            path = folder + name
            try:
                if _note(found, path, rules, path in skipped):
                    folders.append(path + "/")
            except FileNotFoundError:
                continue
            except OSError:
                found.unreadable.append(path)
    return found


def _note(found: Scan, path: str, rules: Exclusions | None, skipped: bool) -> bool:
    """Add `path` to the scan, and say whether it is a folder to enter."""
    location = f"{found.root}/{path}"
    status = os.lstat(location)
    is_folder = stat.S_ISDIR(status.st_mode)
    if skipped or (rules and rules.excludes(path, is_folder)):
        found.left_out.append(path + "/" * is_folder)
        return False
    if stat.S_ISREG(status.st_mode):
        found.files[path] = stamp_of(status)
    elif is_folder:
        found.others[path] = Entry("folder", stat.S_IMODE(status.st_mode), status.st_mtime_ns)
    elif stat.S_ISLNK(status.st_mode):
        found.others[path] = Entry("link", 0o777, status.st_mtime_ns, (), os.readlink(location))
    else:
        found.left_out.append(path)  # A socket, pipe or device.
    return is_folder
