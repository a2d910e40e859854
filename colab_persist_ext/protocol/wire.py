"""How requests, records and errors cross between processes, as JSON."""

import dataclasses
import enum
import functools
import json
import logging
import re
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Concatenate, Generic, ParamSpec, TypeVar

from colab_persist_ext import errors
from colab_persist_ext.advice import Advice, Remedy
from colab_persist_ext.base.logs import timed
from colab_persist_ext.errors import ColabPersistError
from colab_persist_ext.events import Listener, ignore

T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")
_log = logging.getLogger(__name__)


@typing.dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Request(Generic[R]):
    """A call that is answered with an `R`. `since` is the protocol's version that brought it.

    The class's name, in lower case with underscores, is its name on the wire.
    """

    wire_name: ClassVar[str]
    since: ClassVar[int]
    is_routine: ClassVar[bool]  # It is made so often that only a slow or failed one is logged.

    def __init_subclass__(cls, since: int = 1, routine: bool = False) -> None:
        super().__init_subclass__()
        cls.wire_name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", cls.__name__.lstrip("_")).lower()
        cls.since, cls.is_routine = since, routine
        dataclass(frozen=True, repr=False)(cls)  # Its fields may be secret.

    def read(self, reply: dict[str, Any]) -> R:
        """The result in a reply, or its error raised."""
        (kind,) = typing.get_args(self.__orig_bases__[0])  # type: ignore[attr-defined]
        return typing.cast(R, _convert(kind, unwrap(reply)))


class KernelRequest(Request[R]):
    """One that a kernel answers, with the router of `module`."""

    module: ClassVar[str]

    def expression(self, archive: str) -> str:
        """The one line by which any kernel, however fresh, calls into the shipped archive."""
        path = "__import__('sys').path"
        where = f"__import__('os').path.abspath({archive!r})"
        entry = "__import__('importlib').import_module('colab_persist_ext.vm.entry')"
        return (
            f"({where} in {path} or {path}.insert(0, {where}), {entry})[1]"
            f".call({self.module!r}, {self.wire_name!r}, {dumps(self)!r})"
        )


class Router:
    """Pairs requests with handlers. mypy checks that their fields and results agree."""

    def __init__(self) -> None:
        self._routes: dict[str, tuple[Any, Callable[..., object]]] = {}

    def add(self, request: Callable[P, Request[R]], handler: Callable[P, R]) -> None:
        self.add_long(request, lambda _, /, *args, **kwargs: handler(*args, **kwargs))

    def add_long(
        self, request: Callable[P, Request[R]], handler: Callable[Concatenate[Listener, P], R]
    ) -> None:
        """For a handler that reports its progress."""
        self._routes[typing.cast(Any, request).wire_name] = request, handler

    def answer(self, method: str, arguments: dict[str, Any], listener: Listener = ignore) -> object:
        kind, handler = self._routes[method]
        with timed(_log, f"Answering {method}", kind.is_routine):
            return handler(listener, **vars(decode(kind, arguments)))


class MalformedError(ColabPersistError, ValueError):
    """Some JSON lacks the shape of the record that it should be."""


class NotReadyError(ColabPersistError):
    """A request was turned away before it had any effect. The client can mend this, and retry."""


class StoreOfflineError(NotReadyError):
    """Drive must be mounted, or its token renewed."""


class UnpreparedError(NotReadyError):
    """The workspace or its kernel is not the one that the client last saw."""


class SavingError(NotReadyError):
    """A save, a restore or a restart has the runtime or the project to itself."""


class QueueAheadError(NotReadyError):
    """Cells that were handed over earlier have yet to run in this project."""


class SealedError(NotReadyError):
    """The last save is done, and the runtime waits for its release."""


class KernelLostError(NotReadyError):
    """A variable ended the kernel that was loading it. The next kernel passes it over."""


_ERRORS = {
    kind.__name__: kind
    for kind in (*vars(errors).values(), *NotReadyError.__subclasses__())
    if isinstance(kind, type) and issubclass(kind, ColabPersistError)
}


@dataclass(frozen=True)
class Failure:
    """An error on its way."""

    type: str
    message: str

    @staticmethod
    def of(error: BaseException) -> "Failure":
        if isinstance(error, ColabPersistError):
            return Failure(type(error).__name__, str(error))
        _log.error("Unexpected failure", exc_info=error)
        return Failure("", f"The runtime failed with {type(error).__name__}: {error}")

    def as_error(self) -> ColabPersistError:
        return _ERRORS.get(self.type, ColabPersistError)(self.message)


def reply_to(work: Callable[[], object]) -> dict[str, Any]:
    try:
        return {"result": encode(work())}
    except Exception as error:
        return {"error": encode(Failure.of(error))}


def unwrap(reply: dict[str, Any]) -> Any:
    match reply:
        case {"error": error}:
            raise decode(Failure, error).as_error()
        case {"result": result}:
            return result
    raise MalformedError("The runtime's reply has no result. Try again.")


_SCALARS = frozenset((str, int, float, bool, type(None)))


def dumps(value: object) -> str:
    return json.dumps(encode(value), separators=(",", ":"))


def encode(value: Any) -> Any:
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Advice):
        return {"kind": value.kind, "parts": encode(value.parts)}
    if isinstance(value, list | tuple):
        return [encode(item) for item in value]
    if dataclasses.is_dataclass(value):
        value = vars(value)
    return {key: encode(item) for key, item in value.items()} if isinstance(value, dict) else value


def decode(kind: type[T], data: Any) -> T:
    """Rebuild a record, or raise `MalformedError`. Unknown keys are dropped: they may be newer."""
    return typing.cast(T, _convert(kind, data))


def _convert(hint: Any, value: Any) -> Any:
    try:
        return _reader(hint)(value)
    except (TypeError, ValueError, LookupError, RecursionError) as error:
        name = getattr(hint, "__name__", "reply")
        raise MalformedError(
            f"A {name} cannot be read ({type(error).__name__}). It is damaged, or from a newer "
            "release: try again, or upgrade colab-persist-ext."
        ) from error


@functools.cache
def _reader(hint: Any) -> Callable[[Any], Any]:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        present = _reader(arguments[0])
        return lambda value: None if value is None else present(value)
    if origin in (list, tuple):
        item = _reader(arguments[0])
        return lambda value: origin(map(item, _expect(value, (list, tuple))))
    if origin is dict:
        item = _reader(arguments[1])
        return lambda value: {key: item(each) for key, each in _expect(value, dict).items()}
    if dataclasses.is_dataclass(hint) or typing.is_typeddict(hint):
        return functools.partial(_read_record, hint)
    if hint is str or origin is typing.Literal:  # A newer release may have more literals.
        return _read_text
    if hint in (int, float, bool):
        return lambda value: _expect(value, (int, float))
    return hint if isinstance(hint, enum.EnumType) else lambda value: value


@functools.cache
def _field_readers(kind: Any) -> dict[str, Callable[[Any], Any]]:
    return {name: _reader(hint) for name, hint in typing.get_type_hints(kind).items()}


def _read_record(kind: Any, data: Any) -> Any:
    readers = _field_readers(kind)
    fields = {k: readers[k](value) for k, value in _expect(data, dict).items() if k in readers}
    if missing := set(getattr(kind, "__required_keys__", ())) - fields.keys():
        raise KeyError(*missing)
    return kind(**fields)


def _read_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    parts = _expect(_expect(value, dict)["parts"], list)
    steps = (part if isinstance(part, str) else _read_record(Remedy, part) for part in parts)
    return Advice(*steps, kind=_expect(value["kind"], str))


def _expect(value: Any, kind: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{type(value).__name__} in place of {kind}")
    return value
