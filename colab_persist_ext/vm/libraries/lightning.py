"""Lightning: a module stays with its Trainer, and a Trainer from the middle of `fit` can go on."""

from typing import Any

from colab_persist_ext.vm.libraries.library import Library
from colab_persist_ext.vm.reduction import Reduction, Routine, Sender, loaded, with_state

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_MID_FIT = Routine("it was in the middle of fit, and the next fit begins that epoch again")


def _reduce(value: Any, sender: Sender) -> Reduction | None:
    def is_a(module: str, name: str) -> bool:
        return any(issubclass(type(value), loaded(f"{p}{module}", name)) for p in _PACKAGES)

    if not sender.is_save:
        return None
    if is_a("", "LightningModule") and type(value).__getstate__.__module__.startswith(_PACKAGES):
        return with_state(value, dict(vars(value)))
    if is_a("", "Trainer") and value.state.status == "running":
        sender.warn(value, _MID_FIT)
    if is_a(".loops.loop", "_Loop") and vars(value).get("_data_fetcher"):
        # These hold running iterators, and are made anew when they are missing.
        return with_state(value, vars(value) | {"_data_fetcher": None, "_combined_loader": None})
    return None


LIBRARY = Library(reduce=_reduce)
