"""PyTorch: what its own pickling drops or refuses, what a loop restores in place, and its settings.

Storages and devices are part of the stored format, in `vm.values.tensors`.
"""

import functools
import importlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FunctionType
from typing import Any, cast

from colab_persist_ext.base.logs import logged
from colab_persist_ext.errors import CheckpointError
from colab_persist_ext.vm.libraries.library import Contents, Library, Options, by_attributes
from colab_persist_ext.vm.reduction import (
    Call,
    Reduction,
    Routine,
    Sender,
    UnfitError,
    loaded,
    with_state,
)

_NEW_WORKERS = Routine("its workers start anew, so any random numbers that they draw will differ")


def _reduce(value: Any, sender: Sender) -> Reduction | None:
    torch, kind = sys.modules["torch"], cast(Any, type(value))
    if issubclass(kind, torch.Tensor):
        return _reduce_tensor(value, torch)
    if kind is FunctionType:
        is_compiled = vars(value).get("_torchdynamo_wrapper_id") == id(value)
        return _reduce_compiled_function(value) if is_compiled else None
    if kind is loaded("torch._dynamo.eval_frame", "OptimizedModule"):
        return _compile, (value._orig_mod, _compile_options(value.dynamo_ctx))
    if _pickles_as(kind, torch.nn.Module):
        return _reduce_module(value, torch, sender)
    if _pickles_as(kind, torch.optim.Optimizer):
        # Its own pickling drops its hooks, and all that a subclass keeps on itself.
        state = dict(vars(value))
        if hasattr(state.get("step"), "_wrapped_by_lr_sched"):  # It only serves a warning.
            del state["step"]
        return with_state(value, state)
    if _pickles_as(kind, torch.utils.data.DataLoader) and vars(value).get("_iterator"):
        sender.warn(value, _NEW_WORKERS)
        workers = _EndedWorkers(value._iterator._base_seed + value.num_workers)
        return with_state(value, vars(value) | {"_iterator": workers})
    if kind is torch.utils.hooks.RemovableHandle:  # Its own pickle fails once a table has gone.
        tables = (table for ref in value.extra_dict_ref if (table := ref()) is not None)
        return with_state(value, (value.hooks_dict_ref(), value.id, tuple(tables)))
    if issubclass(kind, torch.utils.data.dataloader._BaseDataLoaderIter):
        raise UnfitError(Routine("a DataLoader's running iterator cannot be copied"))
    return None


@functools.lru_cache(maxsize=1024)
def _pickles_as(kind: type, base: type) -> bool:
    hooks = ("__reduce_ex__", "__reduce__", "__getstate__")
    return issubclass(kind, base) and all(getattr(kind, h) is getattr(base, h) for h in hooks)


def _reduce_module(module: Any, torch: Any, sender: Sender) -> Reduction:
    """With what `Module.compile` has added, and less its dozen empty tables of hooks.

    Those are most of the objects in a large model, and so most of the time that a capture takes.
    """
    kind, state = type(module), dict(vars(module))
    if not (sender.is_save and kind.__setstate__ is torch.nn.Module.__setstate__):
        return with_state(module, state)
    for name, table in _tables_of_a_module():
        if type(state.get(name)) is table and not state[name]:
            del state[name]
    return _module, (kind,), state


@functools.cache
def _tables_of_a_module() -> list[tuple[str, type]]:
    fresh = vars(sys.modules["torch"].nn.Module())
    return [(name, type(part)) for name, part in fresh.items() if isinstance(part, dict | set)]


def _module(kind: Any) -> Any:
    importlib.import_module("torch")
    module = kind.__new__(kind)
    vars(module).update((name, table()) for name, table in _tables_of_a_module())
    return module


def _reduce_tensor(tensor: Any, torch: Any) -> Reduction | None:
    """PyTorch pickles any subclass of `Parameter` as a plain one, and no tensor's hooks."""
    kind, parameter = type(tensor), torch.nn.Parameter
    is_subclass = kind is not parameter and kind.__reduce_ex__ is parameter.__reduce_ex__
    hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    if not (is_subclass or (any(hooks) and tensor.is_leaf and kind in (parameter, torch.Tensor))):
        return None
    with torch._C.DisableTorchFunctionSubclass():
        data = tensor.detach().as_subclass(torch.Tensor)
    state = dict(vars(tensor)), tensor.grad, *hooks
    return _tensor, (kind, data, tensor.requires_grad), state, None, None, _fill_tensor


def _tensor(kind: type, data: Any, requires_grad: bool) -> Any:
    return importlib.import_module("torch").Tensor._make_subclass(kind, data, requires_grad)


def _fill_tensor(tensor: Any, state: tuple[dict[str, Any], Any, Any, Any]) -> None:
    attributes, tensor.grad, hooks, later_hooks = state
    vars(tensor).update(attributes)
    if hooks:
        tensor._backward_hooks = hooks
    if later_hooks:
        tensor._post_accumulate_grad_hooks = later_hooks


class _EndedWorkers:
    """Stands where a DataLoader kept its persistent workers, until its next epoch starts others.

    Starting them draws a seed, which must not shift the generator that shuffles the batches.
    """

    def __init__(self, seed: int) -> None:
        self._base_seed = seed

    def _reset(self, loader: Any) -> None:
        own = loader.generator
        loader.generator = sys.modules["torch"].Generator().manual_seed(self._base_seed)
        try:
            loader._iterator = loader._get_iterator()
        finally:
            loader.generator = own


def _reduce_compiled_function(wrapper: FunctionType) -> Reduction:
    original = vars(wrapper)["_torchdynamo_orig_callable"]
    if vars(wrapper).get("_torchdynamo_disable"):
        return sys.modules["torch"].compiler.disable, (original,)
    context = inspect.getclosurevars(wrapper).nonlocals["self"]
    return _compile, (original, _compile_options(context))


def _compile_options(context: Any) -> dict[str, Any]:
    """The arguments of the `torch.compile` call that made this context."""
    backend = context.callback
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    options = {"dynamic": context._dynamic, "fullgraph": bool(getattr(context, "fullgraph", False))}
    if isinstance(backend, sys.modules["torch"]._TorchCompileInductorWrapper):
        return options | {"options": backend.config or None}
    name = getattr(backend, "compiler_name", None)
    is_registered = name in sys.modules["torch"].compiler.list_backends(exclude_tags=())
    chosen = name if is_registered else getattr(backend, "compiler_fn", backend)
    return options | {"backend": chosen} | getattr(backend, "kwargs", {})


def _compile(original: Any, options: dict[str, Any]) -> Any:
    return importlib.import_module("torch").compile(original, **options)


def _next_hook_id() -> Call | None:
    """A new hook would otherwise take the id of a restored one, and so its place."""
    count = getattr(loaded("torch.utils.hooks", "RemovableHandle"), "next_id", 0)
    return Call(_skip_hook_ids, count) if count else None


def _skip_hook_ids(count: int) -> None:
    handle = importlib.import_module("torch.utils.hooks").RemovableHandle
    handle.next_id = max(handle.next_id, count)


def _after_each_step(action: Callable[[], None]) -> Callable[[], None]:
    """By the empty method that is there for profilers.

    A proper hook would go into a dictionary that a step may be looping over at this very moment.
    """
    optimizer = sys.modules["torch"].optim.Optimizer
    own = optimizer._optimizer_step_code
    optimizer._optimizer_step_code = lambda self: action()
    return lambda: setattr(optimizer, "_optimizer_step_code", own)


def _contents(value: Any) -> Contents | None:
    torch = sys.modules["torch"]
    if isinstance(value, torch.Tensor):
        with torch._C.DisableTorchFunctionSubclass():
            return _contents_of_tensor(value, torch)
    if isinstance(value, torch.dtype | torch.device):
        return Contents(data=str(value), is_value=True)
    if isinstance(value, torch.Generator):
        data = bytes(value.get_state().tolist())
        return Contents({}, data, value.get_state, value.set_state, is_generator=True)
    if isinstance(value, torch.optim.Optimizer):  # A scheduler wraps `step` for a warning's sake.
        return by_attributes(value, but=("step", "_zero_grad_profile_name"))
    if isinstance(value, loaded("torch._dynamo.eval_frame", "OptimizedModule")):
        return Contents({"": value._orig_mod})
    if isinstance(value, torch.utils.data.DataLoader):
        return _contents_of_loader(value)
    if isinstance(value, torch.utils.data.dataloader._BaseDataLoaderIter):
        names = "_dataset", "_sampler_iter", "_num_yielded"
        seed = value._base_seed if value._num_workers else None
        return Contents({name: getattr(value, name, None) for name in names}, seed)
    if isinstance(value, loaded("torch.utils.tensorboard.writer", "SummaryWriter")):
        return Contents(is_disposable=True)
    return None


def _contents_of_tensor(tensor: Any, torch: Any) -> Contents | None:
    """A tensor is a view of a storage, which is an object of its own."""
    if tensor.layout != torch.strided or not torch._C._has_storage(tensor):
        return None
    own, is_leaf = by_attributes(tensor), tensor.is_leaf
    grad, requires_grad = tensor.grad if is_leaf else None, tensor.requires_grad

    def plain() -> Any:
        return tensor.detach().as_subclass(torch.Tensor)

    def refill(saved: tuple[Any, Any, bool, bool, dict[str, object]]) -> None:
        data, saved_grad, needs_grad, was_leaf, attributes = saved
        assert own.refill
        own.refill(attributes)
        if (_layout(data), data.data_ptr()) != (_layout(tensor), tensor.data_ptr()):
            tensor.data = data
        if tensor.is_leaf and was_leaf:
            tensor.requires_grad, tensor.grad = needs_grad, saved_grad
        elif not was_leaf:
            _without_history(tensor)

    return Contents(
        {"storage": tensor.untyped_storage(), "grad": grad, **own.parts},
        repr((_layout(tensor), requires_grad)),
        lambda: (plain(), grad, requires_grad, is_leaf, own.state()),
        refill,
        rebuild=None if is_leaf else lambda: Call(_without_history, plain()),
    )


def _layout(tensor: Any) -> tuple[object, ...]:
    return tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset()


def _without_history(tensor: Any) -> Any:
    """The graph behind a tensor cannot be saved, so a gradient through it must fail, not vanish."""

    def refuse(gradient: object) -> None:
        raise CheckpointError(
            "This gradient leads into a turn from before the loop was cut off, whose graph could "
            "not be saved. Call backward() in the turn that computes the loss."
        )

    torch = importlib.import_module("torch")
    one = torch.ones((), dtype=tensor.dtype, requires_grad=True)
    one.register_hook(refuse)
    with torch.enable_grad():
        return tensor * one if 0 in tensor.stride() else tensor.mul_(one)


def _contents_of_loader(loader: Any) -> Contents:
    own, workers = by_attributes(loader, but=("_iterator",)), vars(loader).get("_iterator")

    def refill(saved: tuple[dict[str, object], int | None]) -> str | None:
        assert own.refill
        own.refill(saved[0])
        if saved[1] is None or vars(loader).get("_iterator"):
            return None
        vars(loader)["_iterator"] = _EndedWorkers(saved[1])
        return f"a DataLoader has persistent workers, and {_NEW_WORKERS}"

    seed = workers._base_seed + loader.num_workers if workers else None
    return Contents(
        own.parts, seed is None, lambda: (own.state(), seed), refill, is_outside=bool(workers)
    )


def _skipping(source: Any) -> AbstractContextManager[None] | None:
    """A DataLoader with no workers can pass over batches without loading them."""
    data = sys.modules["torch"].utils.data
    if type(source) is data.DataLoader:
        is_cheap = not (source.num_workers or isinstance(source.dataset, data.IterableDataset))
    else:
        kind = data.dataloader._SingleProcessDataLoaderIter
        is_cheap = type(source) is kind and not source._dataset_kind
    return _only_indices(data.dataloader._SingleProcessDataLoaderIter) if is_cheap else None


@contextmanager
def _only_indices(kind: Any) -> Iterator[None]:
    load, thread = kind._next_data, threading.get_ident()
    kind._next_data = lambda it: it._next_index() if threading.get_ident() == thread else load(it)
    try:
        yield
    finally:
        kind._next_data = load


def weight_bytes(weights: Any) -> int:
    return sum(weight.numel() * weight.element_size() for weight in weights)


def _read_settings(torch: Any) -> dict[str, Any]:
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


def _apply_settings(changed: dict[str, Any]) -> None:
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


LIBRARY = Library(
    reduce=_reduce,
    settings=Options(_read_settings, _apply_settings),
    state=_next_hook_id,
    after_each_step=_after_each_step,
    contents=_contents,
    plain_classes=(("torch.nn", "Module"), ("torch.amp", "GradScaler")),
    skipping=_skipping,
    array_types=(("torch", "Tensor"),),
    inlined_attributes=("_modules", "_parameters", "_buffers"),
    injected_globals=r"__(compiled_fn|resume_at|builtins_dict|import|_unnamed_scope|gen_rand_values)_",
)
