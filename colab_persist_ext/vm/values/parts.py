"""Names the parts of values, as in `trainer.callbacks[1].writer`, and runs none of their code."""

import functools
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from colab_persist_ext.base.logs import logged
from colab_persist_ext.vm import libraries
from colab_persist_ext.vm.reduction import (
    NUMBER_TYPES,
    Remark,
    Remarks,
    attributes_of,
    is_importable,
)
from colab_persist_ext.vm.values.placeholders import Placeholder
from colab_persist_ext.vm.values.standard import handle

_MOST_NAMED = 50
_KEY_CHARACTERS = 80


class Part(NamedTuple):
    value: Any
    step: str
    holder: "Part | None"

    @property
    def path(self) -> str:
        steps, part = [self.step], self.holder
        while part:
            steps.append(part.step)
            part = part.holder
        return "".join(reversed(steps))


def walk(roots: Mapping[str, object], enter: Callable[[Any], bool]) -> Iterator[Part]:
    """Yield each part once, by its shortest path. `enter` says whether to look inside one."""
    pending = deque(Part(value, name, None) for name, value in roots.items())
    seen: dict[int, object] = {id(scope := vars(sys.modules["__main__"])): scope}
    inlined = libraries.inlined_attributes()
    while pending:
        if id((part := pending.popleft()).value) in seen:
            continue
        seen[id(part.value)] = part.value
        yield part
        if type(part.value) not in (str, bytes) and enter(part.value):
            with logged(Exception):
                inner = _inside(part.value, inlined)
                pending += (Part(v, step, part) for step, v in inner if type(v) not in NUMBER_TYPES)


def by_path(remarks: Remarks, variables: Mapping[str, object]) -> dict[str, Remark]:
    """Key the remarks by the paths of their objects, and tell each placeholder its path."""
    named, unnamed = dict[str, Remark](), dict(remarks)
    for part in walk(variables, lambda value: type(value) is not Placeholder) if remarks else ():
        if remark := unnamed.pop(id(part.value), None):
            named[part.path] = remark
            if type(part.value) is Placeholder:
                vars(part.value)["_path"] = part.path
            if not unnamed:
                break
    # The rest have no path: a class's own pickling made them, or they were dropped during a load.
    told = {remark.text for remark in named.values()}
    for remark in unnamed.values():
        if remark.text not in told:
            kind = type(remark.about)
            named["a part" if kind is Placeholder else f"a {kind.__name__} inside"] = remark
    return named


def texts_of(remarks: Mapping[str, Remark]) -> dict[str, str]:
    """The texts of the first remarks, which are those with the shortest paths."""
    return {path: remark.text for path, remark in islice(remarks.items(), _MOST_NAMED)}


def arrays_in(value: object) -> dict[str, Any]:
    """The tensors and arrays that `value` holds. A model's are named as in its `state_dict`."""
    kinds = libraries.array_types()
    parts = walk({"": value}, lambda part: not (issubclass(type(part), kinds) or handle(part)))
    found = (part for part in parts if issubclass(type(part.value), kinds))
    return {part.path.removeprefix("."): part.value for part in found}


def _inside(value: Any, inlined: Iterable[str]) -> Iterator[tuple[str, object]]:
    kind = type(value)
    if kind is Placeholder:
        if recipe := value._recipe:
            is_attributes = type(recipe.state) is dict
            yield from _dotted(recipe.state if is_attributes else {"state": recipe.state}, inlined)
            for held in (recipe.items, recipe.entries, recipe.arguments):
                yield from _inside(held, inlined)
        return
    if issubclass(kind, ModuleType) or (issubclass(kind, type) and is_importable(value)):
        return
    if issubclass(kind, dict):
        for number, (key, item) in enumerate(list(dict.items(value))):
            is_short = type(key) is int or (type(key) is str and len(key) < _KEY_CHARACTERS)
            yield f"[{key!r}]" if is_short else f"[entry {number}]", item
    for sequence in (list, tuple, deque, set, frozenset):
        if issubclass(kind, sequence):
            items = list(sequence.__iter__(value))
            yield from ((f"[{number}]", item) for number, item in enumerate(items))
    held_in_c = {name: getattr(value, name) for name in _C_ATTRIBUTES.get(kind, ())}
    own = dict(vars(value)) if issubclass(kind, type) else attributes_of(value)
    yield from _dotted(own | held_in_c, inlined)


def _dotted(attributes: dict[str, Any], inlined: Iterable[str]) -> Iterator[tuple[str, object]]:
    for name, part in attributes.items():
        if name in inlined and isinstance(part, dict):
            yield from _dotted(part, ())
        else:
            yield f".{name}", part


_C_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    FunctionType: ("__closure__", "__defaults__", "__kwdefaults__"),
    CellType: ("cell_contents",),
    MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
}
