"""transformers: what a Trainer's callbacks hold only while it trains."""

from typing import Any

from colab_persist_ext.vm.libraries.library import Library
from colab_persist_ext.vm.reduction import Reduction, Sender, loaded, with_state

_INTEGRATIONS = "transformers.integrations.integration_utils"
# Each callback sets itself up anew at the next `train` if it finds its attributes like this.
_AT_REST: dict[tuple[str, str], dict[str, object]] = {
    (_INTEGRATIONS, "TensorBoardCallback"): {"tb_writer": None},
    (_INTEGRATIONS, "WandbCallback"): {"_initialized": False},
    ("transformers.trainer_callback", "ProgressCallback"): {
        "training_bar": None,
        "prediction_bar": None,
    },
}


def _reduce(value: Any, sender: Sender) -> Reduction | None:
    for callback, attributes in _AT_REST.items():
        if issubclass(type(value), loaded(*callback)):
            return with_state(value, vars(value) | attributes)
    return None


LIBRARY = Library(reduce=_reduce)
