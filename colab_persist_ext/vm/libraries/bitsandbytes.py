"""bitsandbytes: its two managers, and an optimizer's paged state.

Its parameters and optimizers need only what the file for PyTorch does for any subclass.
"""

import importlib
import sys
from typing import Any

from colab_persist_ext.vm.libraries.library import Library
from colab_persist_ext.vm.reduction import Reduction, Sender, loaded


def _reduce(value: Any, sender: Sender) -> Reduction | None:
    kind = type(value)
    if kind is loaded("bitsandbytes.functional", "GlobalPageManager"):
        return kind.get_instance, ()  # Each paged tensor signs up with it again.
    if kind is loaded("bitsandbytes.optim.optimizer", "GlobalOptimManager"):
        # `pid2config` has addresses for keys. The optimizers go by `index2config`.
        return kind.get_instance, (), vars(value) | {"pid2config": {}}
    if kind is sys.modules["torch"].Tensor and vars(value).get("is_paged"):
        return _paged, (value.detach(), value.page_deviceid)
    return None


def _paged(data: Any, device_index: int | None) -> Any:
    """Memory that CUDA pages. Ordinary memory that passed for such would end the process."""
    torch = importlib.import_module("torch")
    if not torch.cuda.is_available():
        return data
    functional = importlib.import_module("bitsandbytes.functional")
    device = torch.device("cuda", min(device_index or 0, torch.cuda.device_count() - 1))
    paged = functional.get_paged(*data.shape, dtype=data.dtype, device=device)
    paged.copy_(data)
    functional.GlobalPageManager.get_instance().paged_tensors.append(paged)
    return paged


LIBRARY = Library(reduce=_reduce, also_sees=("torch",))
