"""Bytes on their way to or from a runtime: compressed where that pays, and checked by hash."""

import base64
import hashlib
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from colab_persist_ext.errors import TransferError
from colab_persist_ext.protocol.records import Blob

Data = bytes | memoryview

INLINE_BYTES = 64 << 10  # On an ordinary line this much takes less time than a round trip.
_SAMPLES, _SAMPLE_BYTES = 4, 8 << 10
_WORTHWHILE_RATIO = 0.8
_STEP_BYTES = 1 << 20


def wrap(name: str, data: Data) -> tuple[Blob, Data | None]:
    """Returns a blob and the bytes to store under its name. A small one holds them itself."""
    plain_size = None
    if compresses([data]):
        plain_size, data = len(data), zlib.compress(data, 1)
    blob = Blob(name, len(data), hashlib.sha256(data).hexdigest(), plain_size)
    if len(data) > INLINE_BYTES:
        return blob, data
    return replace(blob, inline=base64.b64encode(data).decode()), None


def inline_data(blob: Blob) -> bytes:
    return b"".join(unwrap(blob, [base64.b64decode(blob.inline or "")]))


def unwrap(blob: Blob, pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Yields a blob's plain bytes. Their hash is checked at the end, so trust none before then."""
    digest, inflater, room = hashlib.sha256(), zlib.decompressobj(), blob.plain_size
    for piece in pieces:
        digest.update(piece)
        if room is None:
            yield piece
            continue
        try:
            while plain := inflater.decompress(piece, _STEP_BYTES):
                if (room := room - len(plain)) < 0:
                    raise _damaged()
                yield plain
                piece = inflater.unconsumed_tail
        except zlib.error:
            raise _damaged() from None
    if room or digest.hexdigest() != blob.sha256:
        raise _damaged()


def compresses(parts: Sequence[Data]) -> bool:
    """Whether compressing pays, judged by a few samples. For weights and images it does not."""
    data = max(parts, key=len)
    step = max(len(data) // _SAMPLES, _SAMPLE_BYTES)
    sample = b"".join(data[start : start + _SAMPLE_BYTES] for start in range(0, len(data), step))
    return len(zlib.compress(sample, 1)) < _WORTHWHILE_RATIO * len(sample)


def deflate(parts: Iterable[Data]) -> Iterator[bytes]:
    deflater = zlib.compressobj(1)
    for part in parts:
        for start in range(0, len(part), _STEP_BYTES):
            yield deflater.compress(part[start : start + _STEP_BYTES])
    yield deflater.flush()


def _damaged() -> TransferError:
    return TransferError("Some data was damaged on its way to or from the runtime. Try again.")
