"""Takes a class apart into what its author wrote, leaving out what Python generated from it.

Generated parts, such as a dataclass's `__init__` or an enum's tables, have no source and differ
between versions, so the receiver's Python generates its own.
"""

import collections
import dataclasses
import enum
import inspect
import typing
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any, NamedTuple

from colab_persist_ext.vm.reduction import is_importable
from colab_persist_ext.vm.values.functions import library_of

_BOOKKEEPING = {
    *("__module__", "__slots__", "__orig_bases__", "__parameters__", "__type_params__"),
    *("__slotnames__", "__firstlineno__", "__static_attributes__"),
    *("__annotations__", "__annotate_func__", "__annotations_cache__"),
    *("__abstractmethods__", "_abc_impl", "__dataclass_fields__", "__dataclass_params__"),
    *("_is_protocol", "_is_runtime_protocol", "__protocol_attrs__"),
    *("__non_callable_proto_members__", "__mutable_keys__", "__readonly_keys__"),
}
_DATACLASS_OPTIONS = ("init", "repr", "eq", "order", "unsafe_hash", "frozen")
_FIELD_OPTIONS = ("default", "default_factory", "init", "repr", "hash", "compare", "kw_only")
# An annotation that is a string shows its kind only if the notebook's imports are in place.
_FIELD_MARKERS = {"_FIELD_CLASSVAR": typing.ClassVar, "_FIELD_INITVAR": dataclasses.InitVar}

Step = tuple[Callable[..., Any], tuple[Any, ...]]


class Outline(NamedTuple):
    """`build` makes an empty class, `members` fill it, and each of `finish` is applied to it.

    Members may refer to the class itself, which is why they come second.
    """

    build: Step
    members: dict[str, Any]
    finish: tuple[Step, ...] = ()


def outline(cls: type) -> Outline:
    members = {
        name: member
        for name, member in vars(cls).items()
        if name not in _BOOKKEEPING and not _is_storage(member, cls)
    }
    if annotations := inspect.get_annotations(cls):
        members["__annotations__"] = annotations
    if isinstance(cls, enum.EnumType):
        return _outline_enum(cls, members)
    if issubclass(cls, tuple) and "_fields" in members:
        return _outline_named_tuple(cls, members)
    if typing.is_typeddict(cls):
        return Outline((_build_typed_dict, (cls.__name__,)), members)
    return _outline_class(cls, members)


def _is_storage(member: object, cls: type) -> bool:
    is_slot = isinstance(member, GetSetDescriptorType | MemberDescriptorType)
    return is_slot and getattr(member, "__objclass__", None) is cls


def _function_in(member: object) -> FunctionType | None:
    function = member.__func__ if isinstance(member, classmethod | staticmethod) else member
    return function if isinstance(function, FunctionType) else None


def _comes_from(member: object, module: object) -> bool:
    inner = (function := _function_in(member)) and inspect.unwrap(function)
    return isinstance(inner, FunctionType) and library_of(inner) is module


def _outline_class(cls: type, members: dict[str, Any]) -> Outline:
    body = {name: vars(cls)[name] for name in ("__slots__", "__orig_bases__") if name in vars(cls)}
    body["__module__"] = cls.__module__
    members = {name: member for name, member in members.items() if not _comes_from(member, typing)}
    finish: list[Step] = []
    if "__dataclass_params__" in vars(cls):
        members = {k: v for k, v in members.items() if not _is_dataclass_method(k, v)}
        if hasattr(cls, "__dataclass_transform__"):
            return _outline_transformed(cls, body, members)
        finish.append((_make_dataclass, _dataclass_arguments(cls)))
    if vars(cls).get("_is_protocol"):
        finish.append((_make_protocol, (getattr(cls, "_is_runtime_protocol", False),)))
    build = _build_class, (type(cls), cls.__name__, cls.__bases__, body)
    return Outline(build, members, tuple(finish))


def _outline_transformed(cls: type, body: dict[str, Any], members: dict[str, Any]) -> Outline:
    """Outline a dataclass that a library's base class makes, as Flax's does, and will remake."""
    own, (options, fields) = inspect.get_annotations(cls), _dataclass_arguments(cls)
    fields = [field for field in fields if field[0] in own]
    build = _build_transformed, (type(cls), cls.__name__, cls.__bases__, body, options, fields)
    return Outline(build, members)


def _build_transformed(
    metaclass: type[type],
    name: str,
    bases: tuple[type, ...],
    body: dict[str, Any],
    options: dict[str, bool],
    fields: list[Any],
) -> type:
    declared = {field: dataclasses.field(**settings) for field, _, _, settings in fields}
    hints = {field: _FIELD_MARKERS.get(kind, hint) for field, kind, hint, _ in fields}
    cls = _build_class(metaclass, name, bases, body | declared | {"__annotations__": hints})
    # A base class from a cell has not made it a dataclass, since its hooks do not run again.
    return cls if "__dataclass_params__" in vars(cls) else dataclasses.dataclass(**options)(cls)


def _build_class(
    metaclass: type[type], name: str, bases: tuple[type, ...], body: dict[str, Any]
) -> type:
    # The notebook's own hooks have run once, and what they did is among the members.
    builder: Any = next(filter(is_importable, metaclass.__mro__))
    with ExitStack() as stack:
        for ancestor in {ancestor for base in bases for ancestor in base.__mro__}:
            if "__init_subclass__" in vars(ancestor) and not is_importable(ancestor):
                stack.enter_context(_borrowed(ancestor, "__init_subclass__"))
                type.__delattr__(ancestor, "__init_subclass__")
        cls: type = builder.__new__(metaclass, name, bases, body)
        builder.__init__(cls, name, bases, body)
    return cls


@contextmanager
def _borrowed(cls: type, *names: str) -> Iterator[None]:
    """Put these attributes of `cls` back afterwards, or remove them if they were absent."""
    before = dict(vars(cls))
    try:
        yield
    finally:
        for name in names:
            if name in before:
                type.__setattr__(cls, name, before[name])
            elif name in vars(cls):
                type.__delattr__(cls, name)


def _make_protocol(cls: Any, runtime_checkable: bool) -> None:
    # From Python 3.12 this collects the members, which were not there when it first ran.
    type(cls).__init__(cls, cls.__name__, cls.__bases__, {})
    if runtime_checkable:
        typing.runtime_checkable(cls)


def _is_dataclass_method(name: str, member: object) -> bool:
    if not isinstance(member, FunctionType) or not name.startswith("__"):
        return False
    code = getattr(inspect.unwrap(member), "__code__", member.__code__)
    generated = code.co_qualname.startswith("__create_fn__.")
    return generated or (name == "__replace__" and _comes_from(member, dataclasses))


def _dataclass_arguments(cls: Any) -> tuple[dict[str, bool], list[Any]]:
    options = {name: getattr(cls.__dataclass_params__, name) for name in _DATACLASS_OPTIONS}
    fields = []
    for field in cls.__dataclass_fields__.values():
        settings = {name: getattr(field, name) for name in _FIELD_OPTIONS}
        settings = {k: v for k, v in settings.items() if v is not dataclasses.MISSING}
        settings["metadata"] = dict(field.metadata)
        fields.append((field.name, field._field_type.name, field.type, settings))
    return options, fields


def _make_dataclass(cls: Any, options: dict[str, bool], fields: list[Any]) -> None:
    with _borrowed(cls, "__annotations__", *(name for name, *_ in fields)):
        cls.__annotations__ = {
            name: _FIELD_MARKERS.get(kind, hint) for name, kind, hint, _ in fields
        }
        for name, _, _, settings in fields:
            setattr(cls, name, dataclasses.field(**settings))
        dataclasses.dataclass(**options)(cls)
    for name, _, hint, _ in fields:
        cls.__dataclass_fields__[name].type = hint


def _outline_enum(cls: Any, members: dict[str, Any]) -> Outline:
    def is_written(name: str, member: object) -> bool:
        if name.startswith("_") and name.endswith("_") and name != "__doc__":
            return _function_in(member) is not None and not _comes_from(member, enum)
        return name not in cls.__members__

    values = {name: constant._value_ for name, constant in cls.__members__.items()}
    attributes = {
        name: {k: v for k, v in vars(constant).items() if not (k[0] == k[-1] == "_")}
        for name, constant in cls.__members__.items()
    }
    options = {"boundary": cls._boundary_} if issubclass(cls, enum.Flag) else {}
    return Outline(
        (_build_enum, (type(cls), cls.__name__, cls.__bases__, values, options)),
        {name: member for name, member in members.items() if is_written(name, member)},
        ((_fill_constants, (attributes,)),),
    )


def _build_enum(
    metaclass: Any,
    name: str,
    bases: tuple[type, ...],
    values: dict[str, object],
    options: dict[str, object],
) -> Any:
    body = metaclass.__prepare__(name, bases)
    for constant, value in values.items():
        body[constant] = value
    return metaclass(name, bases, body, **options)


def _fill_constants(cls: Any, attributes: dict[str, dict[str, object]]) -> None:
    for name, state in attributes.items():
        vars(cls[name]).update(state)


def _outline_named_tuple(cls: Any, members: dict[str, Any]) -> Outline:
    generated = {"__new__", "__match_args__", "_fields", "_field_defaults", *cls._fields}
    return Outline(
        (_build_named_tuple, (cls.__name__, cls._fields, list(cls._field_defaults.values()))),
        {
            name: member
            for name, member in members.items()
            if name not in generated and not _comes_from(member, collections)
        },
    )


def _build_named_tuple(name: str, fields: tuple[str, ...], defaults: list[object]) -> type:
    return collections.namedtuple(name, fields, defaults=defaults, rename=True)


def _build_typed_dict(name: str) -> Any:
    make: Any = typing.TypedDict
    return make(name, {})
