"""`resumable`: one line that lets a loop go on where a lost runtime left it."""

import os
import sys
from collections.abc import Iterable
from typing import Any, TypeVar, overload

from colab_persist_ext.errors import InvalidRequestError

T = TypeVar("T")


@overload
def resumable(iterable: Iterable[T], /, *state: object) -> Iterable[T]: ...
@overload
def resumable(trainer: T, /) -> T: ...
def resumable(iterable: Any, /, *state: object) -> Any:
    """Loop over `iterable`, and save the position and all that the loop changes between turns.

    After a reclaim, a limit or a crashed kernel, the same loop goes on from its last save, with its
    objects restored in place, or says why that is not exact. Off a runtime it is a plain loop.

        for batch in resumable(loader, model, optimizer):
            ...

    The loop finds the variables that it uses by itself. `state` adds to them.

    `resumable(trainer).train()` and `resumable(trainer_or_model).fit(...)` do the same for
    transformers, Lightning and Keras.
    """
    for given in state:
        if isinstance(given, int | float | complex | str | bytes):
            raise InvalidRequestError(
                f"resumable cannot restore a value of type {type(given).__name__} in place. Leave "
                "it out: a variable that the loop assigns is restored by its name."
            )
    if "COLAB_RUN_ID" not in os.environ:
        return iterable
    from colab_persist_ext.vm.loops import imports, loop, training

    if method := imports.training_method(iterable):
        return training.ByHand(iterable, method, sys._getframe(1))
    return loop.Loop(iterable, state, sys._getframe(1))
