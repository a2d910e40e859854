"""All that we know of particular libraries, in one file for each.

Saving is safe for a library that has no file here. A file only makes more come back. Pickles name
the functions in these files, so their names and parameters are part of the stored format.
"""

import functools
import importlib
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from colab_persist_ext.vm.libraries.library import Contents, Library, Options, Reducer
from colab_persist_ext.vm.reduction import loaded

# The file for each package. One that builds on another comes before it.
_FILES = {
    "accelerate": "accelerate",
    "bitsandbytes": "bitsandbytes",
    "datasets": "datasets",
    "flax": "flax",
    "IPython": "ipython",
    "ipywidgets": "ipywidgets",
    "keras": "keras",
    "lightning": "lightning",
    "pytorch_lightning": "lightning",
    "tqdm": "tqdm",
    "transformers": "transformers",
    "xgboost": "xgboost",
    "jax": "jax",
    "matplotlib": "matplotlib",
    "numpy": "numpy",
    "pandas": "pandas",
    "torch": "torch",
}

__all__ = ["Reducer"]


def reducers_for(modules: Iterable[object]) -> list[Reducer]:
    """Those that are to see an object whose classes are from these modules."""
    packages = {str(module).partition(".")[0] for module in modules}
    return [
        library.reduce
        for package, library in _in_use()
        if library.reduce and not packages.isdisjoint((package, *library.also_sees))
    ]


def contents_of(value: object) -> Contents | None:
    kind: Any = type(value)
    return next(filter(None, (describe(value) for describe in _describers_of(kind))), None)


@functools.lru_cache(maxsize=1024)
def _describers_of(kind: type) -> list[Callable[[Any], Contents | None]]:
    packages = {str(base.__module__).partition(".")[0] for base in kind.__mro__}
    return [
        library.contents
        for package, library in _in_use()
        if library.contents and not packages.isdisjoint((package, *library.also_sees))
    ]


def plain_classes() -> tuple[type, ...]:
    kinds = (loaded(*name) for _, library in _in_use() for name in library.plain_classes)
    return tuple(filter(None, kinds))


def skipping(source: object) -> AbstractContextManager[None] | None:
    ways = (library.skipping(source) for _, library in _in_use() if library.skipping)
    return next(filter(None, ways), None)


def training_of(package: str) -> Callable[..., Any]:
    train = _library(package).train
    assert train
    return train


def is_known(module: str) -> bool:
    """Whether its library has a file here, which answers for what the library's pickling drops."""
    return module.partition(".")[0] in _FILES


def settings_in_use() -> dict[str, Options]:
    return {package: library.settings for package, library in _in_use() if library.settings}


def settings_of(package: str) -> Options:
    settings = _library(package).settings
    assert settings
    return settings


def states() -> dict[str, object]:
    """Each under a name that no variable can have."""
    found = {package: library.state() for package, library in _in_use() if library.state}
    return {f"hidden state of {package}": state for package, state in found.items() if state}


def after_each_step(action: Callable[[], None]) -> list[Callable[[], None]]:
    """Returns the functions that undo this."""
    return [library.after_each_step(action) for _, library in _in_use() if library.after_each_step]


def array_types() -> tuple[type, ...]:
    kinds = (loaded(*name) for _, library in _in_use() for name in library.array_types)
    return tuple(filter(None, kinds))


def inlined_attributes() -> set[str]:
    return {name for package in _FILES for name in _library(package).inlined_attributes}


def is_injected(name: str) -> bool:
    return name.startswith("__") and bool(_injected().match(name))


@functools.cache
def _injected() -> re.Pattern[str]:
    patterns = (_library(package).injected_globals for package in _FILES)
    return re.compile("|".join(filter(None, patterns)))


def _in_use() -> Iterator[tuple[str, Library]]:
    return ((package, _library(package)) for package in _FILES if _is_imported(package))


def _is_imported(package: str) -> bool:
    """The cell may stand in the middle of the import."""
    spec = getattr(sys.modules.get(package), "__spec__", None)
    return spec is not None and not getattr(spec, "_initializing", False)


@functools.cache
def _library(package: str) -> Library:
    library: Library = importlib.import_module(f"{__name__}.{_FILES[package]}").LIBRARY
    return library
