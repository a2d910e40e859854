"""Variables that did not load. Checkpoints keep each until its name is reused or deleted."""

import ast
from typing import Any

from IPython.core.getipython import get_ipython

from colab_persist_ext.vm.values.placeholders import Placeholder

_KEY = "__unloaded_variables__"  # Among the shell's hidden names, which %reset clears.


class Unloaded(ast.NodeTransformer):
    """Tracks the unloaded variables, and rewrites `del` in cells so that it works on them too."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell

    def remember(self, placeholders: dict[str, Placeholder | None]) -> None:
        self._shell.user_ns_hidden[_KEY] = placeholders

    def current(self) -> dict[str, Placeholder | None]:
        """The variables that are still unloaded. Call it after each cell, to drop reused names."""
        unloaded: dict[str, Placeholder | None] = self._shell.user_ns_hidden.get(_KEY, {})
        for name in unloaded.keys() & self._shell.user_ns:
            del unloaded[name]
        return unloaded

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
            ast.parse(f"{name} = {forget}({name!r})").body[0]
            for name in deleted & self.current().keys()
        ]
        for statement in first:
            for part in ast.walk(statement):
                ast.copy_location(part, node)
        return [*first, node]

    def _leave(self, node: ast.AST) -> ast.AST:
        return node

    visit_FunctionDef = visit_AsyncFunctionDef = visit_ClassDef = _leave  # noqa: N815


def forget(name: str) -> None:
    Unloaded(get_ipython()).current().pop(name, None)
