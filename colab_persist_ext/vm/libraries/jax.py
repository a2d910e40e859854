"""JAX: arrays as raw memory of their own width, its registry of trees, and its options."""

import importlib
import sys
from typing import Any

from colab_persist_ext.vm.libraries.library import Contents, Library, Options
from colab_persist_ext.vm.reduction import Call, Reduction, Sender, is_in_notebook, loaded

_DEFAULTS = {
    "jax_enable_x64": False,
    "jax_default_matmul_precision": None,
    "jax_default_prng_impl": "threefry2x32",
    "jax_threefry_partitionable": True,
    "jax_numpy_dtype_promotion": "standard",
    "jax_numpy_rank_promotion": "allow",
    "jax_debug_nans": False,
    "jax_disable_jit": False,
}


def _reduce(array: Any, sender: Sender) -> Reduction | None:
    if type(array) is not loaded("jax._src.array", "ArrayImpl") or array.weak_type:
        return None
    if len(array.devices()) > 1:
        sender.warn(array, "it comes back on one device, and no longer sharded")
    # JAX keeps the host's copy of an array for as long as the array lives, so read a copy.
    return _array, (sys.modules["numpy"].asarray(array.copy() if _is_apart(array) else array),)


def _contents(array: Any) -> Contents | None:
    """An array never changes, so a loop restores it by putting it where the old one was."""
    jax, numpy = sys.modules["jax"], sys.modules["numpy"]
    if not isinstance(array, jax.Array):
        return None
    if array.is_deleted():  # It was donated to a compiled function.
        return Contents()
    form = f"{array.dtype} {array.shape}"
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    on_host = numpy.asarray(array.copy() if _is_apart(array) else array)
    return Contents(data=form, memory=on_host.tobytes())


def _is_apart(array: Any) -> bool:
    return any(device.platform != "cpu" for device in array.devices())


def _array(data: Any) -> Any:
    """Without 64-bit types switched on, JAX would cut such data down to 32 bits in silence."""
    jax = importlib.import_module("jax")
    switch = jax.enable_x64 if hasattr(jax, "enable_x64") else jax.experimental.enable_x64
    with switch(True):
        return jax.device_put(data)


def _registrations() -> Call | None:
    """Without its registration, an instance of a class from a cell would be a leaf of a tree."""
    registry = sys.modules["jax._src.tree_util"]._registry
    own = [(kind, *entry) for kind, entry in list(registry.items()) if is_in_notebook(kind)]
    return Call(_register, own) if own else None


def _register(registrations: list[tuple[type, Any, Any]]) -> None:
    trees = importlib.import_module("jax.tree_util")
    for kind, flatten, unflatten in registrations:
        if kind not in sys.modules["jax._src.tree_util"]._registry:
            trees.register_pytree_node(kind, flatten, unflatten)


def _read_settings(jax: Any) -> dict[str, Any]:
    now = {name: getattr(jax.config, name, default) for name, default in _DEFAULTS.items()}
    plain = {name: getattr(value, "value", value) for name, value in now.items()}
    return {name: value for name, value in plain.items() if value != _DEFAULTS[name]}


def _apply_settings(changed: dict[str, Any]) -> None:
    for name, value in changed.items():
        importlib.import_module("jax").config.update(name, value)


LIBRARY = Library(
    reduce=_reduce,
    settings=Options(_read_settings, _apply_settings),
    contents=_contents,
    state=_registrations,
    array_types=(("jax._src.array", "ArrayImpl"),),
    also_sees=("jaxlib",),
)
