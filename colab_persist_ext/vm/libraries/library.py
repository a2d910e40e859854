"""What a file in this folder can say about its library. Each part is optional."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from colab_persist_ext.vm.reduction import Reduction, Sender

Reducer = Callable[[Any, Sender], Reduction | None]


class Options(NamedTuple):
    """A library's options, as far as they differ from the defaults. They are a stored format."""

    read: Callable[[Any], dict[str, Any]]
    apply: Callable[[dict[str, Any]], None]
    are_per_thread: bool = False


@dataclass(frozen=True)
class Library:
    reduce: Reducer | None = None
    """Takes one of its objects apart, where the object's own pickling would not do."""
    settings: Options | None = None
    state: Callable[[], object] | None = None
    """Returns a value that brings back some hidden state of the library when it is unpickled."""
    after_each_step: Callable[[Callable[[], None]], Callable[[], None]] | None = None
    """Has a function called after each step of any optimizer. Its result undoes that."""
    array_types: tuple[tuple[str, str], ...] = ()
    """The module and name of each class that may hold trained weights."""
    inlined_attributes: tuple[str, ...] = ()
    """Dictionaries whose entries its users know as attributes."""
    injected_globals: str = ""
    """A pattern for the names that it puts among the user's."""
    also_sees: tuple[str, ...] = ()
    """Other packages whose objects `reduce` is to be shown."""
