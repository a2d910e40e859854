"""Libraries that make the engine faster, and that a runtime may lack or be installing."""

import importlib
from contextlib import suppress
from types import ModuleType


def try_import(name: str) -> ModuleType | None:
    with suppress(ImportError):
        return importlib.import_module(name)
    importlib.invalidate_caches()  # Python remembers which folders of its path did not exist.
    with suppress(ImportError):
        return importlib.import_module(name)
    return None
