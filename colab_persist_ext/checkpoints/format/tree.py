"""The list of a checkpoint's files, and its stored form: pages of JSON rows."""

import json
import re
import sys
import zlib
from collections.abc import Container, Iterable, Iterator
from typing import Any, Literal, NamedTuple, get_args

from colab_persist_ext.checkpoints.format.chunker import MAX_CHUNK
from colab_persist_ext.checkpoints.format.layout import PACK_NAME, DamageError

FILES, STATE = "files", "state"
"""A checkpoint has two trees: the workspace, and what its owner keeps beside it."""

EntryKind = Literal["file", "folder", "link"]
_KINDS: dict[str, EntryKind] = {kind: kind for kind in get_args(EntryKind)}
_ENTRIES_PER_PAGE = 256
_CHUNKS_PER_ROW = 1024
_DIGEST = re.compile(r"[0-9a-f]{64}")
_UNSAFE_PATH = re.compile(r"(?:^|/)\.{0,2}(?:/|\Z)|\x00")
to_json = json.JSONEncoder(separators=(",", ":")).encode


class Chunk(NamedTuple):
    """`size` bytes with this SHA-256, encoded in `length` bytes at `offset` of `pack`."""

    digest: str
    size: int
    pack: str
    offset: int
    length: int


class Entry(NamedTuple):
    kind: EntryKind
    mode: int
    mtime_ns: int
    chunks: tuple[Chunk, ...] = ()
    target: str = ""

    @property
    def size(self) -> int:
        return sum(chunk.size for chunk in self.chunks)


Tree = dict[str, Entry]
"""The entries by their path, which is relative and has forward slashes."""

Row = tuple[str, Entry | None, tuple[Chunk, ...]]
"""A row without an entry holds further chunks of a very large file."""


def chunks_of(trees: Iterable[Tree]) -> Iterator[Chunk]:
    return (chunk for tree in trees for entry in tree.values() for chunk in entry.chunks)


def display_name(path: str, tree: str = FILES) -> str:
    """A path that any terminal or JSON reader accepts, even if it is not UTF-8."""
    name = path.encode(errors="backslashreplace").decode()
    return name if tree == FILES else f"({tree}) {name}"


def to_pages(tree: Tree) -> Iterator[bytes]:
    """Encode a tree. A hash of each path decides where pages end, so an edit changes few pages."""
    page: list[object] = []
    most_bytes = 0
    for path in sorted(tree):
        kind, mode, mtime_ns, chunks, target = tree[path]
        page.append((path, kind, mode, mtime_ns, chunks[:_CHUNKS_PER_ROW], target))
        most_bytes += 80 + 12 * len(path + target) + 140 * len(chunks)
        further = range(_CHUNKS_PER_ROW, len(chunks), _CHUNKS_PER_ROW)
        at_boundary = zlib.crc32(ascii(path).encode()) % _ENTRIES_PER_PAGE == 0
        if further or at_boundary or most_bytes > MAX_CHUNK // 2:
            yield to_json(page).encode()
            page, most_bytes = [], 0
        for start in further:
            yield to_json([(path, chunks[start : start + _CHUNKS_PER_ROW])]).encode()
    if page:
        yield to_json(page).encode()


def from_pages(pages: Iterable[bytes], packs: Container[str]) -> Tree:
    """Decode a tree, and check that each path lies in one of the tree's own folders."""
    tree: Tree = {}
    for page in pages:
        for path, entry, chunks in parse_page(page):
            folder = path.rpartition("/")[0]
            if not entry and path in tree and tree[path].kind == "file":
                tree[path] = tree[path]._replace(chunks=tree[path].chunks + chunks)
            elif entry and path not in tree and (not folder or _is_folder(tree, folder)):
                tree[path] = entry
            else:
                raise DamageError(f"its file list has no place for {path!r}")
    if not all(chunk.pack in packs for chunk in chunks_of([tree])):
        raise DamageError("its files lie in a pack that its manifest does not name")
    return tree


def parse_page(page: bytes) -> list[Row]:
    rows = parse_json(page)
    if not isinstance(rows, list):
        raise DamageError("its file list is malformed")
    return [_parse_row(row) for row in rows]


def parse_json(text: bytes) -> Any:
    try:
        return json.loads(text.decode())
    except (ValueError, RecursionError) as error:
        raise DamageError("it holds broken JSON") from error


def parse_chunk(row: object) -> Chunk:
    match row:
        case [str(digest), int(size), str(pack), int(offset), int(length)] if (
            _DIGEST.fullmatch(digest)
            and PACK_NAME.fullmatch(pack)
            and 0 < size <= MAX_CHUNK
            and 0 < length <= 2 * MAX_CHUNK
            and 0 <= offset < 1 << 32
        ):
            return Chunk(digest, size, sys.intern(pack), offset, length)
    raise DamageError("it refers to a chunk that cannot exist")


def _parse_row(row: object) -> Row:
    match row:
        case [str(path), list(rows)]:
            return path, None, tuple(map(parse_chunk, rows))
        case [str(path), str(kind), int(mode), int(mtime_ns), list(rows), str(target)] if (
            kind in _KINDS
            and 0 <= mode <= 0o7777
            and abs(mtime_ns) < 1 << 70
            and (kind == "file" or not rows)
            and (kind == "link") == bool(target)
        ):
            if _UNSAFE_PATH.search(path) or "\0" in target:
                raise DamageError(f"its file list holds the unsafe path {path!r}")
            chunks = tuple(map(parse_chunk, rows))
            return path, Entry(_KINDS[kind], mode, mtime_ns, chunks, target), chunks
    raise DamageError("its file list holds a malformed entry")


def _is_folder(tree: Tree, path: str) -> bool:
    return path in tree and tree[path].kind == "folder"
