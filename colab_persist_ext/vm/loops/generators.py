"""The random generators that live in modules, where no variable holds them."""

import importlib
import sys
from typing import Any

from colab_persist_ext.vm.values.random_states import GENERATORS


def take_random() -> dict[str, Any]:
    """The state of each one that is in use, by its module."""
    return {
        name: getattr(module, getter)()
        for name, (getter, _) in GENERATORS.items()
        if hasattr(module := sys.modules.get(name), getter)
        and getattr(module, "is_initialized", lambda: True)()
    }


def put_back_random(states: dict[str, Any]) -> None:
    for name, state in states.items():
        module = importlib.import_module(name)
        here = state[: module.device_count()] if name == "torch.cuda" else state
        getattr(module, GENERATORS[name][1])(here)
