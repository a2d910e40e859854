"""PyTorch's storages as raw memory, and its devices as whatever the receiver has.

A tensor pickles itself as a view of a storage, so tensors that share memory go on sharing it. The
exception is one on a device that has no storages, such as a TPU.
"""

import contextlib
import ctypes
import functools
import hashlib
import importlib
import pickle
import sys
from typing import Any

from colab_persist_ext.base.logs import logged
from colab_persist_ext.vm.reduction import RawBytes, Reduction, UnreadableError, explain

# A storage over borrowed memory cannot grow, so one that is cheap to copy gets its own.
_COPIED_BYTES = 1 << 20
_WITHOUT_STORAGE = ("xla", "maia", "mtia")
_ROW_WORDS = 4096
_ROWS_AT_ONCE = 1024  # So that a stamp borrows 32 MiB of the device's memory at most.


def reduce_torch(value: Any) -> Reduction | None:
    torch, kind = sys.modules["torch"], type(value)
    if kind is torch.UntypedStorage:
        is_apart = value.device.type not in ("cpu", "meta")
        if is_apart:
            _wait_for(value.device)
        memory = RawBytes(
            value.nbytes(),
            lambda: _memory(value),
            may_hold_text=False,
            is_copy=is_apart,
            read_start=lambda count: bytes(_as_bytes(value)[:count].tolist()),
            stamp=lambda: _stamp(value) if is_apart else None,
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
    """Put a device object in place of the device's name, in a tensor that has no storage.

    Such a tensor pickles as a CPU copy and that name. Only a device object can fall back on another
    device when it is loaded.
    """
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


def _wait_for(device: Any) -> None:
    """Wait for the device, so that a CUDA error shows now and costs only this variable."""
    torch = sys.modules["torch"]
    try:
        # `torch.accelerator` came with PyTorch 2.6.
        getattr(torch, "accelerator", torch.cuda).synchronize(device)
    except RuntimeError as error:
        raise UnreadableError(f"{device} has failed ({explain(error)})") from error


def _as_bytes(storage: Any) -> Any:
    torch = sys.modules["torch"]
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _stamp(storage: Any) -> bytes | None:
    """A checksum that is worked out on the device. One byte in 2,048 crosses to the host for it.

    Each row of 32-bit words is summed with random 64-bit weights, so a change escapes with a chance
    of 1 in 2**33 at worst. A version counter would miss writes through `.data`.
    """
    torch, data = sys.modules["torch"], _as_bytes(storage)
    with logged(RuntimeError):  # The device has no room for this, so the data is read instead.
        whole = len(data) - len(data) % (4 * _ROW_WORDS)
        rows, weights = data[:whole].view(torch.int32).view(-1, _ROW_WORDS), _weights(data.device)
        sums = [some.long().mul_(weights).sum(1) for some in rows.split(_ROWS_AT_ONCE)]
        summary = torch.cat([*(part.view(torch.uint8) for part in sums), data[whole:]])
        return hashlib.sha256(_memory(summary.untyped_storage())).digest() + b"%d" % len(data)
    return None


@functools.cache
def _weights(device: Any) -> Any:
    torch, noise = sys.modules["torch"], hashlib.shake_128(b"stamp").digest(8 * _ROW_WORDS)
    return (torch.frombuffer(bytearray(noise), dtype=torch.int64) | 1).to(device)


def _memory(storage: Any) -> memoryview:
    on_host = storage.cpu()
    memory: Any = (ctypes.c_ubyte * on_host.nbytes()).from_address(on_host.data_ptr())
    memory.owner = on_host
    return memoryview(memory).cast("B")


def _storage(memory: bytearray, device: Any) -> Any:
    torch = importlib.import_module("torch")
    if not memory:
        return torch.UntypedStorage(0, device=device)
    if device.type == "cpu" and len(memory) > _COPIED_BYTES:
        return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    copy = torch.frombuffer(memory, dtype=torch.uint8).to(device, copy=True)
    if type(memory) is bytearray:
        memory.clear()  # Free it now: the unpickler would keep it until the whole model has loaded.
    return copy.untyped_storage()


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
