"""Variables as objects that can be read and assigned, also those of a running function."""

import ctypes
import inspect
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

REFLECTIVE = globals, locals, eval, exec
"""Nobody can tell which variables the code that calls these will reach."""
_SEEING_LOCALS = frozenset({"locals", "vars", "exec", "eval"})


class Binding:
    """One variable, of a function's frame or of a namespace."""

    def __init__(self, scope: FrameType | dict[str, Any], name: str) -> None:
        self._scope, self.name = scope, name

    def get(self) -> tuple[object, ...]:
        """Its value in a tuple, which is empty if it has none."""
        values = self._scope if isinstance(self._scope, dict) else locals_in(self._scope)
        if self.name in values:
            return (values[self.name],)
        return tuple(function for function in REFLECTIVE if function.__name__ == self.name)

    def set(self, value: tuple[object, ...]) -> None:
        scope = self._scope
        values = scope if isinstance(scope, dict) else scope.f_locals
        if value:
            values[self.name] = value[0]
        elif isinstance(values, dict):  # From Python 3.13 on, a function's own cannot be deleted.
            values.pop(self.name, None)
        if not isinstance(scope, dict):
            _write_back(scope, values)


def bindings_in(frame: FrameType, names: Iterable[str]) -> dict[str, Binding]:
    """What these names mean in `frame`, each under a key that no other variable has."""
    code, found = frame.f_code, {}
    for name in sorted(names):
        if code.co_flags & inspect.CO_NEWLOCALS:
            is_local = name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
            scope: Any = frame if is_local else frame.f_globals
        else:  # A class's body has locals too, and so has code that is given to `exec`.
            scope = frame.f_locals
            if scope is not frame.f_globals:
                found[key_of(frame.f_globals, name)] = Binding(frame.f_globals, name)
        found[key_of(scope, name) if scope is frame.f_globals else name] = Binding(scope, name)
    return found


def key_of(scope: dict[str, Any], name: str) -> str:
    return f"{scope.get('__name__')}.{name}"


def locals_in(frame: FrameType) -> dict[str, object]:
    found = dict(values := frame.f_locals)
    _write_back(frame, values)  # Now, or a tracer would do it after the copy is cleared.
    return found


def may_hold_its_locals(frame: FrameType) -> bool:
    """Whether a function may have `f_locals` itself, as after `config = locals()`."""
    return sys.version_info < (3, 13) and not _SEEING_LOCALS.isdisjoint(frame.f_code.co_names)


def _write_back(frame: FrameType, values: Any) -> None:
    """Before Python 3.13, `f_locals` is a copy of a function's locals, which its frame keeps."""
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_NEWLOCALS:
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 1)
        if not may_hold_its_locals(frame):
            values.clear()  # Or a tensor that the function deletes would stay on the GPU.
