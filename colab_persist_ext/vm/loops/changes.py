"""Saves what a loop has changed since its start, and makes the same changes in a later run.

An object that was there at the start is never copied: it is named by its path from a variable, and
refilled if it has changed. So whoever holds it sees the change, and frozen weights cost nothing.
"""

import weakref
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from colab_persist_ext.vm.loops.bindings import Binding
from colab_persist_ext.vm.loops.positions import Position
from colab_persist_ext.vm.loops.survey import Node, Survey
from colab_persist_ext.vm.reduction import Call
from colab_persist_ext.vm.values import read_values
from colab_persist_ext.vm.values.arrays import reduce_view, viewable_arrays
from colab_persist_ext.vm.values.placeholders import Placeholder, reduce_left_out

_BATCH_BYTES = 64 << 20  # Arrays are loaded in batches, so that the host never holds a whole model.
_SMALL_BYTES, _FEW_OBJECTS = 64 << 20, 5000
_needed: ContextVar[list[Node]] = ContextVar("needed")


@dataclass(slots=True)
class _Known:
    path: tuple[str, ...]
    form: str
    find: Callable[[], object] | None
    """Returns the object while it lives. Without it, a new object at that address counts as it."""
    signature: int | None = None


class Baseline:
    """The objects at a loop's start. It keeps none alive that could be large."""

    def __init__(self, survey: Survey) -> None:
        nodes = [node for node in survey.nodes.values() if not node.contents.is_value]
        self._known = {
            id(node.value): _Known(node.path, node.form, _finder(node)) for node in nodes
        }
        for node in nodes:
            self._known[id(node.value)].signature = self._signature(node)

    def path_of(self, node: Node) -> tuple[str, ...] | None:
        """Where the object was at the start, or `None` if it is new."""
        known = None if node.contents.is_value else self._known.get(id(node.value))
        if known and known.form == node.form and (not known.find or known.find() is node.value):
            return known.path
        return None

    def changed_in(self, survey: Survey) -> list[Node]:
        """Also those that the loop has let go of, since others may still hold them."""
        alive = ((known.find and known.find(), known.path) for known in self._known.values())
        reached = len(survey.nodes)
        survey.add(start for start in alive if start[0] is not None)
        return [
            node
            for number, node in enumerate(survey.nodes.values())
            if self.path_of(node)
            and (number < reached or node.contents.refill)
            and self._known[id(node.value)].signature != self._signature(node)
        ]

    def count_as_changed(self, node: Node) -> None:
        if known := self._known.get(id(node.value)):
            known.signature = None

    def _signature(self, node: Node) -> int:
        children = (
            self._signature(child) if child.contents.is_value else self.path_of(child)
            for child in node.children.values()
        )
        return hash((node.own, *children))


class Changes:
    """The values to save for the objects that have changed. `named` are the keys of some roots.

    What those lead to is saved even if it has not changed, as long as it is small. An unseeded run
    gives it other values each time.
    """

    def __init__(self, baseline: Baseline, survey: Survey, named: Collection[str]) -> None:
        self._baseline, self._survey = baseline, survey
        self._numbers: dict[Node, int] = {}
        self._stand_ins: dict[Node, Call | None] = {}
        changed = baseline.changed_in(survey)
        self.unrestorable = [
            n for n in changed if not (n.contents.refill or n.contents.is_disposable)
        ]
        arrays = [node for node in survey.nodes.values() if node.contents.size]
        arrays.sort(key=lambda node: not baseline.path_of(node))  # A new view is of an old array.
        self._arrays = viewable_arrays(node.value for node in arrays)
        rest = [node for node in survey.reach(named) - {*changed} if baseline.path_of(node)]
        if len(rest) < _FEW_OBJECTS and sum(node.contents.size for node in rest) < _SMALL_BYTES:
            changed += sorted(rest, key=lambda node: node.path)
        changed = [node for node in changed if node.contents.refill]
        self.changed = [self._number(node) for node in changed]
        self.batches = list(self._in_batches([node for node in changed if node.contents.size]))
        self.objects = [self._entry(node) for node in changed if not node.contents.size]

    @property
    def needs(self) -> list[list[str]]:
        """Complete once the values have been pickled."""
        return [[node.form, *(self._baseline.path_of(node) or ())] for node in self._numbers]

    def stand_in(self, value: object) -> Call | None:
        if (node := self._survey.nodes.get(id(value))) is None:
            return None
        if node not in self._stand_ins:
            contents = node.contents
            if self._baseline.path_of(node):
                self._stand_ins[node] = Call(_live, self._number(node))
            elif _is_lost(node):
                build, arguments = reduce_left_out("it belonged to the run that was cut off")
                self._stand_ins[node] = Call(build, *arguments)
            elif view := reduce_view(value, self._arrays):
                self._stand_ins[node] = Call(view[0], *view[1])
            else:
                self._stand_ins[node] = contents.rebuild() if contents.rebuild else None
        return self._stand_ins[node]

    def lost_variables(self) -> set[str]:
        """The keys of those that the loop has bound to something which cannot be saved."""
        return {
            key
            for key, root in self._survey.roots.items()
            if type(root.value) is Binding
            and (held := root.children.get(""))
            and not self._baseline.path_of(held)
            and _is_lost(held)
        }

    def _number(self, node: Node) -> int:
        return self._numbers.setdefault(node, len(self._numbers))

    def _entry(self, node: Node) -> tuple[int, object]:
        return self._number(node), node.contents.state()

    def _in_batches(self, nodes: list[Node]) -> Iterator[list[tuple[int, object]]]:
        batch, size = [], 0
        for node in nodes:
            batch.append(self._entry(node))
            if (size := size + node.contents.size) >= _BATCH_BYTES or node is nodes[-1]:
                yield batch
                batch, size = [], 0


def find_needs(survey: Survey, position: Position) -> list[Node] | str:
    """The live objects that a saved state refers to, or else the root in which one is missing."""
    found = []
    for form, *path in position.needs:
        if (node := survey.follow(path)) is None or node.form != form:
            return path[0]
        found.append(node)
    return found


def apply(folder: Path, position: Position, needed: list[Node]) -> list[str]:
    """Refill the live objects. Returns what their libraries say is not as it was."""
    remarks = []
    for name in (*(f"arrays {number}" for number in range(position.batches)), "objects"):
        for number, state in read(folder, name, needed):
            node = needed[number]
            assert node.contents.refill
            remark = node.contents.refill(_keeping_live_parts(node, state))
            remarks += [remark] if isinstance(remark, str) else []
    return remarks


def read(folder: Path, name: str, needed: list[Node]) -> Any:
    """One value of a saved state, with the live objects in it that it refers to."""
    token = _needed.set(needed)
    try:
        return read_values(folder, [name])[name]
    finally:
        _needed.reset(token)


def _live(number: int) -> object:
    """Pickles name this function."""
    return _needed.get()[number].value


def _keeping_live_parts(node: Node, state: Any) -> object:
    """Where a variable or an attribute could not be saved, the one that is there will do better."""
    if type(node.value) is Binding:
        return node.value.get() or state if state and type(state[0]) is Placeholder else state
    if type(state) is dict and Placeholder in map(type, state.values()):
        live: Any = node.contents.state()
        return {k: live.get(k, v) if type(v) is Placeholder else v for k, v in state.items()}
    return state


def _is_lost(node: Node) -> bool:
    """Whether it cannot be saved. Code, locks and loggers can, though their state is nothing."""
    is_portable = type(node.value).__module__ in ("builtins", "_thread", "logging")
    contents = node.contents
    return (contents.is_disposable or contents.is_outside) and not (is_portable or contents.refill)


def _finder(node: Node) -> Callable[[], object] | None:
    value = node.value
    if type(value).__weakrefoffset__:
        return weakref.ref(value)
    if node.contents.refill and node.children:
        return None
    return lambda: value
