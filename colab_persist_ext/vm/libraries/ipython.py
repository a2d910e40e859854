"""IPython: the shell stands for the receiver's, and none of the kernel's machinery is copied."""

import sys
from typing import Any

from colab_persist_ext.vm.libraries.library import Contents, Library
from colab_persist_ext.vm.reduction import Reduction, Routine, Sender, UnfitError, loaded


def _reduce(value: Any, sender: Sender) -> Reduction | None:
    get_ipython = sys.modules["IPython"].get_ipython
    if value is get_ipython():
        return get_ipython, ()
    if issubclass(type(value), loaded("traitlets.config", "Configurable")):
        raise UnfitError(Routine("it belongs to its kernel"))
    return None


def _contents(value: Any) -> Contents | None:
    """A magic in a loop reads and assigns variables that the loop's code does not show."""
    return Contents(is_outside=True) if value is sys.modules["IPython"].get_ipython() else None


LIBRARY = Library(reduce=_reduce, contents=_contents, also_sees=("ipykernel", "jupyter_client"))
