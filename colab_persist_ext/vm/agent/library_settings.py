"""The options of common libraries, as far as they differ from the defaults."""

import functools
import importlib
import operator
import sys
from collections.abc import Callable
from typing import Any

from colab_persist_ext.logs import logged

_NUMPY_PRINTING = {
    "precision": 8,
    "threshold": 1000,
    "edgeitems": 3,
    "linewidth": 75,
    "suppress": False,
    "sign": "-",
    "floatmode": "maxprec",
    "formatter": None,
}


def _read_matplotlib(matplotlib: Any) -> dict[str, Any]:
    now, before = dict.copy(matplotlib.rcParams), dict.copy(matplotlib.rcParamsOrig)
    names = now.keys() - {"backend", "backend_fallback", "interactive"}
    return {name: now[name] for name in sorted(names) if now[name] != before.get(name)}


def _apply_matplotlib(changed: dict[str, Any]) -> None:
    importlib.import_module("matplotlib").rcParams.update(changed)


def _read_numpy(numpy: Any) -> dict[str, Any]:
    printing = numpy.get_printoptions()
    errors = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}
    changed = {
        "set_printoptions": {
            k: printing[k] for k, v in _NUMPY_PRINTING.items() if printing[k] != v
        },
        "seterr": {k: v for k, v in numpy.geterr().items() if v != errors[k]},
    }
    return {setter: options for setter, options in changed.items() if options}


def _apply_numpy(changed: dict[str, Any]) -> None:
    for setter, options in changed.items():
        getattr(importlib.import_module("numpy"), setter)(**options)


def _read_pandas(pandas: Any) -> dict[str, Any]:
    config = sys.modules["pandas._config.config"]  # Only this knows the defaults, and never warns.
    changed = {}
    for name, option in config._registered_options.items():
        value = functools.reduce(operator.getitem, name.split("."), config._global_config)
        if value != option.defval:
            changed[name] = value
    return changed


def _apply_pandas(changed: dict[str, Any]) -> None:
    for name, value in changed.items():
        importlib.import_module("pandas").set_option(name, value)


def _read_torch(torch: Any) -> dict[str, Any]:
    determinism = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    cudnn = torch.backends.cudnn
    settings = {
        "dtype": (torch.get_default_dtype(), torch.float32),
        "deterministic": (determinism, (False, False)),
        "cudnn": ((cudnn.benchmark, cudnn.deterministic), (False, False)),
    }
    with logged(RuntimeError):  # It refuses if the newer way to set it was used.
        settings["matmul"] = torch.get_float32_matmul_precision(), "highest"
    return {name: value for name, (value, default) in settings.items() if value != default}


def _apply_torch(changed: dict[str, Any]) -> None:
    torch = importlib.import_module("torch")
    for name, value in changed.items():
        match name:
            case "dtype":
                torch.set_default_dtype(value)
            case "deterministic":
                torch.use_deterministic_algorithms(value[0], warn_only=value[1])
            case "cudnn":
                torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = value
            case "matmul":
                torch.set_float32_matmul_precision(value)


LIBRARIES: dict[str, tuple[Callable[[Any], object], Callable[[Any], None]]] = {
    "matplotlib": (_read_matplotlib, _apply_matplotlib),
    "numpy": (_read_numpy, _apply_numpy),
    "pandas": (_read_pandas, _apply_pandas),
    "torch": (_read_torch, _apply_torch),
}
