"""Turns a chunk into the bytes that a pack holds, and back.

Arrays of floats barely compress, because each predictable exponent byte sits among random ones.
Split into planes (every second or fourth byte), the exponents compress and the rest is copied.
"""

import struct
import threading
import zlib

from colab_persist_ext.checkpoints.format.chunker import Piece
from colab_persist_ext.checkpoints.format.layout import DamageError
from colab_persist_ext.checkpoints.format.optional import try_import
from colab_persist_ext.errors import CheckpointError

_RAW, _ZLIB, _ZSTD = range(3)
_PLANE_HEADER = struct.Struct("<BI")
_STRIDES = (1, 2, 4, 8)
_SAMPLE = 16 << 10
_WORTHWHILE = 0.97


class Encoder(threading.local):
    """Compressors keep state, so each thread that uses an encoder gets its own."""

    def __init__(self) -> None:
        if zstd := try_import("zstandard"):
            # Planes hold no repeats to find: a tiny match table leaves just the entropy coder.
            entropy_only = zstd.ZstdCompressionParameters(
                strategy=zstd.STRATEGY_FAST, window_log=17, hash_log=6, min_match=7
            )
            self._method = _ZSTD
            self._compress = zstd.ZstdCompressor(level=3).compress
            self._compress_plane = zstd.ZstdCompressor(compression_params=entropy_only).compress
        else:
            self._method = _ZLIB
            self._compress = lambda data: zlib.compress(data, 1)
            self._compress_plane = _deflate_entropy_only

    def encode(self, data: Piece) -> bytes:
        pays = self._plan(data)
        stride = len(pays)
        compress = self._compress if stride == 1 else self._compress_plane
        parts: list[Piece] = [bytes([stride])]
        for index in range(stride):
            method, plane = _RAW, data[index::stride]
            if pays[index] and len(packed := compress(plane)) < len(plane):
                method, plane = self._method, packed
            parts += _PLANE_HEADER.pack(method, len(plane)), plane
        return b"".join(parts)

    def _plan(self, data: Piece) -> list[bool]:
        """For each plane to make, whether compressing it pays. Judged on a sample."""
        if len(data) < 4 * _SAMPLE:
            return [True]
        piece = _SAMPLE // 4
        step = len(data) // 32 * 8  # A multiple of every stride keeps the pieces in phase.
        sample = b"".join(data[index * step : index * step + piece] for index in range(4))
        plain = len(self._compress(sample)) / len(sample)
        if plain < 0.5:
            return [True]
        ratios = [len(self._compress_plane(sample[i::4])) * 4 / len(sample) for i in range(4)]
        if sum(ratios) / 4 > plain * _WORTHWHILE:
            # zstd gives up on noise quickly, and may find repeats that the sample missed.
            return [self._method == _ZSTD or plain < _WORTHWHILE]
        if abs(ratios[0] - ratios[2]) + abs(ratios[1] - ratios[3]) < 0.1:
            ratios = ratios[:2]
        return [ratio < _WORTHWHILE for ratio in ratios]


def _deflate_entropy_only(data: Piece) -> bytes:
    deflater = zlib.compressobj(1, strategy=zlib.Z_HUFFMAN_ONLY)
    return deflater.compress(data) + deflater.flush()


class Decoder(threading.local):
    """Decodes chunks. It never produces more than the expected size, however bad the input."""

    def __init__(self) -> None:
        self._zstd = try_import("zstandard")
        self._decompressor = self._zstd and self._zstd.ZstdDecompressor()

    def decode(self, blob: memoryview, size: int) -> bytes | bytearray | memoryview:
        stride = blob[0] if blob else 0
        if stride not in _STRIDES:
            raise DamageError("an unknown encoding")
        data = bytearray(size if stride > 1 else 0)
        rest = blob[1:]
        for index in range(stride):
            if len(rest) < _PLANE_HEADER.size:
                raise DamageError("a cut-off plane")
            method, length = _PLANE_HEADER.unpack_from(rest)
            end = _PLANE_HEADER.size + length
            expected = len(range(index, size, stride))
            plane = self._expand(method, rest[_PLANE_HEADER.size : end], expected)
            if len(plane) != expected or end > len(rest):
                raise DamageError("a plane of the wrong length")
            if stride == 1:
                return plane
            data[index::stride] = plane
            rest = rest[end:]
        return data

    def _expand(self, method: int, payload: memoryview, size: int) -> bytes | memoryview:
        if method == _RAW:
            return payload
        if method == _ZLIB:
            try:
                return zlib.decompressobj().decompress(payload, size + 1)
            except zlib.error as error:
                raise DamageError("a broken zlib stream") from error
        if method != _ZSTD:
            raise DamageError("an unknown compression method")
        if not self._zstd or not self._decompressor:
            raise CheckpointError(
                "This checkpoint is compressed with zstd. "
                "Run `pip install zstandard`, then try again."
            )
        try:
            if self._zstd.frame_content_size(payload) != size:
                raise DamageError("a zstd frame of the wrong size")
            plane: bytes = self._decompressor.decompress(payload)
        except self._zstd.ZstdError as error:
            raise DamageError("a broken zstd frame") from error
        return plane
