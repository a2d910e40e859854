"""The terms in which objects are taken apart and put together again."""

import pickle
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

Reduction = tuple[Any, ...]
"""What `__reduce__` returns."""


Attend = Callable[[str], AbstractContextManager[object]]
"""Surrounds the work on one variable, which may run any code. It can end that with an error."""


def unattended(name: str) -> AbstractContextManager[object]:
    return nullcontext()


class UnfitError(pickle.PickleError):
    """A value cannot make the journey. The message is a short reason, fit to show."""


@dataclass(frozen=True)
class RawBytes:
    """Raw memory that stays outside the pickle, and arrives as a `bytearray`.

    It is read only on demand, since that costs a copy when it is strided or on a GPU.
    """

    size: int
    read: Callable[[], memoryview]
    may_hold_text: bool = True
    is_copy: bool = False
    """Whether what `read` returns stays as it is when the value changes."""
    read_start: Callable[[int], bytes] | None = None
    """Reads the first bytes of a tensor cheaply."""


class Call:
    """Arrives as the result of `function(*arguments)`."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._reduction = function, arguments

    def __reduce__(self) -> Reduction:
        return self._reduction


@dataclass
class Sender:
    """What holds for all the values that leave together."""

    python: tuple[int, int] | None
    """The receiver's version, if it is known."""
    arrays: dict[int, list[Any]] = field(default_factory=dict)
    """NumPy arrays whose views are to stay views, by the id of the memory's owner."""
    uses: dict[str, object] = field(default_factory=dict)
    """The notebook's globals that the code among the values was found to use."""
    is_free: Callable[[RawBytes], bool] = lambda blob: False
    """Whether a blob will take no room, and so counts towards no limit."""


@dataclass
class Receiver:
    """Where values arrive. Its class, used in a reduction, arrives as the current instance."""

    namespace: dict[str, Any]
    classes: list[type] = field(default_factory=list)
    unfilled: list[type] = field(default_factory=list)


def is_importable(definition: Any) -> bool:
    """Whether a class or function can be found by name outside the notebook."""
    module = getattr(definition, "__module__", None)
    if module == "__main__" or module not in sys.modules:
        return False
    found: object = sys.modules[module]
    for name in getattr(definition, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found is definition


def explain(error: BaseException) -> str:
    """Why a value could not be pickled or unpickled, in one short line."""
    if isinstance(error, UnfitError):
        return str(error)
    if isinstance(error, ModuleNotFoundError) and error.name:
        return f"the module {error.name} is not installed"
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    message = message_of(error).partition("\n")[0]
    return message if message.startswith("cannot pickle") else f"{type(error).__name__}: {message}"


def message_of(error: BaseException) -> str:
    try:
        return str(error)
    except BaseException:  # The error's class is the user's too.
        return "its message cannot be shown"
