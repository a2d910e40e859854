"""Reads one file into chunks: a version of it that really existed, or nothing."""

import os
import stat
import time
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from .chunker import MIN_CHUNK, best_cutter, split
from .pack_writer import PackWriter
from .progress import Meter
from .records import SaveOptions
from .scan import Stamp, changed_at, has_settled, stamp_of
from .stability import GrowthWatch, is_open_for_writing, starts_with
from .tree import Chunk, Entry

_REWRITE_PATIENCE = 15
"""Replacing a good version with a growing one takes this many times the usual patience."""

# The path may have become a link or a pipe since the scan.
_OPEN_FLAGS = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)


class UnstableError(Exception):
    """The file cannot be read consistently now."""


class SecretFoundError(Exception):
    """The file holds a secret."""


def open_file(location: str) -> BinaryIO:
    return open(location, "rb", opener=lambda path, flags: os.open(path, flags | _OPEN_FLAGS))


class FileCapture:
    def __init__(
        self, packs: PackWriter, options: SaveOptions, watch: GrowthWatch, meter: Meter
    ) -> None:
        self._packs = packs
        self._secrets = [secret for secret in options.secrets if secret]
        self._patience = options.patience
        self._watch = watch
        self._meter = meter
        self._cut = best_cutter()

    def capture(self, location: str, previous: Entry | None) -> tuple[Entry, Stamp | None] | None:
        """The file's entry, and its stamp if that can vouch for the content. None if it is gone."""
        try:
            file = open_file(location)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise UnstableError from error
        with file, self._packs.transaction():
            before = os.fstat(file.fileno())
            if not stat.S_ISREG(before.st_mode):
                raise UnstableError
            has_writer = is_open_for_writing(file)
            settled = not has_writer and has_settled(stamp_of(before))
            restless = has_writer and time.time() - changed_at(before) / 1e9 < self._patience
            if restless:
                self._require_growth(file, location, previous)
            chunks = self._store(file, before.st_size)
            entry = Entry("file", stat.S_IMODE(before.st_mode), before.st_mtime_ns, chunks)
            stamp: Stamp | None = stamp_of(os.fstat(file.fileno()))
            if not (settled and stamp == stamp_of(before)):
                stamp = None
                if entry.size != before.st_size or not starts_with(file, chunks):
                    raise UnstableError
                after = os.fstat(file.fileno())
                if (after.st_size, after.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
                    self._require_growth(file, location, previous)
        self._watch.forget(location)
        return entry, stamp

    def _require_growth(self, file: BinaryIO, location: str, previous: Entry | None) -> None:
        """Part of a file that is being written is a true version only if it is appended to."""
        saved = previous.chunks if previous else ()
        if saved and starts_with(file, saved):
            return
        seconds = self._watch.seconds_growing(file, location)
        if seconds is None or seconds < self._patience * (_REWRITE_PATIENCE if saved else 1):
            raise UnstableError

    def _store(self, file: BinaryIO, size: int) -> tuple[Chunk, ...]:
        file.seek(0)
        pieces = self._screen(self._read(file, size))
        chunks = []
        for chunk in (
            self._packs.add_all(pieces) if size > MIN_CHUNK else map(self._packs.add, pieces)
        ):
            chunks.append(chunk)
            self._meter.advance(size=chunk.size)
        return tuple(chunks)

    def _read(self, file: BinaryIO, size: int) -> Iterator[bytes]:
        try:
            yield from split(file, size, self._cut)
        except OSError as error:
            raise UnstableError from error

    def _screen(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        overlap = max(map(len, self._secrets), default=0)
        tail = b""
        for piece in pieces:
            if overlap:
                window = tail + piece
                if any(secret in window for secret in self._secrets):
                    raise SecretFoundError
                tail = window[-overlap:]
            yield piece
