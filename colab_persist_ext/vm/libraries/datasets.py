"""Hugging Face datasets: a table pickles as a path in a cache, which the next runtime lacks."""

from typing import Any

from colab_persist_ext.vm.libraries.library import Library
from colab_persist_ext.vm.reduction import Reduction, Sender, loaded
from colab_persist_ext.vm.value_files import path_on_arrival


def _reduce(value: Any, sender: Sender) -> Reduction | None:
    kind = type(value)
    if kind is loaded("datasets.table", "MemoryMappedTable"):
        return kind.from_file, (path_on_arrival(value.path, value, sender), value.replays)
    if kind is loaded("datasets.table", "ConcatenationTable"):
        return kind.from_blocks, (value.blocks,)
    return None


LIBRARY = Library(reduce=_reduce)
