"""XGBoost: a `DMatrix` is a pointer into C, and its data is read through a file.

The generator from which it samples rows and columns is in C too, and cannot be read.
"""

import importlib
import re
import tempfile
from pathlib import Path
from typing import Any

from colab_persist_ext.vm.libraries.library import Library
from colab_persist_ext.vm.reduction import RawBytes, Reduction, Routine, Sender, UnfitError, loaded

_SAMPLES = re.compile(r'"(subsample|colsample_by\w+)":"(?!1")')
_OTHER_SAMPLES = Routine("without seed_per_iteration, training it on draws other samples")


def _reduce(value: Any, sender: Sender) -> Reduction | None:
    if issubclass(type(value), loaded("xgboost", "Booster")):
        config = value.save_config()
        if _SAMPLES.search(config) and '"seed_per_iteration":"0"' in config:
            sender.warn(value, _OTHER_SAMPLES)
    if not issubclass(type(value), matrix := loaded("xgboost", "DMatrix")):
        return None
    if type(value) is not matrix:
        raise UnfitError(f"XGBoost cannot write a {type(value).__name__}")
    with tempfile.TemporaryDirectory() as folder:
        value.save_binary(file := Path(folder, "matrix"))
        data = file.read_bytes()
    return _matrix, (RawBytes(len(data), lambda: memoryview(data), is_copy=True),)


def _matrix(data: bytearray) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "matrix")).write_bytes(data)
        return importlib.import_module("xgboost").DMatrix(file)


LIBRARY = Library(reduce=_reduce)
