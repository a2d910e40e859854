"""Copying files in batches, the same way in both directions.

A batch is a run of slices of files and one blob of their bytes, so that thousands of small files
share a request and a large one needs no second copy on either disk.
"""

import hashlib
import itertools
import os
import stat
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from colab_persist_ext.checkpoints.format.chunker import cut_at_word, split
from colab_persist_ext.checkpoints.format.tree import Tree
from colab_persist_ext.errors import TransferError
from colab_persist_ext.protocol.records import FileChunk, FileEntry, FileTree, Slice

BATCH_BYTES = 16 << 20
_BATCH_FILES = 5000


def scan(root: Path, skip: Callable[[str, bool], bool] = lambda path, is_folder: False) -> FileTree:
    """List a file or a folder. Links inside it, and what `skip` picks, are left out."""
    entries: list[FileEntry] = []
    left_out: list[str] = []

    def visit(location: str, path: str, info: os.stat_result) -> None:
        is_folder = stat.S_ISDIR(info.st_mode)
        if not (is_folder or stat.S_ISREG(info.st_mode)) or (path and skip(path, is_folder)):
            left_out.append(path)
            return
        children = sorted(os.scandir(location), key=lambda child: child.name) if is_folder else []
        if not children:
            entries.append(_entry(path, info))
        for child in children:
            below = f"{path}/{child.name}" if path else child.name
            visit(child.path, below, child.stat(follow_symlinks=False))

    with _explained(f"read {root}"):
        if root.exists():
            visit(str(root), "", root.stat())
    return FileTree(tuple(entries), tuple(left_out))


def listing_of(tree: Tree, root: str) -> FileTree:
    """What `scan` would find at `root`, in a checkpoint's tree."""
    entries, links = [], []
    parents = {path.rpartition("/")[0] for path in tree}
    for path, entry in sorted(tree.items()):
        if path not in parents and f"{path}/".startswith(f"{root}/".lstrip("/")):
            below = path[len(root) :].lstrip("/")
            kind = stat.S_IFDIR if entry.kind == "folder" else stat.S_IFREG
            if entry.kind == "link":
                links.append(below)
            else:
                entries.append(FileEntry(below, entry.size, entry.mtime_ns, kind | entry.mode))
    return FileTree(tuple(entries), tuple(links))


def look_up(root: Path, paths: Iterable[str]) -> dict[str, FileEntry]:
    """What already stands at each of these paths."""
    found = {}
    for path in paths:
        location = os.path.join(root, path) if path else root
        with _explained(f"look at {location}"), suppress(FileNotFoundError, NotADirectoryError):
            found[path] = _entry(path, os.stat(location))
    return found


def chunks_of(path: Path) -> tuple[FileChunk, ...]:
    """A file's chunks, cut in the same places on both sides, whatever libraries each has."""
    found, offset = [], 0
    with _explained(f"read {path}"), path.open("rb", buffering=0) as file:
        for piece in split(file, os.fstat(file.fileno()).st_size, cut_at_word):
            found.append(FileChunk(offset, len(piece), hashlib.sha256(piece).hexdigest()))
            offset += len(piece)
    return tuple(found)


def differences(entry: FileEntry, root: Path, old: Iterable[FileChunk]) -> list[Slice]:
    """Cut a file into slices. Those that its `old` version also has are marked, and not sent."""
    held = {chunk.sha256: chunk for chunk in old}
    chunks = chunks_of(inside(root, entry.path))
    if sum(chunk.length for chunk in chunks) != entry.size:
        raise _changed(root / entry.path)
    return [Slice(entry, c.offset, c.length, held.get(c.sha256)) for c in chunks]


def batches(slices: Iterable[Slice]) -> Iterator[tuple[Slice, ...]]:
    batch: list[Slice] = []
    room = BATCH_BYTES
    for piece in slices:
        offset, end = piece.offset, piece.offset + piece.length
        while True:
            length = piece.length if piece.held else min(end - offset, room)
            batch.append(Slice(piece.entry, offset, length, piece.held))
            offset, room = offset + length, room if piece.held else room - length
            if not room or len(batch) == _BATCH_FILES:
                yield tuple(batch)
                batch, room = [], BATCH_BYTES
            if offset == end:
                break
    if batch:
        yield tuple(batch)


def read_batch(root: Path, slices: Sequence[Slice]) -> bytes:
    pieces = []
    for piece in slices:
        if piece.entry.is_folder:
            continue
        source = inside(root, piece.entry.path)
        with _explained(f"read {source}"), source.open("rb") as file:
            file.seek(piece.offset)
            pieces.append(file.read(0 if piece.held else piece.length))
            if not _entry("", os.fstat(file.fileno())).matches(piece.entry):
                raise _changed(source)
    return b"".join(pieces)


def write_batch(root: Path, slices: Sequence[Slice], data: bytes) -> list[Path]:
    """Returns the files that this batch completed. Until it is whole, a file has another name."""
    completed = []
    remaining = memoryview(data)
    for piece in slices:
        entry, target = piece.entry, inside(root, piece.entry.path)
        with _explained(f"write {target}"):
            (target if entry.is_folder else target.parent).mkdir(parents=True, exist_ok=True)
            if entry.is_folder:
                continue
            draft = _draft_of(target)
            if not piece.offset:
                draft.unlink(missing_ok=True)
            with draft.open("r+b" if piece.offset else "xb") as file:
                file.seek(piece.offset)
                if piece.held:
                    file.write(_read_chunk(target, piece.held))
                else:
                    file.write(remaining[: piece.length])
                    remaining = remaining[piece.length :]
            if piece.is_last:
                draft.chmod(entry.mode & 0o777)
                os.utime(draft, ns=(entry.mtime_ns, entry.mtime_ns))
                completed.append(draft.replace(target))
    return completed


def inside(root: Path, path: str) -> Path:
    """Join a path from the other side to `root`, unless it or a link on its way leads out."""
    target = root / path
    if path and not target.resolve().is_relative_to(root.resolve()):
        raise TransferError(f"{path!r} leads outside {root}. Name a path inside it.")
    return target


def _read_chunk(path: Path, chunk: FileChunk) -> bytes:
    with path.open("rb") as file:
        file.seek(chunk.offset)
        data = file.read(chunk.length)
    if hashlib.sha256(data).hexdigest() != chunk.sha256:
        raise _changed(path)
    return data


def _changed(path: Path) -> TransferError:
    return TransferError(f"{path} changed while it was copied. Copy it again.")


def _draft_of(target: Path) -> Path:
    # A name may have 255 bytes, and a character takes up to four.
    return target.with_name(f"{target.name[:48]}.{zlib.crc32(os.fsencode(target.name)):x}.partial")


def _entry(path: str, info: os.stat_result) -> FileEntry:
    size = 0 if stat.S_ISDIR(info.st_mode) else info.st_size
    return FileEntry(path, size, info.st_mtime_ns, info.st_mode)


@contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TransferError(f"Could not {action}: {error}. Fix that, and copy again.") from error


def claim_name(folder: Path, name: str) -> Path:
    """Create an empty file of this name, or else `name (1)` and so on, as a browser would."""
    stem, dot, suffix = name[1:].partition(".")
    path = folder / name
    for count in itertools.count(1):
        with suppress(FileExistsError):
            path.touch(exist_ok=False)
            break
        path = folder / f"{name[0]}{stem} ({count}){dot}{suffix}"
    return path
