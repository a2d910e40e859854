"""Pickles data so that other versions can read it, and so that equal values give equal bytes."""

import operator
import pickle
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import cloudpickle

from colab_persist_ext.vm import libraries
from colab_persist_ext.vm.reduction import (
    Call,
    Reduction,
    Remark,
    Routine,
    Sender,
    UnfitError,
    UnreadableError,
    explain,
    has_identity,
    message_of,
    short_name,
)
from colab_persist_ext.vm.values.arrays import reduce_array
from colab_persist_ext.vm.values.copies import PicklingCopies, pickling_modules
from colab_persist_ext.vm.values.frames import reduce_pandas
from colab_persist_ext.vm.values.omissions import checked
from colab_persist_ext.vm.values.placeholders import Placeholder, reduce_left_out
from colab_persist_ext.vm.values.standard import reduce_lock, reduce_standard, singletons
from colab_persist_ext.vm.values.tensors import reduce_torch

HOLDS_SECRET = Routine("it holds a secret")
_RAW_MEMORY: dict[str, Callable[[Any], Reduction | None]] = {
    "numpy": reduce_array,
    "pandas": reduce_pandas,
    "torch": reduce_torch,
}
_RESIZABLE = frozenset({dict, set, deque, OrderedDict, defaultdict})


class Writable(Protocol):
    def write(self, chunk: Any, /) -> object: ...


class _Treatment(NamedTuple):
    """How the instances of one class are taken apart."""

    reducers: list[libraries.Reducer]
    raw_memory: Callable[[Any], Reduction | None] | None
    registered: Callable[[Any], Any] | None
    has_own_pickling: bool
    is_vouched_for: bool


class _Work:
    """What the picklers of one sender share, so that each object is taken apart only once."""

    def __init__(self) -> None:
        self.reductions: dict[int, tuple[object, Any]] = {}
        self.treatments: dict[type, _Treatment] = {}
        self.singletons = singletons()
        self.copies = PicklingCopies()


class DataPickler(pickle.Pickler):
    """Pickles plain data. Its subclasses add classes, functions and blobs."""

    def __init__(self, file: Writable, sender: Sender) -> None:
        super().__init__(file, protocol=5)
        self.sender = sender
        if _Work not in sender.notes:
            sender.notes[_Work] = _Work()
        self._work: _Work = sender.notes[_Work]
        self._originals = self._work.copies.originals
        self._reduced: set[int] = set()
        self.texts: dict[str, object] = {}
        self._stand_ins: dict[int, tuple[object, object]] = {}

    def persistent_id(self, value: Any) -> object:
        """The only hook that sees built-in types. What it returns here stands in for `value`."""
        kind = type(value)
        if kind is str:
            # Otherwise the bytes would depend on which equal strings are one object.
            if value not in self.texts:
                self.texts[value] = self.stand_in_for_text(value)
            return self.texts[value]
        if kind is bytes and self.sender.secrets and self.is_secret(value):
            return self._in_place_of_secret(value)
        if id(value) in self._originals:
            return Call(operator.getitem, self._originals[id(value)][1:], 0)
        is_set = kind is set or kind is frozenset
        if is_set or (self.sender.copies_containers and kind in _RESIZABLE):
            if id(value) not in self._stand_ins:
                items = value.copy()
                ordered = _in_order(items) if is_set else None
                unordered = items if self.sender.copies_containers else None
                self._stand_ins[id(value)] = value, ordered or unordered
            return self._stand_ins[id(value)][1]
        return None

    def stand_in_for_text(self, text: str) -> object:
        is_secret = self.sender.secrets and self.is_secret(text)
        return self._in_place_of_secret(text) if is_secret else text

    def reducer_override(self, value: Any) -> Any:
        # An object that is seen twice lies on a cycle through its own half-written arguments, so it
        # needs a fresh reduction.
        is_again = id(value) in self._reduced
        self._reduced.add(id(value))
        if is_again or (known := self._work.reductions.get(id(value))) is None:
            try:
                reduction = _with_items_as(list, self.reduce(value))
                if self.sender.secrets and type(reduction) is tuple:
                    self.refuse_secrets(reduction)
            except (RecursionError, MemoryError, UnreadableError):
                raise
            except Exception as error:
                reduction = self.give_up(value, error)
            known = value, reduction
            if has_identity(value):
                self._work.reductions[id(value)] = known
        return _with_items_as(iter, known[1])

    def reduce(self, value: Any) -> Any:
        kind, work = type(value), self._work
        if kind is Call:
            return value.__reduce__()
        if kind is Placeholder:
            return self._reduce_placeholder(value)
        if kind not in work.treatments:
            work.treatments[kind] = _treatment_of(kind)
        reducers, raw_memory, registered, has_own, is_vouched_for = work.treatments[kind]
        if reduction := (
            self.ask_libraries(reducers, value)
            or work.singletons.get(id(value))
            or (raw_memory and raw_memory(value))
            or (self.sender.is_save and reduce_lock(value))
            or reduce_standard(value)
            or (registered and registered(value))
        ):
            return reduction
        if issubclass(kind, type):
            name = short_name(value)
            return (getattr, (sys.modules[value.__module__], name)) if name else _by_name(value)
        own = work.copies.reduce(value) if has_own else value.__reduce_ex__(5)
        if isinstance(own, str):
            return _by_name(value)
        return own if is_vouched_for or not self.sender.is_save else checked(value, own)

    def ask_libraries(self, reducers: list[libraries.Reducer], value: object) -> Reduction | None:
        for reducer in reducers:
            if (reduction := reducer(value, self.sender)) and not self.sender.is_for_older_release:
                return reduction
        return None

    def give_up(self, value: object, error: Exception) -> Reduction:
        """In a save, put a placeholder in place of `value`. In a transfer, raise `error`."""
        if not self.sender.is_save:
            raise error
        why = HOLDS_SECRET if self.is_secret(message_of(error)) else explain(error)
        self.sender.left_out[id(value)] = Remark(value, why)
        return reduce_left_out(why)

    def refuse_secrets(self, reduction: Reduction) -> None:
        """Raise if an object, such as a path, is built from a secret: it is useless without it."""
        if any(type(part) in (str, bytes) and self.is_secret(part) for part in reduction[1]):
            raise UnfitError(HOLDS_SECRET)

    def _reduce_placeholder(self, placeholder: Placeholder) -> Reduction:
        if placeholder._recipe is None:
            raise UnfitError(Routine(placeholder._why))  # The restore has already reported it.
        return placeholder._recipe.reduction()

    def is_secret(self, text: str | bytes) -> bool:
        if isinstance(text, bytes):
            return any(s.encode(errors="surrogatepass") in text for s in self.sender.secrets)
        return any(secret in text for secret in self.sender.secrets)

    def _in_place_of_secret(self, text: str | bytes) -> Call:
        build, arguments = self.give_up(text, UnfitError(HOLDS_SECRET))
        return Call(build, *arguments)


def _by_name(value: object) -> Any:
    """Let pickle store `value` by its name. Raises now if that name does not lead to it."""
    pickle.dumps(value, 5)
    return NotImplemented


def _treatment_of(kind: type) -> _Treatment:
    package, hooks_from = str(kind.__module__).partition(".")[0], pickling_modules(kind)
    return _Treatment(
        libraries.reducers_for(base.__module__ for base in kind.__mro__),
        _RAW_MEMORY.get(package) if package in sys.modules else None,
        # Properties, bound methods, dictionary views, loggers and more.
        cloudpickle.Pickler.dispatch_table.get(kind),
        bool(hooks_from),
        all(map(libraries.is_known, hooks_from)),
    )


def _with_items_as(convert: Callable[[Any], Any], reduction: Any) -> Any:
    """A pickler wants a reduction's items as iterators, and only lists can be used twice."""
    if type(reduction) is not tuple or len(reduction) < 4:
        return reduction
    items = (part if part is None else convert(part) for part in reduction[3:5])
    return *reduction[:3], *items, *reduction[5:]


def _in_order(items: set[Any] | frozenset[Any]) -> Call | None:
    """A set with its items sorted, since its own order differs from process to process."""
    if set(map(type, items)) in ({str}, {int}):
        return Call(type(items), sorted(items))
    if all(map(_is_plain, items)):
        return Call(type(items), sorted(items, key=repr))
    return None


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | bytes | int | float)
