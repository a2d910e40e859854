"""matplotlib: its `rcParams`."""

import importlib
from typing import Any

from colab_persist_ext.vm.libraries.library import Library, Options


def _read_settings(matplotlib: Any) -> dict[str, Any]:
    now, before = dict.copy(matplotlib.rcParams), dict.copy(matplotlib.rcParamsOrig)
    names = now.keys() - {"backend", "backend_fallback", "interactive"}
    return {name: now[name] for name in sorted(names) if now[name] != before.get(name)}


def _apply_settings(changed: dict[str, Any]) -> None:
    importlib.import_module("matplotlib").rcParams.update(changed)


LIBRARY = Library(settings=Options(_read_settings, _apply_settings))
