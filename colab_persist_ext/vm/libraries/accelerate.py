"""accelerate: its wrapper for mixed precision, and the state that all its objects share."""

import importlib
from typing import Any

from colab_persist_ext.vm.libraries.library import Library
from colab_persist_ext.vm.reduction import Reduction, Sender, loaded, with_state

_SHARED = ("PartialState", "AcceleratorState", "GradientState")


def _reduce(value: Any, sender: Sender) -> Reduction | None:
    kind = type(value)
    if kind is loaded("accelerate.utils.operations", "ConvertOutputsToFp32"):
        return with_state(value, dict(vars(value)))  # It refuses to be pickled, but can be.
    if kind in (loaded("accelerate.state", name) for name in _SHARED):
        shared = {name: _shared_state(name) for name in _SHARED}
        return _share, (kind,), shared, None, None, _fill_shared
    return None


def _shared_state(name: str) -> dict[str, Any]:
    state = dict(loaded("accelerate.state", name)._shared_state)
    if "_dataloader_references_ref" in state:  # No loop over a loader goes on after a restore.
        state["_dataloader_references_ref"] = [None]
    return state


def _share(kind: Any) -> Any:
    """Every instance of such a class has the same dictionary, which a pickle would not keep."""
    instance = kind.__new__(kind)
    instance.__dict__ = kind._shared_state
    return instance


def _fill_shared(instance: object, shared: dict[str, dict[str, Any]]) -> None:
    module = importlib.import_module("accelerate.state")
    for name, state in shared.items():
        getattr(module, name)._shared_state.update(state)


LIBRARY = Library(reduce=_reduce)
