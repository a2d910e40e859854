"""The IPython front end: magics that parse a line, call the manager, and render its events."""

from typing import Any, cast

from colab_persist_ext.manager.session import SessionManager
from colab_persist_ext.notebook.account_magics import AccountMagics
from colab_persist_ext.notebook.completion import RemoteCompletion
from colab_persist_ext.notebook.context import NotebookContext
from colab_persist_ext.notebook.default_magics import DefaultMagics
from colab_persist_ext.notebook.project_magics import ProjectMagics
from colab_persist_ext.notebook.routing import CellRouter
from colab_persist_ext.notebook.run_magics import RunMagics
from colab_persist_ext.notebook.runtime_magics import RuntimeMagics
from colab_persist_ext.notebook.storage_magics import StorageMagics


def load(shell: Any) -> NotebookContext:
    if loaded := shell.magics_manager.registry.get(DefaultMagics.__name__):
        return cast(DefaultMagics, loaded).context
    # Listing the manager as a configurable is what lets %config reach it.
    manager = next((c for c in shell.configurables if isinstance(c, SessionManager)), None)
    if manager is None:
        manager = SessionManager(parent=shell)
        shell.configurables.append(manager)
    context = NotebookContext(shell, manager)
    router = CellRouter(shell, context)
    for family in (RunMagics, RuntimeMagics, StorageMagics, ProjectMagics, AccountMagics):
        shell.register_magics(family(shell, manager, context))
    shell.register_magics(DefaultMagics(shell, manager, context, router))
    router.install()
    RemoteCompletion(shell, manager, context, router).install()
    context.watch_for_shutdown()
    return context
