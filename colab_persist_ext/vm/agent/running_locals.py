"""Reads the locals of running functions, and leaves their frames as they were."""

import inspect
from collections.abc import Iterable
from types import FrameType

from colab_persist_ext.vm.loops.bindings import locals_in, may_hold_its_locals


def locals_of(frames: Iterable[FrameType]) -> dict[str, object]:
    """The locals of these frames, each under the name `function.name`."""
    return {
        f"{frame.f_code.co_name}.{name}": value
        for frame in frames
        if frame.f_code.co_flags & inspect.CO_NEWLOCALS and not may_hold_its_locals(frame)
        for name, value in locals_in(frame).items()
        if name.isidentifier()
    }
