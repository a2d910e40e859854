"""`resumable`: one line that lets a loop go on where a lost runtime left it."""

import os
import sys
from collections.abc import Iterable
from typing import Any, TypeVar, overload

T = TypeVar("T")


@overload
def resumable(iterable: Iterable[T], /, *state: object) -> Iterable[T]: ...
@overload
def resumable(trainer: T, /) -> T: ...
def resumable(iterable: Any, /, *state: object) -> Any:
    """Loop over `iterable`, and save the position, `state` and the random generators between turns.

    After a reclaim, a limit or a crashed kernel, the same loop goes on from its last save, with
    `state` restored in place. Off a runtime it is a plain loop.

        for batch in resumable(loader, model, optimizer, losses):
            ...

    `resumable(trainer).train()` does the same for a transformers Trainer.
    """
    from colab_persist_ext.vm.loops import in_place

    in_place.check(state)
    if "COLAB_RUN_ID" not in os.environ:
        return iterable
    from colab_persist_ext.vm.loops import loop, trainer

    site = loop.site_of(sys._getframe(1))
    if isinstance(iterable, getattr(sys.modules.get("transformers.trainer"), "Trainer", ())):
        return trainer.ResumableTrainer(iterable, site)
    return loop.Loop(iterable, state, site)
