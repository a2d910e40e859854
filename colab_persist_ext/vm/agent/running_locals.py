"""Reads the locals of running functions, and leaves their frames as they were."""

import ctypes
import inspect
import sys
from collections.abc import Iterable
from types import FrameType

_SEEING_LOCALS = frozenset({"locals", "vars", "exec", "eval"})


def locals_of(frames: Iterable[FrameType]) -> dict[str, object]:
    """The locals of these frames, each under the name `function.name`."""
    return {
        f"{frame.f_code.co_name}.{name}": value
        for frame in frames
        if frame.f_code.co_flags & inspect.CO_NEWLOCALS
        for name, value in _read(frame).items()
        if name.isidentifier()
    }


def _read(frame: FrameType) -> dict[str, object]:
    if sys.version_info >= (3, 13):
        return dict(frame.f_locals)
    # Before 3.13, `f_locals` is one dictionary that the frame keeps and reuses.
    if _SEEING_LOCALS.intersection(frame.f_code.co_names):
        return {}  # The function may hold that dictionary, as in `config = locals()`.
    found = dict(kept := frame.f_locals)
    # Reading `f_locals` marks the frame for a write-back. Do it now, or a tracer would do it after
    # the dictionary is cleared.
    ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
    kept.clear()  # Or a tensor that the function deletes would stay on the GPU.
    return found
