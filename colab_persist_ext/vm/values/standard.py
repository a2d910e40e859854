"""Objects of the standard library whose own pickles are missing, unsafe or tied to a version."""

import dataclasses
import datetime
import enum
import functools
import importlib
import io
import os
import pathlib
import queue
import sys
import threading
import types
import typing
import weakref
from typing import Any

from colab_persist_ext.vm.reduction import (
    Call,
    Reduction,
    Routine,
    UnfitError,
    is_importable,
    loaded,
)

# These are saved by name, since a module would go on using its own object and not a copy.
_SINGLETONS = (
    ("os", "environ"),
    *(("sys", "stdout"), ("sys", "stderr")),
    *(("random", "_inst"), ("numpy.random.mtrand", "_rand"), ("torch", "default_generator")),
    *(("pandas", "NaT"), ("pandas", "NA"), ("matplotlib", "rcParams")),
    ("dataclasses", "MISSING"),
)
# These stand for something that ends with the process. A copy of their attributes would look alive
# and not work.
_HANDLES = (
    ("threading", "Thread", "a thread"),
    ("subprocess", "Popen", "a process"),
    ("multiprocessing.process", "BaseProcess", "a process"),
    ("multiprocessing.pool", "Pool", "a pool of workers"),
    ("concurrent.futures._base", "Executor", "a pool of workers"),
    ("concurrent.futures._base", "Future", "a future"),
    ("asyncio", "Future", "a future"),
    ("asyncio", "AbstractEventLoop", "an event loop"),
    ("socket", "socket", "a socket"),
    ("socketserver", "BaseServer", "a server"),
    ("logging", "Handler", "a log handler"),
    ("tempfile", "_TemporaryFileWrapper", "a temporary file"),
    ("types", "GeneratorType", "a running generator"),
    ("types", "AsyncGeneratorType", "a running async generator"),
    ("types", "CoroutineType", "a running coroutine"),
)
LOCK_TYPES = {type(threading.Lock()): "Lock", type(threading.RLock()): "RLock"}
_CachedFunction = type(functools.cache(os.getcwd))


def singletons() -> dict[int, Reduction]:
    """The reductions, by id, of the objects that arrive as the receiver's own of the same name."""
    in_types = [("types", name) for name in types.__all__ if name.endswith("Type")]
    return {
        id(vars(sys.modules[module])[name]): (
            getattr,
            (Call(importlib.import_module, module), name),
        )
        for module, name in (*_SINGLETONS, *in_types)
        if name in getattr(sys.modules.get(module), "__dict__", ())
    }


def handle(value: Any) -> str | None:
    """What to call `value`, if it stands for something outside the process's memory."""
    kind: Any = type(value)
    if issubclass(kind, io.IOBase) and not issubclass(kind, io.StringIO | io.BytesIO):
        return "a closed file" if value.closed else "an open file"
    return _handle_of_kind(kind)


@functools.lru_cache(maxsize=1024)
def _handle_of_kind(kind: type) -> str | None:
    return next((what for *name, what in _HANDLES if issubclass(kind, loaded(*name))), None)


def reduce_lock(value: Any) -> Reduction | None:
    """Locks, also a queue's, arrive new and free, since no thread that holds one comes along."""
    if type(value) in (queue.Queue, queue.LifoQueue, queue.PriorityQueue):
        return (
            type(value),
            (value.maxsize,),
            {n: vars(value)[n] for n in ("queue", "unfinished_tasks")},
        )
    return (_new_lock, (LOCK_TYPES[type(value)],)) if type(value) in LOCK_TYPES else None


def _new_lock(kind: str) -> Any:
    return getattr(threading, kind)()


def reduce_standard(value: Any) -> Reduction | None:
    kind = type(value)
    if issubclass(kind, types.ModuleType) and value.__name__ in sys.modules:
        return importlib.import_module, (value.__name__,)
    if what := handle(value):
        raise UnfitError(Routine(f"{what} cannot be copied"))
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
    """Rebuild a time that had a pytz zone. pandas 3 does not install pytz, so zoneinfo will do."""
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
