"""Keeps the values that the user called secret out of the store."""

from collections import deque
from collections.abc import Iterable, Iterator
from io import FileIO

from colab_persist_ext.checkpoints.format.chunker import Piece


class SecretFoundError(Exception):
    """The content holds a secret."""


class SecretSearch:
    def __init__(self, values: Iterable[bytes]) -> None:
        self.values = sorted(set(values) - {b""}, key=len, reverse=True)
        self._texts = [value.decode(errors="surrogateescape") for value in self.values]

    def appear_in(self, text: str) -> bool:
        return bool(self._texts) and any(secret in text for secret in self._texts)

    def appear_in_file(self, file: FileIO) -> bool:
        try:
            if self.values:
                deque(self.screen(iter(lambda: file.read(1 << 20), b"")), maxlen=0)
        except SecretFoundError:
            return True
        return False

    def redact(self, text: str) -> str:
        for secret in self._texts:
            text = text.replace(secret, "[secret]")
        return text

    def screen(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        """Yield the pieces, or raise at a secret. It reads one ahead, as a secret may span two."""
        if not self.values:
            yield from pieces
            return
        overlap = len(self.values[0])
        held: Piece = b""
        tail = b""
        for piece in pieces:
            seam = tail + piece[:overlap]
            if any(secret in piece or secret in seam for secret in self.values):
                raise SecretFoundError
            if held:
                yield held
            held, tail = piece, (tail + piece[-overlap:])[-overlap:]
        if held:
            yield held
