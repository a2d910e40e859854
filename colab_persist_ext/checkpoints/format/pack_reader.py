"""Reads chunks back in a few large ranges, and checks each against its SHA-256."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from colab_persist_ext.base.threads import WORKERS, map_ahead
from colab_persist_ext.checkpoints.backends.store import MissingObjectError, Store
from colab_persist_ext.checkpoints.format.codec import Decoder
from colab_persist_ext.checkpoints.format.layout import DamageError, pack_key
from colab_persist_ext.checkpoints.format.tree import Chunk

R = TypeVar("R")
Data = bytes | bytearray | memoryview

_MAX_RANGE = 8 << 20
_MAX_GAP = 256 << 10  # Reading past this much unwanted data is cheaper than asking again.


class PackReader:
    def __init__(self, store: Store, project: str) -> None:
        self._store = store
        self._project = project
        self._decoder = Decoder()

    def map(self, work: Callable[[Chunk, memoryview], R], chunks: Iterable[Chunk]) -> Iterator[R]:
        """Call `work` in parallel with each distinct chunk and its stored bytes, unchecked."""

        def fetch(run: list[Chunk]) -> list[R]:
            start = run[0].offset
            end = max(chunk.offset + chunk.length for chunk in run)
            try:
                data = self._store.read(pack_key(self._project, run[0].pack), start, end - start)
            except MissingObjectError:
                data = b""
            view = memoryview(data)
            return [work(chunk, view[chunk.offset - start :][: chunk.length]) for chunk in run]

        with ThreadPoolExecutor(WORKERS, "checkpoint") as pool:
            for results in map_ahead(pool, fetch, _runs(chunks), 2 * WORKERS):
                yield from results

    def decode(self, chunk: Chunk, blob: memoryview) -> Data:
        if len(blob) != chunk.length:
            raise DamageError(f"pack {chunk.pack} is missing or cut short")
        try:
            data = self._decoder.decode(blob, chunk.size)
            if hashlib.sha256(data).hexdigest() != chunk.digest:
                raise DamageError("a wrong SHA-256")
        except DamageError as error:
            raise DamageError(f"pack {chunk.pack} has {error} at byte {chunk.offset:,}") from None
        return data

    def load(self, chunks: tuple[Chunk, ...]) -> list[bytes]:
        """The content of `chunks`, in their order."""
        found = dict(self.map(lambda chunk, blob: (chunk, bytes(self.decode(chunk, blob))), chunks))
        return [found[chunk] for chunk in chunks]


def _runs(chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
    """Group the chunks that one ranged read can fetch."""
    run: list[Chunk] = []
    for chunk in sorted(set(chunks), key=lambda chunk: (chunk.pack, chunk.offset)):
        if run and (
            chunk.pack != run[0].pack
            or chunk.offset + chunk.length - run[0].offset > _MAX_RANGE
            or chunk.offset - run[-1].offset - run[-1].length > _MAX_GAP
        ):
            yield run
            run = []
        run.append(chunk)
    if run:
        yield run
