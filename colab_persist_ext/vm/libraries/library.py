"""What a file in this folder can say about its library. Each part is optional."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from colab_persist_ext.vm.reduction import Call, Reduction, Sender, attributes_of

Reducer = Callable[[Any, Sender], Reduction | None]


class Options(NamedTuple):
    """A library's options, as far as they differ from the defaults. They are a stored format."""

    read: Callable[[Any], dict[str, Any]]
    apply: Callable[[dict[str, Any]], None]
    are_per_thread: bool = False


class Contents(NamedTuple):
    """How a resumable loop sees one object. What is not in here is neither checked nor restored."""

    parts: Mapping[str, object] = {}
    """The objects that it holds, each under a label that is the same in any process."""
    data: Any = None
    """Whatever else tells it from another, as plain data."""
    state: Callable[[], object] = lambda: None
    refill: Callable[[Any], object] | None = None
    """Takes a saved `state`, in place. It may return a text that says what is not as it was."""
    size: int = 0
    """The bytes of an array."""
    memory: Any = None
    """A buffer that counts as part of `data`."""
    rebuild: Callable[[], Call] | None = None
    """What to save for an object that the loop has made, where its pickling would not do."""
    is_value: bool = False
    """It never changes, and an equal one will do as well."""
    is_generator: bool = False
    """Of random numbers."""
    is_disposable: bool = False
    """Its own state has no bearing on results, like that of a log or a progress bar."""
    is_outside: bool = False
    """Its state is out of sight, as in another process."""


def by_attributes(value: object, but: Collection[str] = ()) -> Contents:
    """The contents of an object whose attributes are all that it has. None of its own code runs."""
    held = {name: part for name, part in attributes_of(value).items() if name not in but}

    def refill(saved: dict[str, object]) -> None:
        own = getattr(value, "__dict__", {})
        for name in own.keys() - saved.keys() - {*but}:
            del own[name]
        for name, part in saved.items():
            if name not in own and hasattr(getattr(type(value), name, None), "__set__"):  # A slot.
                object.__setattr__(value, name, part)
            else:
                own[name] = part

    return Contents(
        {str(name): held[name] for name in sorted(held, key=str)}, None, held.copy, refill
    )


class Resumption(NamedTuple):
    """What `Training.reach` was given at the save that a training goes on from."""

    checkpoint: Path
    done: int
    notes: dict[str, float]


class Training(Protocol):
    """One call of a library's training method, which its file reports on in this order."""

    def begin(
        self,
        plan: object,
        model: object,
        size: int,
        given: dict[str, object],
        old_plan: Callable[[], str] | None = None,
    ) -> Resumption | None:
        """Only a training with an equal `plan` goes on from this one.

        `size` is the bytes of the weights that it saves. `given` is what else should be the same,
        by what messages call it. `old_plan` is how the first format told trainings apart.
        """

    def reach(
        self,
        done: int,
        standing: str,
        state: Callable[[], tuple[dict[str, object], Collection[object]]],
        write: Callable[[Path], None] = ...,
        notes: Callable[[], dict[str, float]] = ...,
    ) -> None:
        """At each point that the library can go on from, after `done` steps or epochs.

        `write` makes its own checkpoint. `state` returns the objects that this lacks, which are
        restored in place at the first such point, and those among their parts to leave alone.
        """

    def observe(self, batch: object, with_generators: bool = True) -> None:
        """The first batch after such a point. A retry is exact if it sees the same."""

    def log(self, axis: str, x: float, numbers: Mapping[str, object]) -> None:
        """At any time, the numbers that the library has logged, for the run's curves."""

    def show(self, step: str) -> None:
        """How far it has come, for people. By the first call, all restored numbers are logged."""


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
    """Other packages whose objects `reduce` and `contents` are to be shown."""
    contents: Callable[[Any], Contents | None] | None = None
    """Describes one of its objects to a resumable loop, where the general rules would not do."""
    plain_classes: tuple[tuple[str, str], ...] = ()
    """Classes whose attributes are all their state, though they have pickling of their own."""
    skipping: Callable[[Any], AbstractContextManager[None] | None] | None = None
    """For a source of items that can pass over some cheaply, the context in which it does."""
    train: Callable[..., Any] | None = None
    """Gets a `Training`, the library's training method and its arguments, and calls that method."""
