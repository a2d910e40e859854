"""What every magic does around its one call to the manager."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, line_magic, no_var_expand

from colab_persist_ext.errors import ColabPersistError, InvalidRequestError, RemoteError
from colab_persist_ext.manager.session import SessionManager
from colab_persist_ext.notebook.arguments import Parser, split
from colab_persist_ext.notebook.context import NotebookContext
from colab_persist_ext.notebook.view import CellView
from colab_persist_ext.presentation.flags import Flags
from colab_persist_ext.presentation.remedies import for_notebook


class ManagerMagics(Magics):
    shell: Any

    def __init__(self, shell: Any, manager: SessionManager, context: NotebookContext) -> None:
        super().__init__(shell)
        self.manager, self.context = manager, context


def magic(
    *flags: Flags,
    has_cell: bool = False,
    takes_defaults: bool = True,
    takes_arguments: bool = False,
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Make a method a magic, which gets parsed options and a view, and shows its usage under `?`.

    With `takes_defaults`, options that the line leaves out come from %colab_use and its like. With
    `takes_arguments`, whatever follows `--` arrives unparsed, as `options.arguments`.
    """

    def decorate(method: Callable[..., None]) -> Callable[..., None]:
        name = ("%%" if has_cell else "%") + method.__name__
        parser = Parser(name, *flags, takes_arguments=takes_arguments)

        @functools.wraps(method)
        def run(self: ManagerMagics, line: str, *cell: str | None) -> None:
            is_automatic = False
            try:
                options = parser.parse(split(line, self.shell.user_ns))
                if takes_defaults:
                    self.context.fill(options)
                is_automatic = getattr(options, "automatic", False)
                with CellView(self.shell, is_automatic) as view:
                    method(self, options, view, *cell)
            except InvalidRequestError as error:
                raise UsageError(for_notebook(error, is_automatic)) from None
            except ColabPersistError as error:
                if error.remedies:
                    error.args = (for_notebook(error, is_automatic),)
                raise
            except KeyboardInterrupt as interrupt:
                # Our own stack would bury the message. IPython shows this instead.
                lines = [f"KeyboardInterrupt: {interrupt}".removesuffix(": ")]
                if isinstance(remote := interrupt.__cause__, RemoteError):
                    lines = remote.traceback or lines
                interrupt._render_traceback_ = lambda: lines  # type: ignore[attr-defined]
                raise

        run.__doc__ = f"{inspect.getdoc(method)}\n\n{parser.format_help()}"
        del run.__wrapped__
        run.parser = parser  # type: ignore[attr-defined]
        return (line_cell_magic if has_cell else line_magic)(no_var_expand(run))

    return decorate
