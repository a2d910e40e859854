"""The types that all code which takes objects apart, or puts them together again, has in common."""

import copyreg
import functools
import pickle
import sys
from collections.abc import Callable, Collection, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from colab_persist_ext.errors import MissingPartError

NUMBER_TYPES = frozenset({int, float, bool, type(None)})
_DEFINITIONS = type, FunctionType, BuiltinFunctionType

Reduction = tuple[Any, ...]
"""What `__reduce__` returns."""


Guard = Callable[[str], AbstractContextManager[object]]
"""Surrounds the work on one variable, which may run any code. It can end that with an error."""


def unguarded(name: str) -> AbstractContextManager[object]:
    return nullcontext()


class UnfitError(pickle.PickleError):
    """A value cannot be saved, sent or loaded. The message is a short reason, fit to show."""


class UnreadableError(UnfitError):
    """A value's data is out of reach, as on a GPU after a CUDA error."""


class Routine(str):
    """A reason or a caveat that is expected. It shows in a receipt, and not as a cell's warning."""


class Remark(NamedTuple):
    """Something to tell the user about one object, which is named once its path is known."""

    about: Any
    text: str


Remarks = dict[int, Remark]
"""Remarks by the id of the object that each is about."""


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
    stamp: Callable[[], Hashable | None] = lambda: None
    """Changes whenever the data does, and is cheaper than reading it. `None` says nothing."""


class Call:
    """Arrives as the result of `function(*arguments)`."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._reduction = function, arguments

    def __reduce__(self) -> Reduction:
        return self._reduction


@dataclass
class Sender:
    """The settings for pickling one set of values, and what that pickling finds out."""

    python: tuple[int, int] | None
    """The receiver's version, if it is known."""
    is_save: bool = False
    """A save goes on without a part that cannot be pickled. A transfer fails instead."""
    is_for_older_release: bool = False
    """Whether the receiver is a release that lacks the rebuild functions of `vm.libraries`."""
    variables: Collection[object] = ()
    secrets: Collection[str] = ()
    arrays: dict[int, list[Any]] = field(default_factory=dict)
    """NumPy arrays whose views are to stay views, by the id of the memory's owner."""
    is_free: Callable[[RawBytes], bool] = lambda blob: False
    """Whether a blob will take no room, and so counts towards no limit."""
    will_be_there: Callable[[Path], bool] = lambda path: False
    """Whether the receiver gets this file in some other way."""
    room_for_files: float = float("inf")
    stand_in: Callable[[object], Call | None] | None = None
    """Returns what to send in place of an object, such as one that the receiver has already."""
    copies_containers: bool = False
    """Set once another thread has resized a container while it was being pickled."""

    uses: dict[str, object] = field(default_factory=dict, init=False)
    """The notebook's globals that the code among the values was found to use."""
    left_out: Remarks = field(default_factory=dict, init=False)
    caveats: Remarks = field(default_factory=dict, init=False)
    """Remarks on the values that will not come back quite as they are."""
    notes: dict[Hashable, Any] = field(default_factory=dict, init=False)
    """What reducers have worked out so far, each under a key of its own."""

    def warn(self, value: object, text: str) -> None:
        self.caveats[id(value)] = Remark(value, text)


@dataclass
class Receiver:
    """The state of one load. Put this class in a reduction, and the current instance arrives."""

    namespace: dict[str, Any]
    on_trial: bool = False
    """Whether this is only a trial load, in a fork of the kernel, which must write nothing."""
    classes: list[type] = field(default_factory=list)
    unfilled: list[type] = field(default_factory=list)
    placeholders: Remarks = field(default_factory=dict)
    caveats: Remarks = field(default_factory=dict)


def with_state(value: object, state: object) -> Reduction:
    """The reduction of an ordinary object, whatever its class would do about pickling."""
    return vars(copyreg)["__newobj__"], (type(value),), state


def loaded(module: str, name: str) -> Any:
    """A library's class for `isinstance`, which matches nothing until the module is imported."""
    return getattr(sys.modules.get(module), "__dict__", {}).get(name, ())


def is_importable(definition: Any) -> bool:
    """Whether a class or function can be found by name outside the notebook."""
    module = getattr(definition, "__module__", None)
    if module == "__main__" or module not in sys.modules:
        return False
    found: object = sys.modules[module]
    for name in getattr(definition, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found is definition or (isinstance(definition, type) and bool(short_name(definition)))


def attributes_of(value: object) -> dict[str, Any]:
    """An object's attributes, from its dictionary and its slots. None of its own code runs."""
    state: Any = object.__getstate__(value)
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state or {})


def short_name(cls: type) -> str | None:
    """A class's name in its module, where its qualified name leads nowhere, as for `jax.Array`."""
    name = cls.__qualname__.rpartition(".")[2]
    exported = getattr(sys.modules.get(cls.__module__), "__dict__", {}).get(name)
    return name if exported is cls and name != cls.__qualname__ else None


def is_in_notebook(definition: Any) -> bool:
    """Whether a class or function is the one that a cell has defined under its name."""
    found = vars(sys.modules["__main__"]).get(getattr(definition, "__qualname__", ""))
    return found is definition and definition.__module__ == "__main__"


def has_identity(found: Any) -> bool:
    """Whether variables that share `found` must still share it when loaded. Not so for a module."""
    kind: Any = type(found)
    if issubclass(kind, _DEFINITIONS):
        return not is_importable(found)
    if kind is tuple:
        return bool(found)
    return _instances_have_identity(kind)


@functools.lru_cache(maxsize=1024)
def _instances_have_identity(kind: Any) -> bool:
    dtypes = loaded("numpy", "dtype"), loaded("torch", "dtype")
    return not issubclass(kind, (ModuleType, CodeType, *dtypes))


def explain(error: BaseException) -> str:
    """Why a value could not be pickled or unpickled, in one short line."""
    if isinstance(error, UnfitError):
        # Not `str(error)`, which would lose a subclass such as `Routine`.
        reason: str = error.args[0]
        return reason
    if isinstance(error, MissingPartError):
        return error.why
    if isinstance(error, ModuleNotFoundError) and error.name:
        return f"the module {error.name} is not installed"
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    message = message_of(error).partition("\n")[0]
    return message if message.startswith("cannot pickle") else f"{type(error).__name__}: {message}"


def message_of(error: BaseException) -> str:
    try:
        return str(error)
    except BaseException:  # A user's own exception class can fail in `__str__`.
        return "its message cannot be shown"
