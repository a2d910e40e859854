"""The list of a checkpoint's files, and its stored form: JSON lines, cut into pages."""

import json
import re
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

from .chunker import MAX_CHUNK
from .layout import DamageError

FILES, STATE = "files", "state"
"""A checkpoint has two trees: the workspace, and what its owner keeps beside it."""

EntryKind = Literal["file", "folder", "link"]
_ENTRIES_PER_PAGE = 256
_DIGEST = re.compile(r"[0-9a-f]{64}")
_UNSAFE_PATH = re.compile(r"(?:^|/)\.{0,2}(?:/|\Z)")
_NOT_IN_NAMES = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")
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
"""By path, relative and with forward slashes."""


def chunks_of(trees: Iterable[Tree]) -> Iterator[Chunk]:
    return (chunk for tree in trees for entry in tree.values() for chunk in entry.chunks)


def printable(path: str) -> str:
    """A path that any terminal or JSON reader accepts, even if its name is not UTF-8."""
    return path.encode(errors="surrogateescape").decode(errors="backslashreplace")


def to_pages(tree: Tree) -> Iterator[bytes]:
    """Paths decide where pages end, so an edit leaves every other page as it was."""
    lines = []
    for remaining, path in zip(range(len(tree) - 1, -1, -1), sorted(tree), strict=True):
        lines.append(to_json((path, *tree[path])) + "\n")
        if not remaining or not zlib.crc32(ascii(path).encode()) % _ENTRIES_PER_PAGE:
            page = "".join(lines).encode()
            yield from (page[at : at + MAX_CHUNK] for at in range(0, len(page), MAX_CHUNK))
            lines.clear()


def from_pages(pages: Iterable[bytes], packs: dict[str, int]) -> Tree:
    """Trusts nothing: each path of the result lies in a folder of the same tree."""
    tree: Tree = {}
    unfinished = b""
    for page in pages:
        *lines, unfinished = (unfinished + page).split(b"\n")
        for line in lines:
            path, entry = _parse_entry(parse_json(line), packs)
            folder = path.rpartition("/")[0]
            if path in tree or (folder and (folder not in tree or tree[folder].kind != "folder")):
                raise DamageError(f"its file list has no place for {path!r}")
            tree[path] = entry
    if unfinished:
        raise DamageError("its file list is cut off")
    return tree


def parse_json(text: bytes) -> Any:
    try:
        return json.loads(text.decode())
    except (ValueError, RecursionError) as error:
        raise DamageError("it holds broken JSON") from error


def parse_chunk(row: object, packs: dict[str, int]) -> Chunk:
    match row:
        case [str(digest), int(size), str(pack), int(offset), int(length)] if (
            _DIGEST.fullmatch(digest)
            and 0 < size <= MAX_CHUNK
            and 0 < length <= 2 * MAX_CHUNK
            and 0 <= offset <= packs.get(pack, 0) - length
        ):
            return Chunk(digest, size, pack, offset, length)
    raise DamageError("it refers to a chunk that cannot exist")


def _parse_entry(row: object, packs: dict[str, int]) -> tuple[str, Entry]:
    match row:
        case [str(path), kind, int(mode), int(mtime_ns), list(chunks), str(target)] if (
            kind in ("file", "folder", "link")
            and 0 <= mode <= 0o7777
            and abs(mtime_ns) < 1 << 70
            and (kind == "file" or not chunks)
            and (kind == "link") == bool(target)
        ):
            if _UNSAFE_PATH.search(path) or _NOT_IN_NAMES.search(path + target):
                raise DamageError(f"its file list holds the unsafe path {path!r}")
            parsed = tuple([parse_chunk(chunk, packs) for chunk in chunks])
            return path, Entry(kind, mode, mtime_ns, parsed, target)
    raise DamageError("its file list holds a malformed entry")
