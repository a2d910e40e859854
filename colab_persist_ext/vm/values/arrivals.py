"""Decides which globals a function may bring with it into a namespace that has its own.

A name that the receiver bound itself is never replaced. One that came from the sender is replaced
when the sender's value has changed since: an edited helper takes effect, while a model that was
trained in place is not reset by the untrained copy that comes along again.
"""

import re
import weakref
from collections.abc import Callable, Mapping
from typing import NamedTuple

_IPYTHON_NAME = re.compile(r"In|Out|get_ipython|_{1,3}|_i{1,3}|_i?\d+|_[iod]h|_exit_code|__\w+__")


class _Arrival(NamedTuple):
    value: Callable[[], object]
    digest: str


_arrivals: dict[str, _Arrival] = {}


def belongs_to_ipython(name: str, value: object) -> bool:
    """Whether this is one of the names that every shell provides for itself."""
    if name == "open":
        return hasattr(value, "__wrapped__") and value.__wrapped__ is open
    if name in ("exit", "quit"):
        return type(value).__module__.startswith("IPython")
    return bool(_IPYTHON_NAME.fullmatch(name))


def note_arrival(name: str, value: object, digest: str) -> None:
    try:
        _arrivals[name] = _Arrival(weakref.ref(value), digest)
    except TypeError:
        _arrivals[name] = _Arrival(lambda: value, digest)


def arrivals_in(namespace: Mapping[str, object]) -> dict[str, str]:
    """The names that still hold what arrived, with the digest that it had at the sender."""
    for name, arrival in list(_arrivals.items()):
        if name not in namespace or namespace[name] is not arrival.value():
            del _arrivals[name]
    return {name: arrival.digest for name, arrival in _arrivals.items()}


def names_to_bind(offered: Mapping[str, str], namespace: Mapping[str, object]) -> list[str]:
    """Which of the offered globals to bind: new ones, and those that changed at the sender."""
    earlier = arrivals_in(namespace)
    return [
        name
        for name, digest in offered.items()
        if name not in namespace or earlier.get(name, digest) != digest
    ]
