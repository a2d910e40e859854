"""The seam between the engine and the place where checkpoints are kept."""

from typing import BinaryIO, Protocol

from colab_persist_ext.errors import StoreError


class MissingObjectError(StoreError):
    """The store answered, and holds no object with that key."""


class StoreAwayError(StoreError):
    """The store gave no answer, or asked for patience. Another try may work."""


class Store(Protocol):
    """Immutable objects under keys such as `project/packs/3/3fa9….pack`.

    The engine never writes a key twice and needs no rename, lock or order of arrival. A write
    that fails may leave a short object behind. Methods are called from several threads at
    once, and raise `StoreError` for any failure.
    """

    def list(self, folder: str) -> dict[str, int]:
        """The size of each object at any depth under `folder`, by key. Never a partial answer."""

    def folders(self) -> set[str]:
        """The first parts of the keys. It may name some that hold nothing."""

    def read(self, key: str, offset: int = 0, length: int | None = None) -> bytes:
        """A range of an object, cut short only by its end. Raises `MissingObjectError`."""

    def write(self, key: str, source: BinaryIO) -> None:
        """Store all of `source`, which is seekable and at its start, under a new key."""

    def delete(self, key: str) -> None:
        """Remove an object. One that is already gone is no error."""

    def free_space(self) -> int | None:
        """The bytes that can still be written, if that can be known."""
