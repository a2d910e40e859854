"""A record: some objects as raw blobs followed by one pickle, which may point to other records."""

import functools
import hashlib
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from io import BufferedReader
from types import CellType, CodeType, FunctionType
from typing import Any, NotRequired, TypedDict

from colab_persist_ext.checkpoints.optional import try_import
from colab_persist_ext.vm.values.arrays import reduce_view
from colab_persist_ext.vm.values.classes import reduce_class
from colab_persist_ext.vm.values.data import DataPickler
from colab_persist_ext.vm.values.fingerprints import is_built_in
from colab_persist_ext.vm.values.functions import reduce_cell, reduce_code, reduce_function
from colab_persist_ext.vm.values.reduction import (
    RawBytes,
    Receiver,
    Sender,
    UnfitError,
    is_importable,
)

_NUMBERS = frozenset({int, float, bool, type(None)})
APART_BYTES = 64 << 10
"""A saved blob of this size is a file of its own, which a later save need not write again."""
_SHORT = 4096
"""Text and blobs below this size are not worth keeping apart."""

Address = tuple[int, int]
"""The number of a record, and the position of an object in it."""


ReadApart = Callable[[dict[str, Any], int], Any]
"""Reads a blob of some size from its place, as writable memory."""


class RecordLayout(TypedDict):
    """All that a reader must know about a record, besides where it starts."""

    blobs: list[int]
    pickle: int
    needs: list[int]
    apart: NotRequired[dict[str, dict[str, Any]]]
    """Where those blobs are that the record itself does not hold, by their position."""


class TooLargeError(Exception):
    """A record outgrew its limit, and pickling stopped there."""


@dataclass
class Record:
    limit: float = float("inf")
    size: int = 0
    """What counts towards a limit."""
    blobs: list[RawBytes] = field(default_factory=list)
    chunks: list[memoryview] = field(default_factory=list)
    needs: list[int] = field(default_factory=list)

    def write(self, chunk: bytes | bytearray | pickle.PickleBuffer) -> None:
        # The pickler hands over a large `bytes` or `bytearray` itself, so this copies nothing.
        self.chunks.append(pickle.PickleBuffer(chunk).raw())
        self._grow(len(self.chunks[-1]))

    def attach(self, blob: RawBytes, is_free: bool) -> int:
        self.blobs.append(blob)
        self._grow(0 if is_free else blob.size)
        return len(self.blobs) - 1

    def parts(self) -> Iterator[memoryview]:
        yield from (blob.read() for blob in self.blobs)
        yield from self.chunks

    def digest(self) -> str:
        return sha256_of(self.parts())

    def layout(self) -> RecordLayout:
        blobs = [blob.size for blob in self.blobs]
        return RecordLayout(blobs=blobs, pickle=sum(map(len, self.chunks)), needs=self.needs)

    def _grow(self, size: int) -> None:
        self.size += size
        if self.size > self.limit:
            raise TooLargeError


def write_record(
    objects: list[object],
    sender: Sender,
    locate: Callable[[object], Address | None],
    limit: float = float("inf"),
) -> Record:
    """`locate` is shown each object whose identity matters, and may place it in another record."""
    record = Record(limit)
    _Pickler(record, sender, locate).dump(objects)
    return record


def read_record(
    file: BufferedReader,
    layout: RecordLayout,
    needed: Sequence[list[object]],
    receiver: Receiver,
    read_apart: ReadApart | None,
) -> list[object]:
    """The objects of the record that starts here. `needed` holds those of `layout["needs"]`."""
    blobs = []
    for position, size in enumerate(layout["blobs"]):
        place = layout.get("apart", {}).get(str(position))
        blobs.append(read_apart(place, size) if place and read_apart else read_blob(file, size))
    objects: list[object] = _Unpickler(file, blobs, needed, receiver).load()
    return objects


def read_blob(file: BufferedReader, size: int) -> bytearray:
    if file.readinto(blob := bytearray(size)) != size:
        raise UnfitError("its data is cut short")
    return blob


def record_size(layout: RecordLayout) -> int:
    held = (size for n, size in enumerate(layout["blobs"]) if str(n) not in layout.get("apart", ()))
    return sum(held) + layout["pickle"]


class _Pickler(DataPickler):
    def __init__(
        self, record: Record, sender: Sender, locate: Callable[[object], Address | None]
    ) -> None:
        super().__init__(record)
        self._record, self._sender, self._locate = record, sender, locate

    def persistent_id(self, value: Any) -> object:
        kind = type(value)
        if kind in _NUMBERS:
            return None
        if (kind is str or kind is bytes) and len(value) < _SHORT:
            return super().persistent_id(value)
        if kind is RawBytes:
            if value.size < _SHORT:
                return bytearray(value.read() if value.size else b"")
            return "blob", self._record.attach(value, self._sender.is_free(value))
        if value is Receiver:
            return ("receiver",)
        if address := self._locate(value):
            number, position = address
            if number not in self._record.needs:
                self._record.needs.append(number)
            return "shared", self._record.needs.index(number), position
        return super().persistent_id(value)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType and not is_importable(value):
            return reduce_function(value, self._sender)
        if kind is CodeType:
            return reduce_code(value, self._sender)
        if kind is CellType:
            return reduce_cell(value)
        if issubclass(kind, type) and not is_importable(value) and not is_built_in(value):
            return reduce_class(value, self._sender)
        return reduce_view(value, self._sender.arrays) or super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    def __init__(
        self,
        file: BufferedReader,
        blobs: list[bytearray],
        needed: Sequence[list[object]],
        receiver: Receiver,
    ) -> None:
        super().__init__(file)
        self._blobs, self._needed, self._receiver = blobs, needed, receiver

    def persistent_load(self, reference: Any) -> object:
        match reference:
            case ("blob", number):
                return self._blobs[number]
            case ("shared", need, position):
                return self._needed[need][position]
            case ("receiver",):
                return self._receiver
        return reference

    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except (ModuleNotFoundError, AttributeError):
            # Private modules come and go: Python 3.13 alone has `pathlib._local`.
            public, is_private, _ = module.partition("._")
            if not is_private:
                raise
            return super().find_class(public, name)


def name_of(parts: Iterable[memoryview | bytes], like: str = "xxh128-") -> str:
    """A name that follows from the content, by the same hash as `like` if that is at hand."""
    if not (like.startswith("xxh128-") and (xxhash := _xxhash())):
        return sha256_of(parts)
    digest = xxhash.xxh3_128()
    for part in parts:
        digest.update(part)
    return f"xxh128-{digest.hexdigest()}"


@functools.cache
def _xxhash() -> Any:
    return try_import("xxhash")


def sha256_of(parts: Iterable[memoryview | bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()
