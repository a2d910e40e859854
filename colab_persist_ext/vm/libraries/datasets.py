"""Hugging Face datasets: a table pickles as a path in a cache, which the next runtime lacks."""

from typing import Any

from colab_persist_ext.vm.libraries.library import Contents, Library
from colab_persist_ext.vm.reduction import Reduction, Sender, loaded
from colab_persist_ext.vm.value_files import path_on_arrival

_SAMPLED_ROWS = 64


def _reduce(value: Any, sender: Sender) -> Reduction | None:
    kind = type(value)
    if kind is loaded("datasets.table", "MemoryMappedTable"):
        return kind.from_file, (path_on_arrival(value.path, value, sender), value.replays)
    if kind is loaded("datasets.table", "ConcatenationTable"):
        return kind.from_blocks, (value.blocks,)
    return None


def _contents(value: Any) -> Contents | None:
    """Some rows stand for a table. Its own fingerprint may change from one process to the next."""
    if not isinstance(value, loaded("datasets.arrow_dataset", "Dataset")):
        return None
    rows = value.with_format("arrow")[:: len(value) // _SAMPLED_ROWS + 1].to_pydict()
    transform = value.format["format_kwargs"].get("transform")
    return Contents({"transform": transform}, f"{len(value)} {rows}")


LIBRARY = Library(reduce=_reduce, contents=_contents)
