"""Cuts a file at points chosen by its content, so that an insertion changes only nearby chunks."""

import hashlib
from collections.abc import Callable, Iterator
from io import RawIOBase

from colab_persist_ext.checkpoints.format.optional import try_import

MIN_CHUNK = 512 << 10
MAX_CHUNK = 4 << 20

# Without pyfastcdc, each byte maps to one of four symbols and a cut follows a fixed word of nine.
# Both steps run in C, where a rolling hash in Python would manage a few MiB a second.
_SYMBOLS = bytes(value & 3 for value in hashlib.shake_128(b"symbols").digest(256))
_WORD = bytes([0, 1, 3, 2, 2, 0, 3, 1, 2])
_SEARCH_STEP = 256 << 10

Piece = bytes | bytearray
Cutter = Callable[[memoryview], int]


def best_cutter() -> Cutter:
    """A function that gives the length of the first chunk in a buffer: about 1 MiB."""
    compiled = try_import("pyfastcdc.cy")  # Its pure-Python version is slower than ours.
    if not compiled:
        return cut_at_word
    cdc = compiled.FastCDC(MIN_CHUNK, min_size=MIN_CHUNK, max_size=MAX_CHUNK, normalized_chunking=0)
    return lambda window: int(next(cdc.cut_buf(window)).length)


def cut_at_word(window: memoryview) -> int:
    for start in range(MIN_CHUNK, len(window), _SEARCH_STEP):
        symbols = bytes(window[start : start + _SEARCH_STEP + len(_WORD)]).translate(_SYMBOLS)
        if (found := symbols.find(_WORD)) >= 0:
            return start + found + len(_WORD)
    return len(window)


def split(file: RawIOBase, size: int, cut: Cutter) -> Iterator[Piece]:
    """The first `size` bytes of `file` in chunks, or fewer if it ends early."""
    if size <= MIN_CHUNK:
        if data := file.read(size):
            yield data
        return
    buffer = memoryview(bytearray(min(size, 3 * MAX_CHUNK)))
    start = end = 0
    while size or start < end:
        if size and end - start < MAX_CHUNK:
            buffer[: end - start] = buffer[start:end]
            start, end = 0, end - start
            count = file.readinto(buffer[end : end + size]) or 0
            end += count
            size = size - count if count else 0
        else:
            length = cut(buffer[start : min(end, start + MAX_CHUNK)])
            yield bytearray(buffer[start : start + length])  # Slices faster than bytes does.
            start += length
