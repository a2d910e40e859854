"""Flax: what `flax.struct.dataclass` has told it about the notebook's classes."""

import importlib
import sys
from typing import Any

from colab_persist_ext.vm.libraries.library import Library
from colab_persist_ext.vm.reduction import Call, is_in_notebook


def _registrations() -> Call | None:
    registry = getattr(sys.modules.get("flax.serialization"), "_STATE_DICT_REGISTRY", {})
    own = [(kind, *pair) for kind, pair in list(registry.items()) if is_in_notebook(kind)]
    return Call(_register, own) if own else None


def _register(registrations: list[tuple[type, Any, Any]]) -> None:
    register = importlib.import_module("flax.serialization").register_serialization_state
    for registration in registrations:
        register(*registration, override=True)


LIBRARY = Library(
    state=_registrations,
    plain_classes=(("flax.nnx", "Object"), ("flax.nnx", "Pytree"), ("flax.nnx", "Variable")),
)
