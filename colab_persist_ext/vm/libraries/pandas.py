"""pandas: its options. Its frames are part of the stored format, in `vm.values.frames`."""

import functools
import importlib
import operator
import sys
from typing import Any

from colab_persist_ext.vm.libraries.library import Library, Options


def _read_settings(pandas: Any) -> dict[str, Any]:
    config = sys.modules["pandas._config.config"]  # Only this knows the defaults, and never warns.
    changed = {}
    for name, option in config._registered_options.items():
        value = functools.reduce(operator.getitem, name.split("."), config._global_config)
        if value != option.defval:
            changed[name] = value
    return changed


def _apply_settings(changed: dict[str, Any]) -> None:
    for name, value in changed.items():
        importlib.import_module("pandas").set_option(name, value)


LIBRARY = Library(settings=Options(_read_settings, _apply_settings))
