"""Describes a kernel's variables without running any code of theirs."""

import sys
from typing import Any

from colab_persist_ext.base.logs import logged
from colab_persist_ext.protocol.records import VariableInfo
from colab_persist_ext.vm.values import user_variables

_MOST = 500


def describe_variables(shell: Any) -> list[VariableInfo]:
    found = []
    for name, value in sorted(user_variables(shell).items())[:_MOST]:
        kind = type(value)
        title = (
            kind.__name__
            if kind.__module__ in ("builtins", "__main__")
            else f"{kind.__module__}.{kind.__name__}"
        )
        found.append(VariableInfo(name, title))
        with logged(Exception):  # A running cell may be changing it.
            found[-1] = VariableInfo(name, title, *_measure(value))
    return found


def _measure(value: Any) -> tuple[tuple[int, ...] | None, str | None, int | None]:
    if _is(value, "torch", "Tensor"):
        return tuple(value.shape), str(value.device), value.numel() * value.element_size()
    if _is(value, "torch.nn", "Module"):
        weights = list(sys.modules["torch.nn"].Module.parameters(value))
        devices = ",".join(sorted({str(weight.device) for weight in weights}))
        return None, devices or None, sum(w.numel() * w.element_size() for w in weights)
    if _is(value, "numpy", "ndarray") or _is(value, "pandas", "Series"):
        return value.shape, None, int(value.nbytes)
    if _is(value, "pandas", "DataFrame"):
        return value.shape, None, int(value.memory_usage().sum())
    if type(value) in (list, tuple, dict, set, frozenset, str, bytes, bytearray):
        return (len(value),), None, sys.getsizeof(value)
    return None, None, None


def _is(value: object, module: str, name: str) -> bool:
    return issubclass(type(value), getattr(sys.modules.get(module), name, ()))
