"""The manager's parts, wired together."""

from colab_persist_ext.manager.cells import Cells
from colab_persist_ext.manager.compute import Compute
from colab_persist_ext.manager.context import Context
from colab_persist_ext.manager.job_starts import JobStarts
from colab_persist_ext.manager.jobs import Jobs
from colab_persist_ext.manager.overview import Overview
from colab_persist_ext.manager.restoring import Restoring
from colab_persist_ext.manager.runtimes import Runtimes
from colab_persist_ext.manager.settings import Settings
from colab_persist_ext.manager.stopping import Stopping
from colab_persist_ext.manager.stores import Stores
from colab_persist_ext.manager.workspaces import Workspaces


class Parts:
    def __init__(self, settings: Settings) -> None:
        self.context = context = Context(settings)
        self.stores = stores = Stores(context)
        self.runtimes = runtimes = Runtimes(context, stores)
        self.workspaces = workspaces = Workspaces(context, runtimes, stores)
        self.stopping = stopping = Stopping(context, runtimes, stores)
        self.jobs = jobs = Jobs(context, runtimes, stores, stopping)
        self.cells = Cells(context, runtimes, workspaces, stopping, jobs)
        self.restoring = Restoring(context, runtimes, workspaces, stores)
        self.job_starts = starts = JobStarts(context, runtimes, workspaces, stopping)
        self.compute = Compute(context, starts, jobs)
        self.overview = Overview(context, runtimes, jobs)

    def close(self) -> None:
        self.runtimes.close()
        self.context.ledger.close()
