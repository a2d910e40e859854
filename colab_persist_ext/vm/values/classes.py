"""Classes that cannot be imported. The receiver reuses an equal class, or rebuilds one."""

import abc
import sys
from typing import Any
from weakref import WeakValueDictionary

from colab_persist_ext.base.logs import logged
from colab_persist_ext.vm.reduction import Receiver, Reduction, Sender
from colab_persist_ext.vm.values.fingerprints import fingerprint
from colab_persist_ext.vm.values.outlines import Step, outline

# The classes that were sent or received, oldest first. An instance that comes back finds its class
# here when no variable names it.
_travelled: WeakValueDictionary[int, type] = WeakValueDictionary()


def reduce_class(cls: type, sender: Sender) -> Reduction:
    _travelled[id(cls)] = cls
    if getattr(sys.modules["__main__"], cls.__qualname__, None) is cls:
        sender.uses[cls.__qualname__] = cls
    build, members, finish = outline(cls)
    identity = Receiver, cls.__module__, cls.__qualname__, fingerprint(cls), build
    return _find_or_build, identity, (Receiver, members, finish), None, None, _fill


def _find_or_build(
    receiver: Receiver, module: str, qualname: str, digest: str, build: Step
) -> type:
    cls = _find(receiver, qualname, digest)
    if cls is None:
        builder, arguments = build
        cls = builder(*arguments)
        cls.__module__, cls.__qualname__ = module, qualname
        receiver.unfilled.append(cls)
    receiver.classes.append(cls)
    return cls


def _find(receiver: Receiver, qualname: str, digest: str) -> type | None:
    outermost, *inner = qualname.split(".")
    named = receiver.namespace.get(outermost)
    for name in inner:
        named = getattr(named, name, None)
    for candidate in [named, *reversed(list(_travelled.values()))]:
        if not isinstance(candidate, type) or candidate.__qualname__ != qualname:
            continue
        if "<locals>" in inner and candidate in receiver.classes:
            continue  # Two calls of a class factory make two classes, however alike.
        with logged(Exception):  # A class that has no fingerprint cannot be the one that was sent.
            if fingerprint(candidate) == digest:
                return candidate
    return None


def _fill(cls: type, state: tuple[Receiver, dict[str, Any], tuple[Step, ...]]) -> None:
    receiver, members, finish = state
    if cls not in receiver.unfilled:
        return
    receiver.unfilled.remove(cls)
    for name, member in members.items():
        type.__setattr__(cls, name, member)
    for step, arguments in finish:
        step(cls, *arguments)
    abc.update_abstractmethods(cls)
    _travelled[id(cls)] = cls
