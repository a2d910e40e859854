"""PyTorch's storages as raw memory, and its devices as whatever the receiver has.

A tensor pickles itself as a view of a storage, so tensors that share memory go on sharing it. The
exception is one on a device that has no storages, such as a TPU.
"""

import contextlib
import ctypes
import importlib
import pickle
import sys
from typing import Any

from colab_persist_ext.vm.values.reduction import RawBytes, Reduction

# A storage over borrowed memory cannot grow, so one that is cheap to copy gets its own.
_COPIED_BYTES = 1 << 20
_WITHOUT_STORAGE = ("xla", "maia", "mtia")


def reduce_torch(value: Any) -> Reduction | None:
    torch, kind = sys.modules["torch"], type(value)
    if kind is torch.UntypedStorage:
        if value.is_cuda:
            # After a CUDA error nothing can be read. Fail now, while it costs one variable.
            torch.cuda.synchronize(value.device)
        memory = RawBytes(
            value.nbytes(),
            lambda: _memory(value),
            may_hold_text=False,
            is_copy=value.device.type != "cpu",
            read_start=lambda count: bytes(_memory(value[:count])),
        )
        return _storage, (memory, value.device)
    if kind is torch.TypedStorage:
        # The public accessors warn that this class is deprecated, yet tensors pickle it.
        return _typed_storage, (value._untyped_storage, value.dtype)
    if kind is torch.device:
        return _nearest_device, (value.type, value.index)
    if issubclass(kind, torch.Tensor) and value.device.type in _WITHOUT_STORAGE:
        return _with_device_object(value.__reduce_ex__(pickle.HIGHEST_PROTOCOL))
    if issubclass(kind, torch.Tensor) and value.is_leaf and value.grad is not None:
        return *value.__reduce_ex__(pickle.HIGHEST_PROTOCOL), value.grad, None, None, _set_grad
    return None


def _set_grad(tensor: Any, grad: Any) -> None:
    tensor.grad = grad


def _with_device_object(reduction: Reduction) -> Reduction:
    """Such a tensor is a copy on the CPU and its device's name. Only a device object falls back."""
    torch = sys.modules["torch"]
    rebuild, arguments, *rest = reduction
    if rebuild is torch._tensor._rebuild_from_type_v2:  # A subclass, or one with attributes.
        inner, kind, inner_arguments, state = arguments
        inner, inner_arguments = _with_device_object((inner, inner_arguments))
        arguments = inner, kind, inner_arguments, state
    elif rebuild.__name__.startswith("_rebuild_device_tensor"):
        data, dtype, device, requires_grad = arguments
        arguments = data, dtype, torch.device(device), requires_grad
    return rebuild, arguments, *rest


def _memory(storage: Any) -> memoryview:
    on_host = storage.cpu()
    memory: Any = (ctypes.c_ubyte * on_host.nbytes()).from_address(on_host.data_ptr())
    memory.owner = on_host
    return memoryview(memory).cast("B")


def _storage(memory: bytearray, device: Any) -> Any:
    torch = importlib.import_module("torch")
    if not memory:
        return torch.UntypedStorage(0, device=device)
    data = torch.frombuffer(memory, dtype=torch.uint8)
    return data.to(device, copy=len(memory) <= _COPIED_BYTES).untyped_storage()


def _typed_storage(storage: Any, dtype: Any) -> Any:
    torch = importlib.import_module("torch")
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _nearest_device(kind: str, index: int | None) -> Any:
    """The same device if it is here, else the first CUDA device, else the CPU."""
    torch = importlib.import_module("torch")
    if kind in ("cpu", "meta"):
        return torch.device(kind, index)
    for candidate, number in ((kind, index), ("cuda", 0)):
        backend = _backend(candidate)
        if hasattr(backend, "device_count") and (number or 0) < backend.device_count():
            return torch.device(candidate, number)
    return torch.device("cpu")


def _backend(kind: str) -> Any:
    """The module that counts devices of this kind, if there is one."""
    if kind == "xla":  # PyTorch can use these devices only once their package is imported.
        with contextlib.suppress(ImportError):
            return importlib.import_module("torch_xla")
    return getattr(sys.modules["torch"], kind, None)
