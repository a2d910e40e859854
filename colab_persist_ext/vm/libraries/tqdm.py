"""tqdm: a progress bar's counts and times are no part of a loop's state."""

from typing import Any

from colab_persist_ext.vm.libraries.library import Contents, Library
from colab_persist_ext.vm.reduction import loaded


def _contents(value: Any) -> Contents | None:
    if isinstance(value, loaded("tqdm", "tqdm")):
        return Contents({"iterable": value.iterable}, is_disposable=True)
    return None


LIBRARY = Library(contents=_contents)
