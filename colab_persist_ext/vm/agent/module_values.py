"""Plain values that were assigned on the user's own modules since those were imported."""

import copy
import importlib
import os
import re
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path, PurePath
from types import ModuleType, NoneType
from typing import Any

_MOST_ITEMS = 10_000
_at_import: dict[str, dict[str, object]] = {}


def is_users_file(file: str, content: Path) -> bool:
    return file.startswith(f"{content}{os.sep}") and not re.search(r"-packages/|\.(zip|pyz)/", file)


class ImportWatch:
    """An import hook that records the plain values of each user module right after its import."""

    def __init__(self, content: Path) -> None:
        self._content = content

    def install(self) -> None:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if (
            spec
            and type(spec.loader) is SourceFileLoader
            and is_users_file(spec.loader.path, self._content)
        ):
            spec.loader = _NotingLoader(name, spec.loader.path)
        return spec


class _NotingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _at_import[module.__name__] = copy.deepcopy(_plain_values(module))


def assigned_values() -> Iterator[tuple[str, dict[str, object]]]:
    for name, before in list(_at_import.items()):
        now = _plain_values(sys.modules[name]) if name in sys.modules else {}
        # Compare by repr, so that 1 differs from True and NaN equals NaN.
        changed = {k: v for k, v in now.items() if k not in before or repr(v) != repr(before[k])}
        if changed:
            yield name, changed


def assign(module: str, values: dict[str, object]) -> None:
    """Set a module's values. Containers are refilled in place, as others may have imported them."""
    scope = vars(importlib.import_module(module))
    for name, value in values.items():
        old = scope.get(name)
        if isinstance(value, list | dict | set) and type(old) is type(value):
            scope[name].clear()
            (scope[name].extend if isinstance(value, list) else scope[name].update)(value)
        else:
            scope[name] = value


def _plain_values(module: ModuleType) -> dict[str, object]:
    items = list(vars(module).items())
    return {name: value for name, value in items if not name.startswith("__") and _is_plain(value)}


def _is_plain(value: object) -> bool:
    pending, seen = [value], 0
    while pending and (seen := seen + 1) + len(pending) < _MOST_ITEMS:
        item: Any = pending.pop()
        if type(item) in (list, tuple, set, frozenset, dict):
            pending += [*item, *item.values()] if type(item) is dict else item
        elif not (
            type(item) in (str, bytes, int, float, bool, NoneType) or isinstance(item, PurePath)
        ):
            return False
    return not pending
