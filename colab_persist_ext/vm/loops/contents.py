"""What any object holds, and how to make it hold something else while it stays the same object."""

import array
import collections
import functools
import gc
import hashlib
import io
import logging
import marshal
import operator
import pickle
import random
import sys
import types
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from colab_persist_ext.base.logs import logged
from colab_persist_ext.vm import libraries
from colab_persist_ext.vm.libraries.library import Contents, by_attributes
from colab_persist_ext.vm.loops import sites
from colab_persist_ext.vm.loops.bindings import REFLECTIVE, Binding
from colab_persist_ext.vm.reduction import RawBytes, Sender, is_importable
from colab_persist_ext.vm.values.copies import pickling_modules
from colab_persist_ext.vm.values.data import DataPickler
from colab_persist_ext.vm.values.fingerprints import is_built_in
from colab_persist_ext.vm.values.placeholders import Placeholder
from colab_persist_ext.vm.values.records import name_of
from colab_persist_ext.vm.values.standard import LOCK_TYPES, handle
from colab_persist_ext.vm.values.tensors import reduce_torch

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_LONG = 500  # A longer container of plain data is hashed in one go.
_OUTSIDE = Contents(is_outside=True)
_DISPOSABLE = Contents(is_disposable=True)
_CONTAINERS = (collections.OrderedDict, dict, list, set, collections.deque, tuple, frozenset)
_DISPOSABLE_KINDS: tuple[type, ...] = (
    logging.Logger,
    *LOCK_TYPES,
    *(Placeholder, types.CodeType, types.FrameType, types.TracebackType),
)
# The attributes that say all about these values, none of which ever changes.
_MADE_OF: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    type(functools.cache(len)): ("__wrapped__",),
}
_COUNTED_ITERATORS = frozenset(type(iter(items)) for items in (range(0), (), ""))
_STATE_METHODS = (
    ("state_dict", "load_state_dict"),
    ("get_state", "set_state"),
    ("getstate", "setstate"),
)


def contents_of(value: Any) -> Contents:
    """It runs no code of the user's, but for `state_dict` on an object with nothing else to see."""
    kind = type(value)
    if kind in _CONTAINERS:
        return _of_container(value, kind)
    if kind is Binding:
        bound = value.get()
        return Contents({"": bound[0]} if bound else {}, state=value.get, refill=value.set)
    if issubclass(kind, _DISPOSABLE_KINDS) or kind.__module__ == "colab_persist_ext.vm.loops.loop":
        return _DISPOSABLE
    found = libraries.contents_of(value) or _of_code(value) or _of_standard(value)
    if found and found.memory is not None:
        return found._replace(data=(found.data, name_of([found.memory])), memory=None)
    return found or _of_instance(value)


def digest_of_memory(memory: RawBytes) -> object:
    """A device works it out itself, so that the data stays there."""
    return memory.size and (memory.stamp() or name_of([memory.read()]))


def _of_container(value: Any, base: Any) -> Contents:
    """`base` is the built-in class whose methods are used, so that no override runs."""
    is_mapping, is_set = issubclass(base, dict), base in (set, frozenset)
    items = list(base.items(value) if is_mapping else base.__iter__(value))
    if is_set:
        items.sort(key=lambda item: repr(item) if type(item) in (*ATOMS, tuple) else "")

    def refill(saved: list[Any]) -> None:
        base.clear(value)
        for item in saved:
            if is_mapping:
                base.__setitem__(value, *item)
            else:
                (base.add if is_set else base.append)(value, item)

    is_value = base in (tuple, frozenset)
    whole = Contents(state=lambda: items, refill=None if is_value else refill, is_value=is_value)
    if len(items) > _LONG:
        try:
            return whole._replace(data=name_of([marshal.dumps(items, 2)]))
        except ValueError:  # It holds more than plain data.
            pass
    if not is_mapping:
        return whole._replace(parts=_numbered(items))
    parts = {}
    for number, (key, item) in enumerate(items):
        if type(key) in ATOMS:  # Labels are stored, and a key may be a secret.
            parts[hashlib.blake2s(marshal.dumps(key, 2), digest_size=8).hexdigest()] = item
        else:
            parts[f"key {number}"], parts[f"item {number}"] = key, item
    return whole._replace(parts=parts)


def _of_code(value: Any) -> Contents | None:
    """The user's own definitions are looked into. A library's are known by name."""
    kind = type(value)
    if kind is types.FunctionType:
        is_users = sites.is_users(value.__globals__)
        if not is_users and is_importable(value) and "__wrapped__" not in vars(value):
            return Contents(data=value.__qualname__, is_value=True)
        held = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        own = by_attributes(value)
        parts = {**_numbered((*held, *(value.__closure__ or ()))), **own.parts}
        code = sites.digest_of_code(value.__code__) if is_users else value.__qualname__
        return own._replace(parts=parts, data=code)
    if issubclass(kind, type | types.ModuleType):
        is_class = issubclass(kind, type)
        if not (sites.is_users_class(value) if is_class else sites.is_users(vars(value))):
            return Contents(data=value.__name__, is_value=True)
        members = {
            name: member
            for name, member in sorted(vars(value).items())
            if not name.startswith(("__", "_abc_")) or type(member) is types.FunctionType
        }

        def refill(saved: dict[str, object]) -> None:
            for name, member in saved.items():
                if vars(value).get(name, saved) is not member:
                    setattr(value, name, member)

        parts = members | _numbered(value.__bases__ if is_class else ())
        return Contents(parts, value.__name__, lambda: members, refill)
    if kind is types.CellType:
        held = tuple(gc.get_referents(value))

        def fill(saved: tuple[object, ...]) -> None:
            if saved:
                value.cell_contents = saved[0]

        return Contents(_numbered(held), state=lambda: held, refill=fill)
    if kind in (types.BuiltinFunctionType, types.MethodWrapperType):
        if value in REFLECTIVE:
            return _OUTSIDE._replace(is_value=True)
        owner = value.__self__
        is_shared = owner is vars(random)["_inst"]
        return Contents({} if is_shared else {"": owner}, value.__name__, is_value=True)
    if kind in _MADE_OF:
        return Contents({name: getattr(value, name) for name in _MADE_OF[kind]}, is_value=True)
    return None


def _of_standard(value: Any) -> Contents | None:
    kind = type(value)
    if kind is random.Random:
        state = pickle.dumps(value.getstate())  # As bytes, it is far quicker to save.

        def refill(saved: bytes) -> None:
            value.setstate(pickle.loads(saved))

        return Contents({}, state, lambda: state, refill, is_generator=True)
    if kind in (bytearray, array.array):
        return Contents({}, name_of([value]), lambda: value[:], _slice_setter(value))
    if kind is weakref.ref:
        return Contents({"": value()}, is_value=True)
    if kind.__name__ == "UntypedStorage" and (reduction := reduce_torch(value)):
        return _of_storage(value, reduction[1][0])
    if kind is types.GeneratorType:
        return _of_generator(value)
    if issubclass(kind, io.IOBase) and handle(value):
        return _DISPOSABLE if value.closed or not value.readable() else _OUTSIDE
    if issubclass(kind, Iterator) and kind.__module__ in ("builtins", "itertools"):
        return _of_iterator(value)
    return None


def _of_storage(storage: Any, memory: RawBytes) -> Contents:
    """The memory of PyTorch's tensors. It is refilled from the host, with no copy on its device."""
    if storage.device.type == "meta" or not memory.size:
        return Contents(is_value=True)

    def refill(saved: bytearray) -> None:
        torch = sys.modules["torch"]
        target = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        target.copy_(torch.frombuffer(saved, dtype=torch.uint8))

    return Contents({}, digest_of_memory(memory), lambda: memory, refill, memory.size)


def _of_generator(generator: Any) -> Contents:
    """The collector sees all that a paused generator holds, down to the iterators of its loops."""
    if generator.gi_running or not (frame := generator.gi_frame):
        return Contents()
    held = [part for part in gc.get_referents(generator) if part is not frame]
    if sites.is_tqdms(frame):  # The rest is about time.
        return Contents(_numbered(part for part in held if isinstance(part, Iterator)))
    return Contents(_numbered(held), frame.f_lineno - frame.f_code.co_firstlineno)


def _of_iterator(iterator: Any) -> Contents:
    with warnings.catch_warnings(action="ignore"):  # Pickling `itertools` is deprecated.
        try:
            _, arguments, *state = iterator.__reduce__()
        except TypeError:
            return _OUTSIDE
    if type(iterator).__name__.startswith(("dict_", "set_", "odict_")):
        arguments = arguments[0]  # A new list of what is left.
    contents = Contents(_numbered((*arguments, *state)))
    if type(iterator) not in _COUNTED_ITERATORS:
        return contents

    def advance(left: int) -> None:
        collections.deque(islice(iterator, max(0, operator.length_hint(iterator) - left)), 0)

    return contents._replace(state=lambda: operator.length_hint(iterator), refill=advance)


def _of_instance(value: Any) -> Contents:
    kind: Any = type(value)
    is_users, base, is_plain = _nature_of(kind)
    if handle(value) or (not (is_users or _is_known(kind)) and _holds_a_handle(value, depth=3)):
        return _by_state_methods(value) or _OUTSIDE
    own = by_attributes(value)
    if is_users:
        own = own._replace(parts={**own.parts, "class": kind})
    if base:
        items = _of_container(value, base)

        def refill(saved: tuple[Any, Any]) -> None:
            for half, state in zip((items, own), saved, strict=True):
                if half.refill:
                    half.refill(state)

        return items._replace(
            parts={**items.parts, **own.parts},
            state=lambda: (items.state(), own.state()),
            refill=items.refill and refill,
        )
    if is_plain:
        hides_state = is_users and any(map(_is_hidden, own.parts.values()))
        return (hides_state and _by_state_methods(value)) or own
    if "__wrapped__" in own.parts:  # A compiled function.
        return Contents({"": own.parts["__wrapped__"]})
    pickled = _by_pickling(value, own)
    return (pickled if pickled and pickled.refill else _by_state_methods(value) or pickled) or (
        own if own.parts else _OUTSIDE
    )


@functools.lru_cache(maxsize=1024)
def _nature_of(kind: type) -> tuple[bool, type | None, bool]:
    """Whether it is the user's, the container that it extends, and if attributes are all it has."""
    is_users = sites.is_users_class(kind)
    hooks = pickling_modules(kind)
    is_plain = issubclass(kind, (types.SimpleNamespace, *libraries.plain_classes())) or (
        not any(map(is_built_in, kind.__mro__[:-1]))
        and all(sites.is_users(getattr(sys.modules.get(name), "__dict__", {})) for name in hooks)
        and (is_users or not _is_hashed_by_value(kind))
    )
    base = next((base for base in _CONTAINERS if issubclass(kind, base)), None)
    return is_users, base, is_plain


def _is_hashed_by_value(kind: Any) -> bool:
    """Such as a path or a date, which therefore never changes."""
    return kind.__hash__ not in (None, object.__hash__)


@functools.lru_cache(maxsize=1024)
def _is_known(kind: type) -> bool:
    return issubclass(kind, (types.SimpleNamespace, *_CONTAINERS, *libraries.plain_classes()))


def _is_hidden(value: object) -> bool:
    return bool(handle(value)) or isinstance(value, Iterator)


def _holds_a_handle(value: object, depth: int) -> bool:
    """Such as a client or a writer. Its attributes describe this process, and are left alone."""
    if issubclass(type(value), _DISPOSABLE_KINDS):
        return False
    return any(
        (handle(part) and not isinstance(part, types.GeneratorType | io.IOBase))
        or (isinstance(part, io.IOBase) and handle(part) and depth == 3)
        or (depth > 1 and _holds_a_handle(part, depth - 1))
        for part in by_attributes(value).parts.values()
        if type(part) not in ATOMS and not issubclass(type(part), type | types.ModuleType)
    )


def _by_state_methods(value: Any) -> Contents | None:
    for names in _STATE_METHODS:
        if all(hasattr(type(value), name) for name in names):
            getter, setter = (getattr(value, name) for name in names)
            with logged(Exception):
                return Contents({}, _Hasher.digest(getter()), getter, setter)
    return None


def _by_pickling(value: Any, own: Contents) -> Contents | None:
    """For a library's class that knows better than its attributes what its state is."""
    kind = type(value)
    with logged(Exception):
        digest = _Hasher.digest(value)
        if _is_hashed_by_value(kind):
            return Contents(data=digest, is_value=True)
        if hasattr(kind, "__setstate__"):
            return Contents({}, digest, lambda: value.__reduce_ex__(5)[2], value.__setstate__)
        return Contents({}, digest, own.state, own.refill if own.parts else None)
    return None


class _Hasher(DataPickler):
    """Writes a pickle that is only ever hashed."""

    @classmethod
    def digest(cls, value: object) -> str:
        hasher = cls(file := io.BytesIO(), Sender(None))
        hasher.fast = True  # Or the bytes would tell which equal parts are one object.
        try:
            hasher.dump(value)
        except (RecursionError, ValueError):  # It holds a cycle.
            cls(file := io.BytesIO(), Sender(None)).dump(value)
        return name_of([file.getbuffer()])

    def persistent_id(self, value: Any) -> object:
        if type(value) is RawBytes:
            return str(digest_of_memory(value))
        if type(value) is types.FunctionType:
            return sites.digest_of_code(value.__code__)
        return value.__name__ if isinstance(value, type) else super().persistent_id(value)


def _numbered(parts: Iterable[object]) -> dict[str, object]:
    return {str(number): part for number, part in enumerate(parts)}


def _slice_setter(sequence: Any) -> Callable[[Any], None]:
    return functools.partial(operator.setitem, sequence, slice(None))
