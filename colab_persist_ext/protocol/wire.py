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

    def __init_subclass__(cls, since: int = 1) -> None:
        super().__init_subclass__()
        cls.wire_name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", cls.__name__.lstrip("_")).lower()
        cls.since = since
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
        return handler(listener, **vars(decode(kind, arguments)))


class NotReadyError(ColabPersistError):
    """A request was turned away before it had any effect. The client can mend this, and retry."""


class StoreOfflineError(NotReadyError):
    """Drive must be mounted, or its token renewed."""


class UnpreparedError(NotReadyError):
    """The workspace or its kernel is not the one that the client last saw."""


class SavingError(NotReadyError):
    """A save or restore has the runtime to itself."""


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
    if "error" in reply:
        raise decode(Failure, reply["error"]).as_error()
    return reply["result"]


def dumps(value: object) -> str:
    return json.dumps(encode(value), separators=(",", ":"))


def encode(value: Any) -> Any:
    if isinstance(value, Advice):
        return {"kind": value.kind, "parts": encode(value.parts)}
    if isinstance(value, list | tuple):
        return [encode(item) for item in value]
    if dataclasses.is_dataclass(value):
        value = vars(value)
    return {key: encode(item) for key, item in value.items()} if isinstance(value, dict) else value


def decode(kind: type[T], data: Any) -> T:
    """Rebuild a dataclass. Unknown keys are dropped, so that the other side may be newer."""
    hints = _hints(kind)  # type: ignore[arg-type]
    return kind(**{key: _convert(hints[key], value) for key, value in data.items() if key in hints})


_hints = functools.cache(typing.get_type_hints)


def _convert(hint: Any, value: Any) -> Any:
    if not isinstance(value, list | dict):
        return hint(value) if isinstance(hint, enum.EnumType) else value
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return _convert(arguments[0], value)
    if isinstance(value, list):
        return origin(_convert(arguments[0], item) for item in value) if origin else value
    if origin is dict:
        return {key: _convert(arguments[1], item) for key, item in value.items()}
    if hint is str:
        parts = (p if isinstance(p, str) else decode(Remedy, p) for p in value["parts"])
        return Advice(*parts, kind=value["kind"])
    return decode(hint, value) if isinstance(hint, type) and hint is not Any else value
