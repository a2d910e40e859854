"""Finds the text that a code object was compiled from, and compiles it again elsewhere."""

import __future__

import ast
import dis
import hashlib
import linecache
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

from colab_persist_ext.base.logs import logged

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_LAZY_ANNOTATIONS = __future__.annotations.compiler_flag
_JUMPS = frozenset(dis.hasjrel)

# The source of code that arrived, by file name. Anyone may empty `linecache`, so it is kept here.
_arrived: dict[str, str] = {}


class Source(NamedTuple):
    """One `def` or `lambda` without its decorators, and what its surroundings meant for it."""

    text: str
    qualname: str
    free_names: tuple[str, ...]
    lazy_annotations: bool


def find_source(code: CodeType) -> Source | None:
    """The source of `code`, proven by compiling it: a file may have changed since its import."""
    return _find_source(code, code.co_filename)


def load_source(*fields: *tuple[str, str, tuple[str, ...], bool]) -> CodeType:
    """Compile a `Source` so that tracebacks show it and `find_source` finds it again."""
    source = Source(*fields)
    digest = hashlib.sha256(source.text.encode()).hexdigest()[:12]
    filename = f"<notebook-{digest}>"
    _arrived[filename] = source.text
    lines = [f"{line}\n" for line in source.text.split("\n")]
    linecache.cache[filename] = (len(source.text), None, lines, filename)
    return _compile(source, filename, line=1)


def cell_history() -> list[str]:
    """The cells that ran in this process, as Python, oldest first."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return list(shell.history_manager.input_hist_parsed) if shell else []


@lru_cache(maxsize=4096)
def _find_source(code: CodeType, filename: str) -> Source | None:
    # `filename` is in the key because code objects from different cells can compare equal.
    lazy_annotations = bool(code.co_flags & _LAZY_ANNOTATIONS)
    wanted = _behaviour(code)
    for text in _candidate_texts(filename):
        for node in _definitions(text).get(code.co_firstlineno, ()):
            source = Source(_cut(text, node), code.co_qualname, code.co_freevars, lazy_annotations)
            with suppress(SyntaxError):
                if _behaviour(_compile(source, filename, node.lineno)) == wanted:
                    return source
    return None


def _candidate_texts(filename: str) -> Iterator[str]:
    yield _arrived.get(filename) or "".join(linecache.getlines(filename))
    for cell in reversed(cell_history()):
        yield cell
        if cell.startswith("get_ipython().run_cell_magic("):
            # Magics such as %%time compile their body without telling `linecache`.
            with logged(SyntaxError, ValueError):
                _, _, body = ast.literal_eval(cell.removeprefix("get_ipython().run_cell_magic"))
                yield sys.modules["IPython"].get_ipython().transform_cell(body)


@lru_cache(maxsize=32)
def _definitions(text: str) -> dict[int, list[_Definition]]:
    """The functions in `text`, by the line that their code calls its first."""
    found: dict[int, list[_Definition]] = {}
    with logged(SyntaxError, ValueError):
        for node in ast.walk(parse(text)):
            if isinstance(node, _Definition):
                first = [*getattr(node, "decorator_list", ()), node][0]
                found.setdefault(first.lineno, []).append(node)
    return found


def parse(text: str, python: tuple[int, int] | None = None) -> ast.Module:
    """Parse text that may be indented. Dedenting it would change its multi-line strings."""
    if not text.startswith((" ", "\t")):
        return ast.parse(text, feature_version=python)
    return ast.increment_lineno(ast.parse(f"if True:\n{text}", feature_version=python), -1)


def _cut(text: str, node: _Definition) -> str:
    if isinstance(node, ast.Lambda):
        return f"({ast.get_source_segment(text, node)})"
    return ast.get_source_segment(text, node, padded=True) or ""


def _compile(source: Source, filename: str, line: int) -> CodeType:
    """Compile the definition inside empty copies of the scopes that it stood in. Nothing runs.

    Those scopes decide which names are free, how private names are mangled, and what `super()`
    refers to.
    """
    tree = ast.increment_lineno(parse(source.text), line - 1)
    node = next(node for node in ast.walk(tree) if isinstance(node, _Definition))
    _strip_signature(node)
    statement: ast.stmt = ast.Expr(node) if isinstance(node, ast.Lambda) else node
    names = source.qualname.split(".")
    scopes = [(name, names[i + 1]) for i, name in enumerate(names[:-1]) if name != "<locals>"]
    for name, following in reversed(scopes):
        is_function = following == "<locals>" or name.startswith("<")
        statement = _scope("def _(): ..." if is_function else "class _: ...", name, [statement])
    declarations = [] if names[0] in source.free_names else [ast.Global([names[0]])]
    header = f"def _({', '.join(source.free_names)}): ..."
    module = ast.Module([_scope(header, "_", [*declarations, statement])], [])
    flags = _LAZY_ANNOTATIONS if source.lazy_annotations else 0
    ast.fix_missing_locations(module)
    code: CodeType = compile(module, filename, "exec", flags, dont_inherit=True)
    for _ in range(len(scopes) + 2):
        code = [constant for constant in code.co_consts if isinstance(constant, CodeType)][-1]
    return code.replace(co_qualname=source.qualname)


def _scope(template: str, name: str, body: list[ast.stmt]) -> ast.stmt:
    scope = ast.parse(template).body[0]
    assert isinstance(scope, ast.FunctionDef | ast.ClassDef)
    scope.name, scope.body = name, body
    return scope


def _strip_signature(node: _Definition) -> None:
    """Drop what is evaluated outside the body. Those parts travel as values."""
    node.args.defaults = []
    node.args.kw_defaults = [None] * len(node.args.kwonlyargs)
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    vars(node).update(returns=None, type_params=[])


def _behaviour(code: CodeType) -> list[object]:
    """What `code` does, leaving out what depends on the rest of its file."""
    steps: list[object] = [code.co_name, code.co_varnames, code.co_freevars]
    for instruction in dis.get_instructions(code):
        operation, argument = instruction.opname, instruction.argval
        if operation in ("NOP", "EXTENDED_ARG", "PUSH_NULL"):
            continue
        if isinstance(argument, CodeType):
            argument = _behaviour(argument)
        elif instruction.opcode in _JUMPS:
            argument = None
        elif isinstance(argument, float):
            argument = argument.hex()  # NaN is not equal to itself.
        # A call on a name that the same file imports is compiled as a plain attribute.
        steps.append((operation.replace("LOAD_METHOD", "LOAD_ATTR"), type(argument), argument))
    return steps
