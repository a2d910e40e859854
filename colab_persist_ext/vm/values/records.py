"""A record: some objects as raw blobs followed by one pickle, which may point to other records."""

import functools
import hashlib
import pickle
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from io import BufferedReader, RawIOBase
from itertools import accumulate
from types import CellType, CodeType, FunctionType
from typing import IO, Any, NotRequired, TypedDict

from colab_persist_ext.checkpoints.format.optional import try_import
from colab_persist_ext.vm import libraries
from colab_persist_ext.vm.reduction import (
    NUMBER_TYPES,
    Call,
    RawBytes,
    Receiver,
    Reduction,
    Sender,
    UnfitError,
    is_importable,
)
from colab_persist_ext.vm.value_files import follow_path
from colab_persist_ext.vm.values.arrays import reduce_view
from colab_persist_ext.vm.values.classes import reduce_class
from colab_persist_ext.vm.values.data import DataPickler
from colab_persist_ext.vm.values.fingerprints import is_built_in
from colab_persist_ext.vm.values.forgiving import ForgivingUnpickler
from colab_persist_ext.vm.values.functions import reduce_cell, reduce_code, reduce_function
from colab_persist_ext.vm.values.placeholders import find_global
from colab_persist_ext.vm.values.tables import LONG, PlainTable, as_table

APART_BYTES = 64 << 10
"""A blob of at least this size is saved as a file of its own, which later saves can reuse."""
_SHORT = 4096
"""Text and blobs below this size are written inline, and never shared between records."""

_PATH = re.compile(r"/[^\0\n]{1,1024}")

Address = tuple[int, int]
"""The number of a record, and the position of an object in it."""


ReadApart = Callable[[dict[str, Any], int], Any]
"""Reads a blob that is stored outside its record, given its place and size, as writable memory."""


class RecordLayout(TypedDict):
    """All that a reader must know about a record, besides where it starts."""

    blobs: list[int]
    pickle: int
    needs: list[int]
    apart: NotRequired[dict[str, dict[str, Any]]]
    """The places of the blobs that are stored outside the record, by their position."""


class TooLargeError(Exception):
    """A record outgrew its limit, and pickling stopped there."""


@dataclass
class Record:
    limit: float = float("inf")
    size: int = 0
    """The bytes that count towards `limit`."""
    blobs: list[RawBytes] = field(default_factory=list)
    chunks: list[memoryview] = field(default_factory=list)
    needs: list[int] = field(default_factory=list)
    unsaved_path: str | None = None
    """The first string in it that is the path of something which the receiver will lack."""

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
    """Pickle `objects`. `locate` gives the address of any object that another record holds."""
    record = Record(limit)
    _Pickler(record, sender, locate).dump(objects)
    return record


class RecordReader:
    """The record that starts here in `file`. `needed` has the objects of `layout["needs"]`.

    A blob is read when the pickle comes to it, so one that moves on to a GPU is soon let go.
    """

    def __init__(
        self,
        file: BufferedReader,
        layout: RecordLayout,
        needed: Sequence[list[object]],
        receiver: Receiver,
        read_apart: ReadApart | None,
    ) -> None:
        self._file, self._needed, self._receiver = file, needed, receiver
        self._sizes, self._read_apart = layout["blobs"], read_apart
        self._apart = layout.get("apart", {})
        held = (0 if str(n) in self._apart else size for n, size in enumerate(self._sizes))
        self._starts = list(accumulate(held, initial=file.tell()))
        self._pickle = BufferedReader(_Cursor(file, self._starts[-1]))

    def read(self) -> list[object]:
        objects: list[object] = _Unpickler(self._pickle, self._resolve).load()
        return objects

    def read_forgivingly(self) -> tuple[list[object], str | None]:
        """Read with placeholders for the parts that fail, and say why any data was missing."""
        unpickler = ForgivingUnpickler(self._pickle, self._resolve, self._receiver)
        return unpickler.load(), unpickler.lacking

    def _resolve(self, reference: Any) -> object:
        if type(reference) is not tuple:
            return reference
        match reference:
            case ("blob", number):
                if (place := self._apart.get(str(number))) and self._read_apart:
                    return self._read_apart(place, self._sizes[number])
                self._file.seek(self._starts[number])
                return read_blob(self._file, self._sizes[number])
            case ("shared", need, position):
                return self._needed[need][position]
            case ("receiver",):
                return self._receiver
        return reference


class _Cursor(RawIOBase):
    """Reads on from a position of its own, wherever else the file is read meanwhile."""

    def __init__(self, file: BufferedReader, position: int) -> None:
        self._file, self._position = file, position

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._position)
        count = self._file.readinto(buffer)
        self._position += count
        return count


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
        super().__init__(record, sender)
        self._record, self._locate = record, locate
        self._globals = vars(sys.modules["__main__"]) if sender.is_save else None

    def persistent_id(self, value: Any) -> object:
        kind = type(value)
        if kind in NUMBER_TYPES:
            return None
        if kind is str and (known := self.texts.get(value)) is not None:
            return known
        if (kind is str or kind is bytes) and len(value) < _SHORT:
            return super().persistent_id(value)
        if self.sender.stand_in and (call := self.sender.stand_in(value)):
            return call
        if kind is RawBytes:
            if value.size < _SHORT:
                return bytearray(value.read() if value.size else b"")
            return "blob", self._record.attach(value, self.sender.is_free(value))
        if value is Receiver or kind is Receiver:
            return ("receiver",)
        if value is self._globals:
            return Call(getattr, Receiver, "namespace")
        if address := self._locate(value):
            number, position = address
            if number not in self._record.needs:
                self._record.needs.append(number)
            return "shared", self._record.needs.index(number), position
        if (kind is list or kind is dict) and len(value) > LONG and (table := self._table(value)):
            return table
        return super().persistent_id(value)

    def _table(self, container: Any) -> Call | None:
        """A quick pickle of a plain container, unless it holds a secret or a path to rewrite."""
        if (key := (PlainTable, id(container))) not in self.sender.notes:
            self.sender.notes[key] = container, as_table(container)
        table: PlainTable | None = self.sender.notes[key][1]
        if table is None or self.is_secret(table.data):
            return None
        return table.stand_in if all(self.stand_in_for_text(p) is p for p in table.paths) else None

    def stand_in_for_text(self, text: str) -> object:
        stand_in = super().stand_in_for_text(text)
        if not (stand_in is text and self.sender.is_save and _PATH.fullmatch(text)):
            return stand_in
        saved, is_lost = follow_path(text, self.sender, warns=not self._record.unsaved_path)
        if is_lost:
            self._record.unsaved_path = text
        return saved

    def give_up(self, value: object, error: Exception) -> Reduction:
        if isinstance(value, str | bytes):
            # Tell a survey that this variable holds the value, so that it can be named.
            self._locate(value)
        return super().give_up(value, error)

    def reduce(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType:
            return NotImplemented if is_importable(value) else self._reduce_function(value)
        if kind is CodeType:
            return reduce_code(value, self.sender)
        if kind is CellType:
            return reduce_cell(value)
        if issubclass(kind, type) and not (is_importable(value) or is_built_in(value)):
            return reduce_class(value, self.sender)
        return reduce_view(value, self.sender.arrays) or super().reduce(value)

    def _reduce_function(self, function: FunctionType) -> Reduction:
        reducers = libraries.reducers_for([function.__globals__.get("__name__")])
        if reduction := self.ask_libraries(reducers, function):
            return reduction
        if self.sender.secrets:
            self.refuse_secrets(reduce_code(function.__code__, self.sender))
        return reduce_function(function, self.sender)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], resolve: Callable[[Any], object]) -> None:
        super().__init__(file)
        self._resolve = resolve

    def persistent_load(self, reference: Any) -> object:
        return self._resolve(reference)

    def find_class(self, module: str, name: str) -> Any:
        return find_global(module, name)


def name_of(parts: Iterable[memoryview | bytes | bytearray], like: str = "xxh128-") -> str:
    """A hash of the content: xxh128 if it is installed and `like` is one, else SHA-256."""
    if not (like.startswith("xxh128-") and (xxhash := _xxhash())):
        return sha256_of(parts)
    digest = xxhash.xxh3_128()
    for part in parts:
        digest.update(part)
    return f"xxh128-{digest.hexdigest()}"


@functools.cache
def _xxhash() -> Any:
    return try_import("xxhash")


def sha256_of(parts: Iterable[memoryview | bytes | bytearray]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()
