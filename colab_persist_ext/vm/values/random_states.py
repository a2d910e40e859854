"""The state of the generators that live in modules, where no variable holds them."""

import importlib
import sys
from dataclasses import dataclass
from typing import Any

from colab_persist_ext.vm.reduction import Reduction

GENERATORS = {
    "random": ("getstate", "setstate"),
    "numpy.random": ("get_state", "set_state"),
    "torch": ("get_rng_state", "set_rng_state"),
    "torch.cuda": ("get_rng_state_all", "set_rng_state_all"),
}


@dataclass(frozen=True)
class _RandomState:
    """Pickling this reads a module's generator, and unpickling it sets that generator."""

    module: str

    def __reduce__(self) -> Reduction:
        getter, _ = GENERATORS[self.module]
        return _restore, (self.module, getattr(sys.modules[self.module], getter)())


def random_states() -> dict[str, object]:
    """One value for each generator in use, under a name that no variable can have."""
    modules = [module for module in GENERATORS if sys.modules.get(module)]
    if "torch.cuda" in modules and not sys.modules["torch.cuda"].is_initialized():
        modules.remove("torch.cuda")
    return {f"state of {module}": _RandomState(module) for module in modules}


def _restore(name: str, state: Any) -> None:
    module = importlib.import_module(name)
    if name == "torch.cuda":
        state = state[: module.device_count()]
    _, setter = GENERATORS[name]
    getattr(module, setter)(state)
