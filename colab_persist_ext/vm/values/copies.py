"""Runs an object's own pickling code on a copy, so that it cannot damage the live object.

Many a `__getstate__` edits `self.__dict__`, empties a cache or closes a file. That is harmless at
the end of a program, and fatal in the middle of a loop.
"""

import operator
import pickle
import sys
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

from colab_persist_ext.vm.reduction import attributes_of
from colab_persist_ext.vm.values.standard import LOCK_TYPES

_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs__", "__getnewargs_ex__")
_MAPPINGS = frozenset({dict, OrderedDict, defaultdict, Counter})
_CONTAINERS = _MAPPINGS | {list, set, deque}
_ATOMS = frozenset({str, bytes, int, float, bool, type(None), tuple, FunctionType})
_DEPTH = 3
_MOST_COPIES = 64  # The most nested copies for one object, besides its own attributes.
_LONG = 100  # A longer container is copied shallowly.
_MOST_REPEATS = 8  # Copying one long container for each of many objects would be quadratic.


def pickling_modules(kind: type) -> list[str]:
    """The modules outside the standard library whose Python code pickles an instance of `kind`."""
    hooks = (getattr(kind, name, None) for name in _HOOKS)
    modules = (str(hook.__module__) for hook in hooks if isinstance(hook, FunctionType))
    return [name for name in modules if name.partition(".")[0] not in sys.stdlib_module_names]


class PicklingCopies:
    """Reduces copies of objects. `originals` maps each unchanged copy back to the live object."""

    def __init__(self) -> None:
        self.originals: dict[int, tuple[object, object]] = {}
        self._held: set[int] = set()
        self._repeats: Counter[int] = Counter()

    def reduce(self, value: object) -> Any:
        self._copies: dict[int, Any] = {}
        self._as_copied: dict[int, list[object]] = {}
        if not attributes_of(value) or (duplicate := self._copy_object(value, _DEPTH)) is value:
            return value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        # The top copy stands for `value` even if its pickling code changes it.
        self._as_copied.pop(id(duplicate))
        try:
            reduction = duplicate.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        finally:
            # The copy's `__del__` would release what the live object holds.
            if hasattr(type(value), "__del__"):
                object.__setattr__(duplicate, "__class__", _Blank)
        for copy, original in self._copies.values():
            if self._is_unchanged(copy, set()):
                self.originals[id(copy)] = copy, original
        return reduction

    def _copy(self, value: Any, depth: int) -> Any:
        kind: Any = type(value)
        if id(value) in self._copies:
            return self._copies[id(value)][0]
        if kind in _ATOMS or issubclass(kind, type | ModuleType):
            return value
        if kind in LOCK_TYPES:
            return value if self._comes_free(value) else self._note(threading.RLock(), value)
        if depth and (depth == _DEPTH or len(self._copies) <= _MOST_COPIES):
            if kind in _CONTAINERS:
                return self._copy_container(value, depth - 1)
            is_plain = not hasattr(kind, "__del__") and kind.__hash__ in (None, object.__hash__)
            if is_plain and attributes_of(value) and _empty(kind) is not None:
                return self._copy_object(value, depth - 1)
        is_handle = hasattr(kind, "close") and not hasattr(kind, "__len__")
        return self._note(_KeptOpen(value), value) if is_handle else value

    def _comes_free(self, lock: Any) -> bool:
        """Whether a lock can be had soon. The paused cell may hold it, and would never let go."""
        if id(lock) in self._held or not lock.acquire(timeout=0.1):
            self._held.add(id(lock))
            return False
        lock.release()
        return True

    def _copy_container(self, value: Any, depth: int) -> Any:
        if is_long := len(value) > _LONG:
            self._repeats[id(value)] += 1
            if self._repeats[id(value)] > _MOST_REPEATS:
                return value
        copy = self._note(value.copy(), value)
        if not is_long and type(value) is not set:
            for key in list(copy) if type(value) in _MAPPINGS else range(len(copy)):
                copy[key] = self._copy(copy[key], depth)
        self._as_copied[id(copy)] = _contents(copy)
        return copy

    def _copy_object(self, value: Any, depth: int) -> Any:
        """A copy of an object, or the object itself if its class or a base is written in C."""
        if (copy := _empty(type(value))) is None:
            return value
        self._note(copy, value)
        for name, part in attributes_of(value).items():
            if isinstance(getattr(type(value), name, None), MemberDescriptorType):
                object.__setattr__(copy, name, self._copy(part, depth))
            else:
                object.__getattribute__(copy, "__dict__")[name] = self._copy(part, depth)
        self._as_copied[id(copy)] = _contents(copy)
        return copy

    def _note(self, copy: Any, original: object) -> Any:
        self._copies[id(original)] = copy, original
        return copy

    def _is_unchanged(self, copy: object, seen: set[int]) -> bool:
        """Whether the pickling code left a copy alone. A changed copy is saved as it was left."""
        if id(copy) in seen or (before := self._as_copied.get(id(copy))) is None:
            return True
        seen.add(id(copy))
        now = _contents(copy)
        is_same = len(now) == len(before) and all(map(operator.is_, now, before))
        return is_same and all(self._is_unchanged(part, seen) for part in now[: 2 * _LONG])


class _Blank:
    pass


class _KeptOpen:
    """Wraps a file or a connection so that pickling code cannot close it."""

    def __init__(self, handle: object) -> None:
        self._handle = handle

    def __getattr__(self, name: str) -> Any:
        return getattr(self._handle, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._handle)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._handle.__reduce_ex__(protocol)

    def __enter__(self) -> Any:
        return self

    def close(self, *_: object, **__: object) -> None:
        pass

    __exit__ = close


def _empty(kind: type) -> Any:
    """An instance with no attributes, or None for a class written in C.

    One with a `__del__` starts as a `_Blank`, so that it can be turned back into one and never be
    finalized.
    """
    makers = (vars(base).get("__new__") for base in kind.__mro__[:-1])
    if not all(maker is None or isinstance(maker, staticmethod) for maker in makers):
        return None
    try:
        if not hasattr(kind, "__del__"):
            return object.__new__(kind)
        object.__setattr__(blank := _Blank(), "__class__", kind)
    except TypeError:
        return None
    return blank


def _contents(copy: Any) -> list[object]:
    if type(copy) not in _CONTAINERS:
        copy = attributes_of(copy)
    return [*copy.values(), *copy] if isinstance(copy, dict) else list(copy)
