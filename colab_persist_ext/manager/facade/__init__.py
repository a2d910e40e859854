"""The manager's public calls. Each checks its arguments, and hands them to one of the parts."""

from colab_persist_ext.manager.facade.data import DataCalls
from colab_persist_ext.manager.facade.runtimes import RuntimeCalls
from colab_persist_ext.manager.facade.setup import SetupCalls
from colab_persist_ext.manager.facade.work import WorkCalls


class Facade(RuntimeCalls, WorkCalls, DataCalls, SetupCalls):
    """All of `SessionManager` but its diagnostics, which are built on these calls."""
