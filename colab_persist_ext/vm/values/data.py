"""Pickles data so that other versions can read it, and so that equal values give equal bytes."""

import pickle
import sys
from collections.abc import Callable
from typing import Any, Protocol

import cloudpickle

from colab_persist_ext.vm.values.arrays import reduce_array
from colab_persist_ext.vm.values.frames import reduce_pandas
from colab_persist_ext.vm.values.reduction import Call, Reduction, UnfitError
from colab_persist_ext.vm.values.standard import reduce_standard, singletons
from colab_persist_ext.vm.values.tensors import reduce_torch


def _refuse_widget(value: Any) -> None:
    if isinstance(value, sys.modules["ipywidgets"].Widget):
        raise UnfitError("a widget belongs to its kernel")


_LIBRARIES: dict[str, Callable[[Any], Reduction | None]] = {
    "ipywidgets": _refuse_widget,
    "numpy": reduce_array,
    "pandas": reduce_pandas,
    "torch": reduce_torch,
}


class Writable(Protocol):
    def write(self, chunk: Any, /) -> object: ...


class DataPickler(pickle.Pickler):
    """Leaves classes, functions and blobs to its subclasses."""

    # Properties, bound methods, dictionary views, loggers and more.
    dispatch_table = cloudpickle.Pickler.dispatch_table

    def __init__(self, file: Writable) -> None:
        super().__init__(file, protocol=5)
        self._singletons = singletons()
        self._strings: dict[str, str] = {}
        self._sets: dict[int, tuple[object, Call | None]] = {}

    def persistent_id(self, value: Any) -> object:
        """The only hook that sees built-in types. What it returns here stands in for `value`."""
        kind = type(value)
        if kind is str:
            # Otherwise the bytes would depend on which equal strings are one object.
            return self._strings.setdefault(value, value)
        if kind is set or kind is frozenset:
            if id(value) not in self._sets:
                self._sets[id(value)] = value, _in_order(value)
            return self._sets[id(value)][1]
        return None

    def reducer_override(self, value: Any) -> Any:
        library = type(value).__module__.partition(".")[0]
        reduce = _LIBRARIES[library] if library in _LIBRARIES and library in sys.modules else None
        return (
            self._singletons.get(id(value))
            or (reduce and reduce(value))
            or reduce_standard(value)
            or NotImplemented
        )


def _in_order(items: set[Any] | frozenset[Any]) -> Call | None:
    """A set's own order depends on its history and on the process's hash seed."""
    if set(map(type, items)) in ({str}, {int}):
        return Call(type(items), sorted(items))
    if all(map(_is_plain, items)):
        return Call(type(items), sorted(items, key=repr))
    return None


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | bytes | int | float)
