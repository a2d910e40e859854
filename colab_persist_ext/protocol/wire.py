"""How records and errors cross between processes, as JSON."""

import dataclasses
import functools
import json
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar

from colab_persist_ext import errors
from colab_persist_ext.errors import ColabPersistError
from colab_persist_ext.events import Listener

T = TypeVar("T")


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


def dumps(value: object) -> str:
    return json.dumps(value, default=dataclasses.asdict, separators=(",", ":"))


def decode(kind: type[T], data: Any) -> T:
    """Rebuild a dataclass. Unknown keys are dropped, so that the other side may be newer."""
    hints = _hints(kind)  # type: ignore[arg-type]
    return kind(**{key: _convert(hints[key], value) for key, value in data.items() if key in hints})


def invoke(function: Callable[..., T], arguments: dict[str, Any], listener: Listener) -> T:
    """Call a function with arguments from JSON, and with `listener` if it takes one."""
    hints = _hints(function)
    decoded = {name: _convert(hints.get(name), value) for name, value in arguments.items()}
    return function(**decoded, listener=listener) if "listener" in hints else function(**decoded)


def encode_error(error: BaseException) -> dict[str, str]:
    if isinstance(error, ColabPersistError):
        return {"type": type(error).__name__, "message": str(error)}
    return {"type": "", "message": f"The runtime failed with {type(error).__name__}: {error}"}


def decode_error(data: dict[str, str]) -> ColabPersistError:
    return _ERRORS.get(data["type"], ColabPersistError)(data["message"])


def call_expression(archive: str, module: str, function: str, **arguments: object) -> str:
    """The one line by which any kernel, however fresh, calls into the shipped archive."""
    path = "__import__('sys').path"
    where = f"__import__('os').path.abspath({archive!r})"
    entry = "__import__('importlib').import_module('colab_persist_ext.vm.entry')"
    return (
        f"({where} in {path} or {path}.insert(0, {where}), {entry})[1]"
        f".call({module!r}, {function!r}, {dumps(arguments)!r})"
    )


def unwrap(reply: dict[str, Any]) -> Any:
    """The result in a reply, or its error raised."""
    if "error" in reply:
        raise decode_error(reply["error"])
    return reply["result"]


_hints = functools.cache(typing.get_type_hints)


def _convert(hint: Any, value: Any) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if value is None:
        return None
    if origin in (types.UnionType, typing.Union):
        return _convert(arguments[0], value)
    if origin is tuple:
        return tuple(_convert(arguments[0], item) for item in value)
    if origin is dict:
        return {key: _convert(arguments[1], item) for key, item in value.items()}
    return (
        decode(hint, value) if isinstance(hint, type) and dataclasses.is_dataclass(hint) else value
    )
