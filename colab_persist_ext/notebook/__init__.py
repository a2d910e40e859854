"""The IPython front end: magics that parse a line, call the manager, and render its events."""

from typing import Any

from colab_persist_ext.manager.session import SessionManager
from colab_persist_ext.notebook.account_magics import AccountMagics
from colab_persist_ext.notebook.run_magics import RunMagics
from colab_persist_ext.notebook.runtime_magics import RuntimeMagics
from colab_persist_ext.notebook.storage_magics import StorageMagics


def load(shell: Any) -> None:
    # Listing the manager as a configurable is what lets %config reach it.
    manager = next((c for c in shell.configurables if isinstance(c, SessionManager)), None)
    if manager is None:
        manager = SessionManager(parent=shell)
        shell.configurables.append(manager)
    for family in (RunMagics, RuntimeMagics, StorageMagics, AccountMagics):
        shell.register_magics(family(shell, manager))
