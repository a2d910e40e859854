"""Variables that did not load. Checkpoints keep each until its name is reused or deleted."""

import ast
from collections.abc import Iterable
from typing import Any

from IPython.core.getipython import get_ipython

_KEY = "__unloaded_variables__"  # Among the shell's hidden names, which %reset clears.


class Unloaded(ast.NodeTransformer):
    """Also rewrites cells, since `del` would fail on a name that the kernel does not have."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell

    def remember(self, names: Iterable[str]) -> None:
        self._shell.user_ns_hidden[_KEY] = set(names)

    def current(self) -> set[str]:
        """Call it after each cell, so that a name that was reused and then deleted stays gone."""
        names: set[str] = self._shell.user_ns_hidden.get(_KEY, set())
        names -= {name for name in names if name in self._shell.user_ns}
        return names

    def visit_Module(self, node: ast.Module) -> ast.AST:
        return self.generic_visit(node) if self.current() else node

    def visit_Delete(self, node: ast.Delete) -> list[ast.stmt]:
        deleted = {
            part.id
            for part in ast.walk(node)
            if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Del)
        }
        forget = f"__import__('sys').modules[{__name__!r}].forget"
        first = [
            ast.parse(f"{name} = {forget}({name!r})").body[0] for name in deleted & self.current()
        ]
        for statement in first:
            for part in ast.walk(statement):
                ast.copy_location(part, node)
        return [*first, node]

    def _leave(self, node: ast.AST) -> ast.AST:
        return node

    visit_FunctionDef = visit_AsyncFunctionDef = visit_ClassDef = _leave  # noqa: N815


def forget(name: str) -> None:
    Unloaded(get_ipython()).current().discard(name)
