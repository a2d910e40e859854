"""Writes a tree into a new, empty folder."""

import os
from collections import Counter, defaultdict
from pathlib import Path

from colab_persist_ext.checkpoints.format.pack_reader import Data, PackReader
from colab_persist_ext.checkpoints.format.tree import Chunk, Entry, Tree, display_name
from colab_persist_ext.checkpoints.progress import Meter
from colab_persist_ext.checkpoints.restoring.file_systems import NOT_ON_WINDOWS
from colab_persist_ext.checkpoints.saving.scan import Stamp, stamp_of
from colab_persist_ext.errors import CheckpointError

_WRITE = os.O_WRONLY | getattr(os, "O_BINARY", 0)
_CREATE = os.O_CREAT | os.O_EXCL


def extract(tree: Tree, folder: Path, reader: PackReader, meter: Meter) -> dict[str, Stamp]:
    """Write `tree` into `folder`, and return the stamp of each file.

    Nothing can land outside `folder`: each name is created exclusively, inside a folder that was
    made here, and links come after all content.
    """
    if os.name == "nt":
        refuse_names_invalid_on_windows(tree)
    places: defaultdict[Chunk, list[tuple[str, int]]] = defaultdict(list)
    for path, entry in tree.items():
        if entry.kind == "folder":
            os.mkdir(f"{folder}/{path}")
        elif entry.kind == "file" and len(entry.chunks) != 1:
            _write(f"{folder}/{path}", _CREATE, 0, b"")
        offset = 0
        for chunk in entry.chunks:
            places[chunk].append((path, offset))
            offset += chunk.size

    def write(chunk: Chunk, blob: memoryview) -> Chunk:
        data = reader.decode(chunk, blob)
        for path, offset in places[chunk]:
            _write(f"{folder}/{path}", _CREATE if len(tree[path].chunks) == 1 else 0, offset, data)
        return chunk

    written: Counter[str] = Counter()
    for chunk in reader.map(write, places):
        for path, _ in places[chunk]:
            written[path] += 1
            meter.advance(int(written[path] == len(tree[path].chunks)), chunk.size)

    for path, entry in tree.items():
        if entry.kind == "link":
            os.symlink(entry.target.replace("/", os.sep), f"{folder}/{path}")
        if entry.kind != "folder" and not entry.chunks:
            meter.advance(files=1)
    stamps = {}
    for path, entry in reversed(tree.items()):  # A folder's mode may lock us out of it.
        _apply_metadata(f"{folder}/{path}", entry)
        if entry.kind == "file":
            stamps[path] = stamp_of(os.lstat(f"{folder}/{path}"))
    return stamps


def refuse_names_invalid_on_windows(tree: Tree) -> None:
    if path := next(filter(NOT_ON_WINDOWS.search, tree), None):
        raise CheckpointError(
            f"Windows cannot hold a file named {display_name(path)!r}. Restore on Linux, macOS or "
            f"WSL, or rename the file on the runtime and save again."
        )


def _write(location: str, flags: int, offset: int, data: Data) -> None:
    # This takes three system calls where open() takes six, and each one gives up the GIL.
    descriptor = os.open(location, _WRITE | flags, 0o600)
    try:
        if offset:
            os.lseek(descriptor, offset, os.SEEK_SET)
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(descriptor, rest) :]
    finally:
        os.close(descriptor)


def _apply_metadata(location: str, entry: Entry) -> None:
    times = entry.mtime_ns, entry.mtime_ns
    if entry.kind != "link":
        os.utime(location, ns=times)
        os.chmod(location, entry.mode)
    elif os.utime in os.supports_follow_symlinks:
        os.utime(location, ns=times, follow_symlinks=False)
