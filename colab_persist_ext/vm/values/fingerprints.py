"""Tells whether two classes have the same definition, even in different Python versions."""

import hashlib
import io
import re
from types import CellType, FunctionType

from colab_persist_ext.vm.reduction import RawBytes, Reduction, Sender, is_importable
from colab_persist_ext.vm.values.data import DataPickler
from colab_persist_ext.vm.values.functions import library_of, reduce_cell
from colab_persist_ext.vm.values.outlines import outline
from colab_persist_ext.vm.values.sources import find_source


def fingerprint(cls: type) -> str:
    """A digest of the name, bases, methods and attributes of `cls`."""
    try:
        description = _Describer.describe(cls, ignore_identity=True)
    except (RecursionError, ValueError):  # An attribute holds a cycle.
        description = _Describer.describe(cls, ignore_identity=False)
    return hashlib.sha256(description).hexdigest()


class _Describer(DataPickler):
    """Writes a pickle that is only ever hashed, with descriptions in place of code."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, Sender(None))
        self._described: list[object] = []

    @classmethod
    def describe(cls, value: object, *, ignore_identity: bool) -> bytes:
        describer = cls(file := io.BytesIO())
        describer.fast = ignore_identity
        describer.dump(value)
        return file.getvalue()

    def give_up(self, value: object, error: Exception) -> Reduction:
        return str, (type(value).__qualname__,)

    def persistent_id(self, value: object) -> object:
        if isinstance(value, RawBytes):
            return hashlib.sha256(value.read()).digest()
        if isinstance(value, CellType):
            return reduce_cell(value)[2:3]
        if not isinstance(value, type | FunctionType):
            return super().persistent_id(value)
        if is_importable(value) or (isinstance(value, type) and is_built_in(value)):
            # Libraries move their definitions between private modules.
            return f"{value.__module__.partition('.')[0]}:{value.__qualname__}"
        if value in self._described:
            return self._described.index(value)
        self._described.append(value)
        return _describe_class(value) if isinstance(value, type) else _describe_function(value)


def is_built_in(cls: type) -> bool:
    """Whether `cls` was written in C, which leaves nothing to take apart."""
    is_heap_type, is_immutable = cls.__flags__ & 1 << 9, cls.__flags__ & 1 << 8
    return not is_heap_type or bool(is_immutable)


def _describe_class(cls: type) -> object:
    build, members, finish = outline(cls)
    ignored = {"__doc__", *_state_names(cls)}
    return (
        cls.__qualname__,
        build,
        sorted(i for i in members.items() if i[0] not in ignored),
        finish,
    )


def _describe_function(function: FunctionType) -> object:
    code = function.__code__
    if library_of(function):
        body: object = code.co_qualname
    elif source := find_source(code):
        body = source.text
    else:
        body = code.co_code, code.co_names, [c for c in code.co_consts if type(c) is not type(code)]
    return body, function.__defaults__, function.__kwdefaults__, function.__closure__


def _state_names(cls: type) -> list[str]:
    """The class attributes that methods add to, such as counters, which a fingerprint ignores."""
    owner = rf"\b(?:{re.escape(cls.__name__)}|cls|type\(self\)|self\.__class__)"
    functions = [getattr(member, "__func__", member) for member in vars(cls).values()]
    sources = [find_source(f.__code__) for f in functions if isinstance(f, FunctionType)]
    return re.findall(rf"{owner}\.(\w+) *[-+]=", "\n".join(s.text for s in sources if s))
