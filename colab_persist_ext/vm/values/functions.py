"""Functions that cannot be imported: their code as source, and all else as values.

No `def` statement runs again, so neither do decorators nor the expressions for defaults.
"""

import dis
import functools
import importlib
import marshal
import pickle
import sys
import typing
from collections.abc import Iterable, Iterator
from importlib.util import MAGIC_NUMBER
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from colab_persist_ext.base.logs import logged
from colab_persist_ext.vm.reduction import Call, Receiver, Reduction, Sender, UnfitError
from colab_persist_ext.vm.values.sources import find_source, load_source, parse

_ATTRIBUTES = (
    *("__name__", "__qualname__", "__module__", "__doc__"),
    *("__defaults__", "__kwdefaults__", "__dict__"),
)


def reduce_function(function: FunctionType, sender: Sender) -> Reduction:
    code, scope = function.__code__, function.__globals__
    if library_of(function) is functools and "registry" in vars(function):
        return _make_dispatcher, (dict(vars(function)["registry"]),)
    paths = [path for path in _global_paths(code) if path[0] in scope]
    used = {path[0]: scope[path[0]] for path in paths}
    private_globals = {}
    if library := library_of(function):
        home = Call(_library_globals, library.__name__, list(used))
    elif scope.get("__name__") == "__main__":
        home = Call(getattr, Receiver, "namespace")
        sender.uses.update(used)
    else:
        home = Call(dict)
        private_globals = used
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    attributes = {name: getattr(function, name) for name in _ATTRIBUTES}
    hints = function.__annotations__
    attributes["__annotations__"] = {name: _dispensable(hint) for name, hint in hints.items()}
    state = attributes, private_globals, sorted(set(_submodules(paths, scope)))
    return _make_function, (code, home, cells), state, None, None, _fill_function


def reduce_code(code: CodeType, sender: Sender) -> Reduction:
    source = find_source(code)
    if source is None:
        if sender.python != sys.version_info[:2]:
            raise UnfitError(_no_source(code.co_qualname))
        # Later versions of marshal write different bytes as reference counts change.
        return _load_bytecode, (code.co_qualname, MAGIC_NUMBER, marshal.dumps(code, 2))
    if sender.python and sender.python < sys.version_info[:2]:
        try:
            parse(source.text, sender.python)
        except SyntaxError as error:
            version = "{}.{}".format(*sender.python)
            raise UnfitError(f"{source.qualname} is not Python {version}: {error.msg}") from None
    return load_source, tuple(source)


def reduce_cell(cell: CellType) -> Reduction:
    """A cell is an object of its own, so closures that share a variable go on sharing it."""
    try:
        return _make_cell, (), (cell.cell_contents,), None, None, _fill_cell
    except ValueError:
        return _make_cell, ()


def library_of(function: FunctionType) -> ModuleType | None:
    """The imported module whose globals `function` uses, as a decorator's wrapper does."""
    name = function.__globals__.get("__name__", "__main__")
    module = None if name == "__main__" else sys.modules.get(name)
    return module if module and vars(module) is function.__globals__ else None


def import_if_present(modules: Iterable[str]) -> None:
    for module in modules:
        with logged(Exception):  # Code that does need it will say so when it runs.
            importlib.import_module(module)


def _global_paths(code: CodeType) -> Iterator[list[str]]:
    """Each read of a global with the attributes that follow it: `["os", "path", "join"]`."""
    path: list[str] = []
    for instruction in dis.get_instructions(code):
        if path and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            path.append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            if path:
                yield path
            is_global = instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME")
            path = [instruction.argval] if is_global else []
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_paths(constant)


def _submodules(paths: Iterable[list[str]], scope: dict[str, Any]) -> Iterator[str]:
    """The submodules that code uses, such as `xml.dom`, which importing `xml` does not bring."""
    for name, *attributes in paths:
        if isinstance(scope[name], ModuleType):
            module = scope[name].__name__
            for attribute in attributes:
                module = f"{module}.{attribute}"
                if module in sys.modules:
                    yield module


def _dispensable(hint: object) -> object:
    """Wrap a library's type hint so that it arrives as text if the receiver cannot load it."""
    if typing.get_args(hint):
        with logged(Exception):
            if b"__main__" not in (pickled := pickle.dumps(hint, 5)):
                return Call(_load_hint, pickled, repr(hint))
    return hint


def _load_hint(pickled: bytes, text: str) -> Any:
    try:
        return pickle.loads(pickled)
    except Exception:
        return text


def _no_source(qualname: str) -> str:
    return f"the source of {qualname} is not known, and bytecode cannot cross Python versions"


def _load_bytecode(qualname: str, magic_number: bytes, bytecode: bytes) -> Any:
    if magic_number != MAGIC_NUMBER:
        raise UnfitError(_no_source(qualname))
    return marshal.loads(bytecode)


def _library_globals(module: str, used: list[str]) -> dict[str, Any]:
    scope = vars(importlib.import_module(module))
    if missing := [name for name in used if name not in scope]:
        raise UnfitError(f"this version of {module} has no {missing[0]}")
    return scope


def _make_function(
    code: CodeType, scope: dict[str, Any], cells: dict[str, CellType]
) -> FunctionType:
    closure = tuple(cells[name] for name in code.co_freevars)
    return FunctionType(code, scope, closure=closure or None)


def _fill_function(
    function: FunctionType, state: tuple[dict[str, Any], dict[str, Any], list[str]]
) -> None:
    attributes, private_globals, submodules = state
    for name, value in attributes.items():
        setattr(function, name, value)
    function.__globals__.update(private_globals)
    import_if_present(submodules)


def _make_cell() -> CellType:
    return CellType()


def _fill_cell(cell: CellType, state: tuple[object]) -> None:
    (cell.cell_contents,) = state


def _make_dispatcher(registry: dict[type, Any]) -> object:
    dispatcher = functools.singledispatch(registry[object])
    for kind, implementation in registry.items():
        dispatcher.register(kind, implementation)
    return dispatcher
