"""Objects of the standard library whose own pickles are missing, unsafe or tied to a version."""

import dataclasses
import datetime
import enum
import functools
import importlib
import io
import os
import pathlib
import sys
import types
import typing
import weakref
from typing import Any

from colab_persist_ext.vm.values.reduction import Call, Reduction, UnfitError, is_importable

# A copy of one of these would be cut off from the module that goes on using the original.
_SINGLETONS = (
    ("os", "environ"),
    *(("sys", "stdout"), ("sys", "stderr")),
    *(("random", "_inst"), ("numpy.random.mtrand", "_rand"), ("torch", "default_generator")),
    *(("pandas", "NaT"), ("pandas", "NA"), ("matplotlib", "rcParams")),
    ("dataclasses", "MISSING"),
)
_CachedFunction = type(functools.cache(os.getcwd))


def singletons() -> dict[int, Reduction]:
    """By id, the reductions of objects that stand for their like on the other side."""
    in_types = [("types", name) for name in types.__all__ if name.endswith("Type")]
    return {
        id(vars(sys.modules[module])[name]): (
            getattr,
            (Call(importlib.import_module, module), name),
        )
        for module, name in (*_SINGLETONS, *in_types)
        if name in getattr(sys.modules.get(module), "__dict__", ())
    }


def reduce_standard(value: Any) -> Reduction | None:
    kind = type(value)
    if issubclass(kind, types.ModuleType) and value.__name__ in sys.modules:
        return importlib.import_module, (value.__name__,)
    if issubclass(kind, io.IOBase) and not issubclass(kind, io.StringIO | io.BytesIO):
        raise UnfitError(f"{'a closed' if value.closed else 'an open'} file cannot be copied")
    if kind in (types.GeneratorType, types.AsyncGeneratorType, types.CoroutineType):
        raise UnfitError(f"a running {kind.__name__.replace('_', ' ')} cannot be copied")
    if issubclass(kind, enum.Enum):
        return _reduce_constant(value)
    if kind in (pathlib.PosixPath, pathlib.WindowsPath):
        return pathlib.Path, (value.as_posix(),)
    if kind is datetime.datetime and type(value.tzinfo).__module__ == "pytz.tzfile":
        return _pytz_time, (value.astimezone(datetime.UTC), value.tzinfo.zone)
    if kind is functools.singledispatchmethod:
        return kind, (value.func,), {"dispatcher": value.dispatcher}
    if kind is _CachedFunction and not is_importable(value):
        return _cache, (value.__wrapped__, value.cache_parameters())
    if kind is functools.cached_property:
        return kind, (value.func,), {"attrname": value.attrname}
    if kind in (weakref.WeakKeyDictionary, weakref.WeakValueDictionary):
        return kind, (dict(value),)
    if kind is weakref.WeakSet:
        return kind, (list(value),)
    if kind in (weakref.ref, weakref.WeakMethod):
        return (_dead_reference, ()) if (target := value()) is None else (kind, (target,))
    if kind is dataclasses.InitVar:
        return kind, (value.type,)
    return _reduce_hint(value) if kind.__module__ == "typing" else None


def _reduce_constant(constant: enum.Enum) -> Reduction:
    kind = type(constant)
    if constant._name_ in kind.__members__:
        return _constant, (kind, constant._name_)
    return kind, (constant._value_,)


def _constant(kind: type[enum.Enum], name: str) -> enum.Enum:
    return kind[name]


def _pytz_time(utc: datetime.datetime, zone: str) -> datetime.datetime:
    """pandas 2 hands out times in pytz's zones, and pandas 3 no longer installs pytz."""
    try:
        return utc.astimezone(importlib.import_module("pytz").timezone(zone))
    except ModuleNotFoundError:
        return utc.astimezone(importlib.import_module("zoneinfo").ZoneInfo(zone))


def _dead_reference() -> object:
    return weakref.ref(set())


def _cache(function: Any, parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _reduce_hint(hint: Any) -> Reduction | None:
    kind = type(hint)
    if kind is typing.ForwardRef:
        return kind, (hint.__forward_arg__,)
    if kind is typing.TypeVar:
        options = {k: getattr(hint, f"__{k}__") for k in ("bound", "covariant", "contravariant")}
        return _type_variable, (hint.__name__, hint.__constraints__, options)
    if kind in (typing.ParamSpec, typing.TypeVarTuple):
        return kind, (hint.__name__,)
    if kind is typing.NewType and not is_importable(hint):
        return kind, (hint.__name__, hint.__supertype__), {"__module__": hint.__module__}
    return None


def _type_variable(name: str, constraints: tuple[type, ...], options: dict[str, Any]) -> object:
    make: Any = typing.TypeVar
    return make(name, *constraints, **options)
