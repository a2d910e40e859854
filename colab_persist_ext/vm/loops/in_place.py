"""Takes the state of the objects that a loop was given, and puts it back into the same objects."""

import importlib
import sys
from collections.abc import Callable, Iterable
from typing import Any

from colab_persist_ext.errors import InvalidRequestError
from colab_persist_ext.vm.values.random_states import GENERATORS

# Each is a getter and a setter.
_METHODS = (("state_dict", "load_state_dict"), ("get_state", "set_state"), ("getstate", "setstate"))


def check(objects: Iterable[object]) -> None:
    for given in objects:
        if not (_methods(given) or _is_array(given) or isinstance(given, list | dict | set)):
            raise InvalidRequestError(
                f"resumable cannot restore a value of type {type(given).__name__} in place. Keep "
                "it in a list or a dict, and pass that."
            )


def take(live: Any) -> tuple[str, Any]:
    """What `put_back` needs. It shares memory with `live`."""
    if methods := _methods(live):
        named = live.named_parameters() if hasattr(live, "named_parameters") else ()
        gradients = {name: parameter.grad for name, parameter in named}
        return "object", (methods[0](), gradients)
    if isinstance(live, list) and any(map(_has_inner_state, live)):
        return "list", [take(item) for item in live]
    if isinstance(live, dict) and any(map(_has_inner_state, live.values())):
        return "dict", {key: take(item) for key, item in live.items()}
    return "value", live


def put_back(live: Any, taken: tuple[str, Any]) -> Any:
    """Returns `live`, or the saved value where that is no object which could be changed."""
    kind, saved = taken
    if kind == "object":
        if not (methods := _methods(live)):
            raise TypeError("an object with a state of its own is missing")
        methods[1](saved[0])
        for name, gradient in saved[1].items():
            live.get_parameter(name).grad = gradient
        return live
    if kind == "list":
        old = [*(live if isinstance(live, list) else ()), *[None] * len(saved)]
        saved = [put_back(*pair) for pair in zip(old, saved, strict=False)]
    elif kind == "dict":
        known = live if isinstance(live, dict) else {}
        saved = {key: put_back(known.get(key), item) for key, item in saved.items()}
    if isinstance(live, list) and isinstance(saved, list):
        live[:] = saved
    elif isinstance(live, dict | set) and isinstance(
        saved, type(live) if kind == "value" else dict
    ):
        live.clear()
        live.update(saved)
    elif _is_array(live) and _is_array(saved) and live.shape == saved.shape:
        if hasattr(live, "requires_grad"):
            live.detach().copy_(saved.detach())
            live.grad = saved.grad
        else:
            live[...] = saved
    else:
        return saved
    return live


def take_random(iterable: object) -> dict[str, Any]:
    """The generators in modules, and those that a DataLoader has of its own."""
    states = {name: take(generator) for name, generator in _own_generators(iterable).items()}
    for name, (getter, _) in GENERATORS.items():
        if (module := sys.modules.get(name)) and getattr(module, "is_initialized", lambda: True)():
            states[name] = getattr(module, getter)()
    return states


def put_back_random(iterable: object, states: dict[str, Any]) -> None:
    own = _own_generators(iterable)
    for name, state in states.items():
        if name in own:
            put_back(own[name], state)
        elif name in GENERATORS:
            module = importlib.import_module(name)
            here = state[: module.device_count()] if name == "torch.cuda" else state
            getattr(module, GENERATORS[name][1])(here)


def _own_generators(iterable: object) -> dict[str, Any]:
    loader = getattr(iterable, "iterable", iterable)  # Inside a progress bar.
    holders = {"loader": loader, "sampler": getattr(loader, "sampler", None)}
    found = {name: getattr(holder, "generator", None) for name, holder in holders.items()}
    return {name: generator for name, generator in found.items() if _methods(generator)}


def _methods(live: Any) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
    for getter, setter in _METHODS:
        if hasattr(type(live), getter) and hasattr(type(live), setter):
            return getattr(live, getter), getattr(live, setter)
    if hasattr(type(live), "bit_generator"):
        source = live.bit_generator
        return lambda: source.state, lambda state: setattr(source, "state", state)
    return None


def _is_array(live: object) -> bool:
    kinds = (
        getattr(sys.modules.get(m), n, ()) for m, n in (("numpy", "ndarray"), ("torch", "Tensor"))
    )
    return isinstance(live, tuple(kinds))


def _has_inner_state(item: object) -> bool:
    """Whether others may hold this item, so that it must stay the same object."""
    if isinstance(item, float | int | str):
        return False
    return isinstance(item, list | dict) or _is_array(item) or bool(_methods(item))
