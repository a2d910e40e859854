"""Gathers new chunks into packs on the local disk, and uploads only what was committed."""

import hashlib
import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, cast

from colab_persist_ext.base.threads import WORKERS, map_ahead
from colab_persist_ext.checkpoints.format.chunker import Piece
from colab_persist_ext.checkpoints.format.codec import Encoder
from colab_persist_ext.checkpoints.format.layout import new_pack_name
from colab_persist_ext.checkpoints.format.tree import Chunk

PACK_SIZE = 64 << 20
_UPLOADS = 3
_LOW_DISK = 1 << 30
_MAX_HELD = 512  # Each is an open file.


class Pack:
    """A pack that is being filled. Its file has no name, so a kill leaves nothing behind."""

    def __init__(self, spool: Path) -> None:
        self.name = new_pack_name()
        self.file = cast(BinaryIO, tempfile.TemporaryFile(buffering=1 << 16, dir=spool))  # noqa: SIM115
        self.chunks: list[Chunk] = []
        self.size = 0

    def append(self, digest: str, size: int, blob: bytes) -> Chunk:
        self.file.write(blob)
        self.chunks.append(Chunk(digest, size, self.name, self.size, len(blob)))
        self.size += len(blob)
        return self.chunks[-1]

    def truncate(self, count: int) -> list[Chunk]:
        """Keep the first `count` chunks, and return the others."""
        self.chunks, dropped = self.chunks[:count], self.chunks[count:]
        if dropped:
            self.size = dropped[0].offset
            self.file.seek(self.size)
            self.file.truncate()
        return dropped


class PackWriter:
    """Stores each chunk that is not `known` yet. `upload` runs in other threads."""

    def __init__(self, known: dict[str, Chunk], spool: Path, upload: Callable[[Pack], None]):
        self.known = known
        self._spool = spool
        self._upload = upload
        self._encoders = ThreadPoolExecutor(WORKERS, "checkpoint")
        self._uploaders = ThreadPoolExecutor(_UPLOADS, "checkpoint-upload")
        self._uploads: deque[Future[None]] = deque()
        self._held: list[Pack] = []
        self._committed = 0
        """How many chunks of the first held pack are certain to be wanted."""

    def add(self, data: Piece) -> Chunk:
        return self._place(*self._prepare(data))

    def add_all(self, pieces: Iterable[Piece]) -> Iterator[Chunk]:
        for prepared in map_ahead(self._encoders, self._prepare, pieces, 3 * WORKERS):
            yield self._place(*prepared)

    def append(self, digest: str, size: int, blob: bytes) -> Chunk:
        """Store an encoded chunk, even if an older pack has it."""
        if not self._held or self._held[-1].size >= PACK_SIZE:
            if len(self._held) >= _MAX_HELD or shutil.disk_usage(self._spool).free < _LOW_DISK:
                self._commit()  # Better to risk a wasted upload than to fill the disk.
            self._held.append(Pack(self._spool))
        self.known[digest] = self._held[-1].append(digest, size, blob)
        return self.known[digest]

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Hold back the chunks added inside, and forget them if it ends with an exception."""
        self._commit()
        try:
            yield
        except Exception:
            self._roll_back()
            raise

    def flush(self) -> None:
        """Return once everything added is in the store."""
        while self._held:
            self._send(self._held.pop(0))
        self._committed = 0
        while self._uploads:
            self._uploads.popleft().result()

    def close(self) -> None:
        self._encoders.shutdown()
        self._uploaders.shutdown()
        for pack in self._held:
            pack.file.close()

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder()  # Most saves find nothing new, and need not load a compressor.

    def _prepare(self, data: Piece) -> tuple[str, int, bytes]:
        digest = hashlib.sha256(data).hexdigest()
        return digest, len(data), b"" if digest in self.known else self._encoder.encode(data)

    def _place(self, digest: str, size: int, blob: bytes) -> Chunk:
        return self.known.get(digest) or self.append(digest, size, blob)

    def _commit(self) -> None:
        self._committed = 0
        while self._held and self._held[0].size >= PACK_SIZE:
            self._send(self._held.pop(0))
        self._committed = len(self._held[0].chunks) if self._held else 0

    def _roll_back(self) -> None:
        for index, pack in enumerate(self._held):
            for chunk in pack.truncate(0 if index else self._committed):
                del self.known[chunk.digest]
        while self._held and not self._held[-1].chunks:
            self._held.pop().file.close()

    def _send(self, pack: Pack) -> None:
        def upload() -> None:
            with pack.file:
                pack.file.seek(0)
                self._upload(pack)

        self._uploads.append(self._uploaders.submit(upload))
        while self._uploads and (len(self._uploads) > _UPLOADS or self._uploads[0].done()):
            self._uploads.popleft().result()
