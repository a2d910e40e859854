"""Wraps the training method of each library that has one, when the program imports that library.

Every Python process of a job imports this as it starts, so it imports little itself.
"""

import functools
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

HAS_RETRIES = "COLAB_HAS_RETRIES"
"""This environment variable is not empty in work that is to go on after a reclaim."""
_METHODS = {
    "transformers.trainer": ("Trainer", "train"),
    "lightning.pytorch.trainer.trainer": ("Trainer", "fit"),
    "pytorch_lightning.trainer.trainer": ("Trainer", "fit"),
    "keras.src.models.model": ("Model", "fit"),
}


class _Finder:
    @classmethod
    def find_spec(cls, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        others = sys.meta_path[sys.meta_path.index(cls) + 1 :] if name in _METHODS else ()
        specs = (
            each.find_spec(name, path, target) for each in others if hasattr(each, "find_spec")
        )
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                _wrap(module.__name__)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def hook_libraries() -> None:
    """Those that are imported, and those that will be."""
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    for name in _METHODS:
        _wrap(name)


def training_method(subject: object) -> str | None:
    """Its name, if this is a trainer or a model of a known library."""
    kinds = ((_class_in(module), method) for module, (_, method) in _METHODS.items())
    return next((method for kind, method in kinds if kind and isinstance(subject, kind)), None)


def _class_in(module: str) -> Any:
    return (
        getattr(sys.modules.get(module), _METHODS[module][0], None) if module in _METHODS else None
    )


def _wrap(module: str) -> None:
    kind = _class_in(module)
    own: Any = kind and getattr(kind, _METHODS[module][1], None)
    if not own or hasattr(own, "is_resumable"):
        return

    @functools.wraps(own)
    def method(self: object, *args: Any, **kwargs: Any) -> Any:
        from colab_persist_ext.vm.loops.training import train

        return train(module.partition(".")[0], own, self, *args, **kwargs)

    vars(method)["is_resumable"] = True
    setattr(kind, _METHODS[module][1], method)
