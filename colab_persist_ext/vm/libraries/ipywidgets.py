"""ipywidgets: a copy of a widget would be one that no page knows."""

from typing import Any

from colab_persist_ext.vm.libraries.library import Library
from colab_persist_ext.vm.reduction import Routine, Sender, UnfitError, loaded


def _refuse(value: Any, sender: Sender) -> None:
    if issubclass(type(value), loaded("ipywidgets", "Widget")):
        raise UnfitError(Routine("a widget belongs to its kernel"))


LIBRARY = Library(reduce=_refuse)
