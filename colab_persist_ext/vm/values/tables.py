"""Long lists and dictionaries of plain data, such as a vocabulary, pickled in one call to C.

Otherwise each item would pass through our own hooks, once for each variable that reaches it.
"""

import io
import pickle
from collections.abc import Iterable
from itertools import chain
from typing import Any, NamedTuple

from colab_persist_ext.vm.reduction import NUMBER_TYPES, Call

LONG = 1000
_ATOMS = NUMBER_TYPES | {str}


class PlainTable(NamedTuple):
    stand_in: Call
    data: bytes
    paths: list[str]
    """The strings in it that start with a slash, and so may be paths."""


def as_table(container: list[Any] | dict[Any, Any]) -> PlainTable | None:
    """Pickle a container of numbers, strings or flat tuples of those. `None` for any other."""
    copy = container.copy()
    items: Iterable[Any] = [*copy, *copy.values()] if isinstance(copy, dict) else copy
    kinds = set(map(type, items))
    if kinds == {tuple}:
        kinds = set(map(type, items := list(chain.from_iterable(items))))
    if not kinds <= _ATOMS:
        return None
    pickler = pickle.Pickler(file := io.BytesIO(), 5)
    pickler.fast = True  # Or the bytes would depend on which equal items are one object.
    pickler.dump(copy)
    paths = (
        [item for item in items if type(item) is str and item[:1] == "/"] if str in kinds else []
    )
    return PlainTable(Call(pickle.loads, data := file.getvalue()), data, paths)
