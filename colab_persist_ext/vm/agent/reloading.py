"""Makes edited modules take effect. IPython 7's own autoreload does not import on Python 3.12."""

import gc
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from colab_persist_ext.base.logs import logged
from colab_persist_ext.vm.agent.module_values import is_users_file


def reload_modules(
    workspace: Path, is_edited: Callable[[str], bool], namespace: dict[str, Any]
) -> None:
    """Reload the edited modules, and those that took names from them.

    Names in `namespace` then mean the new functions and classes, and so do existing instances.
    """
    # Old and new definitions, by the old one's id. Holding the old one keeps that id from reuse.
    successors: dict[int, tuple[object, Any]] = {}
    reloaded: dict[str, object] = {}
    for module in list(sys.modules.values()):  # A module is listed after those that it imports.
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if not (isinstance(file, str) and is_users_file(file, workspace)):
            continue
        before = dict(vars(module))
        borrows = any(
            id(value) in successors or (name in reloaded and reloaded[name] is value)
            for name, value in before.items()
        )
        if not (file.endswith(".py") and (borrows or is_edited(file)) and _reload(module)):
            continue
        for name, old in before.items():
            new = vars(module).get(name, old)
            if new is not old and not name.startswith("__"):
                reloaded[name] = old
                if isinstance(old, type | FunctionType):
                    successors[id(old)] = (old, new)
    for name, value in list(namespace.items()):
        if id(value) in successors:
            namespace[name] = successors[id(value)][1]
    _adopt_instances(successors)


def _reload(module: ModuleType) -> bool:
    try:
        importlib.reload(module)
    except Exception as error:
        # Dropping it makes the next import fail in the open, instead of running the old code.
        sys.modules.pop(module.__name__, None)
        print(f"The edited module {module.__name__} did not reload: {error!r}", file=sys.stderr)
        return False
    return True


def _adopt_instances(successors: dict[int, tuple[object, Any]]) -> None:
    classes = [old for old, _ in successors.values() if isinstance(old, type)]
    for holder in gc.get_referrers(*classes) if classes else ():
        if id(type(holder)) in successors:
            with logged(TypeError):  # If the class's slots have changed, it keeps the old class.
                object.__setattr__(holder, "__class__", successors[id(type(holder))][1])
