"""Tells a file at rest, and one that only grows, from one that is half rewritten."""

import hashlib
import os
import signal
import sys
import time
from collections.abc import Iterable
from io import FileIO
from typing import NamedTuple

from colab_persist_ext.checkpoints.format.tree import Chunk

if sys.platform == "linux":
    import fcntl

_SAMPLE = 64 << 10


def is_open_for_writing(file: FileIO) -> bool:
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
