"""Reads one file into chunks: a version of it that really existed, or nothing."""

import hashlib
import os
import signal
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from io import FileIO
from typing import NamedTuple

from colab_persist_ext.checkpoints.format.chunker import (
    MIN_CHUNK,
    Cutter,
    Piece,
    best_cutter,
    split,
)
from colab_persist_ext.checkpoints.format.pack_writer import PackWriter
from colab_persist_ext.checkpoints.format.tree import Chunk, Entry
from colab_persist_ext.checkpoints.progress import Meter
from colab_persist_ext.checkpoints.saving.scan import Stamp, changed_at, has_settled, stamp_of
from colab_persist_ext.checkpoints.saving.secrecy import SecretSearch

if sys.platform == "linux":
    import fcntl

_SAMPLE = 64 << 10
_REWRITE_PATIENCE = 15
"""A saved file that is rewritten must grow this many times `patience` before it is saved again."""

# The path may have become a link or a pipe since the scan.
_OPEN_FLAGS = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)


def _is_open_for_writing(file: FileIO) -> bool:
    """Whether any process has the file open or mapped for writing. Only Linux can tell."""
    if sys.platform == "linux":
        try:
            # A read lease is refused while there is a writer. A writer that arrives while we hold
            # the lease makes the kernel signal us, so choose a signal that is ignored by default.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False


def starts_with(file: FileIO, chunks: Iterable[Chunk], offset: int = 0) -> bool:
    file.seek(offset)
    return all(hashlib.sha256(file.read(c.size)).hexdigest() == c.digest for c in chunks)


class _Sighting(NamedTuple):
    since: float
    first_size: int
    size: int
    sample: bytes


class GrowthWatch:
    """Follows files that keep changing, from attempt to attempt and from save to save.

    A log and a half-written model both just grow. Only the log goes on growing for long.
    """

    def __init__(self) -> None:
        self._seen: dict[str, _Sighting] = {}

    def seconds_growing(self, file: FileIO, location: str) -> float | None:
        """For how long the file has been seen to do nothing but grow, if it has."""
        size, now = os.fstat(file.fileno()).st_size, time.monotonic()
        last = self._seen.get(location)
        if last is None or not last.size or _sample(file, last.size) != last.sample:
            self._seen[location] = _Sighting(now, size, size, _sample(file, size))
            return None
        self._seen[location] = last._replace(size=size, sample=_sample(file, size))
        return now - last.since if size > last.first_size else None

    def forget(self, location: str) -> None:
        self._seen.pop(location, None)


def _sample(file: FileIO, size: int) -> bytes:
    """A digest of both ends of the first `size` bytes."""
    length = min(size, _SAMPLE)
    digest = hashlib.sha256()
    for offset in (0, size - length):
        file.seek(offset)
        digest.update(file.read(length))
    return digest.digest()


class UnstableError(Exception):
    """The file cannot be read consistently now."""


def open_file(location: str) -> FileIO:
    return FileIO(location, opener=lambda path, flags: os.open(path, flags | _OPEN_FLAGS))


@dataclass
class FileReader:
    packs: PackWriter
    secrets: SecretSearch
    patience: float
    watch: GrowthWatch
    meter: Meter

    @cached_property
    def _cut(self) -> Cutter:
        return best_cutter()

    def read(
        self, location: str, previous: Entry | None, *, last_try: bool
    ) -> tuple[Entry, Stamp | None] | None:
        """Store a file, and return its entry, or None if it is gone.

        Its stamp is returned too, if an equal stamp will later prove that the content is the same.
        """
        try:
            file = open_file(location)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise UnstableError from error
        with file, self.packs.transaction():
            before = os.fstat(file.fileno())
            if not stat.S_ISREG(before.st_mode):
                raise UnstableError
            has_writer = _is_open_for_writing(file)
            if has_writer:
                self._require_rest_or_growth(file, before, location, previous, last_try)
            settled = not has_writer and has_settled(stamp_of(before))
            chunks = self._store(file, before.st_size)
            entry = Entry("file", stat.S_IMODE(before.st_mode), before.st_mtime_ns, chunks)
            vouched = settled and stamp_of(os.fstat(file.fileno())) == stamp_of(before)
            if not vouched:
                if entry.size != before.st_size or not starts_with(file, chunks):
                    raise UnstableError
                after = os.fstat(file.fileno())
                if (after.st_size, after.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
                    self._require_growth(file, location, previous)
        self.watch.forget(location)
        return entry, stamp_of(before) if vouched else None

    def _require_rest_or_growth(
        self,
        file: FileIO,
        status: os.stat_result,
        location: str,
        previous: Entry | None,
        last_try: bool,
    ) -> None:
        """Raise unless a file that is open for writing has rested, or is only being appended to.

        Reading it twice is not enough: a writer that pauses halfway leaves a steady but torn file.
        """
        if not status.st_size and previous and previous.chunks and not last_try:
            raise UnstableError  # Truncation shows in the size before it shows in the times.
        if time.time() - changed_at(status) / 1e9 < self.patience:
            self._require_growth(file, location, previous)
            file.seek(0)

    def _require_growth(self, file: FileIO, location: str, previous: Entry | None) -> None:
        """Raise unless the file is being appended to, which makes any prefix a true version."""
        saved = previous.chunks if previous else ()
        if saved and starts_with(file, saved):
            return
        seconds = self.watch.seconds_growing(file, location)
        if seconds is None or seconds < self.patience * (_REWRITE_PATIENCE if saved else 1):
            raise UnstableError

    def _store(self, file: FileIO, size: int) -> tuple[Chunk, ...]:
        pieces = self.secrets.screen(self._pieces(file, size))
        # Handing a small file to another thread would cost more than storing it.
        stored = self.packs.add_all(pieces) if size > MIN_CHUNK else map(self.packs.add, pieces)
        chunks = []
        for chunk in stored:
            chunks.append(chunk)
            self.meter.advance(size=chunk.size)
        return tuple(chunks)

    def _pieces(self, file: FileIO, size: int) -> Iterator[Piece]:
        try:
            yield from split(file, size, self._cut)
        except OSError as error:
            raise UnstableError from error
