"""The manager's parts, wired together."""

from colab_persist_ext.manager.cells.runner import CellRunner
from colab_persist_ext.manager.connection.stores import Stores
from colab_persist_ext.manager.context import ClientContext
from colab_persist_ext.manager.diagnostics.overview import Overview
from colab_persist_ext.manager.history.restoring import Restoring
from colab_persist_ext.manager.jobs.ephemeral import Compute
from colab_persist_ext.manager.jobs.following import JobFollower
from colab_persist_ext.manager.jobs.starting import JobStarts
from colab_persist_ext.manager.lifecycle.runtimes import Runtimes
from colab_persist_ext.manager.lifecycle.stopping import Stopping
from colab_persist_ext.manager.lifecycle.workspaces import Workspaces
from colab_persist_ext.manager.settings import Settings


class Parts:
    def __init__(self, settings: Settings) -> None:
        self.context = context = ClientContext(settings)
        self.stores = stores = Stores(context)
        self.runtimes = runtimes = Runtimes(context, stores)
        self.workspaces = workspaces = Workspaces(context, runtimes, stores)
        self.stopping = stopping = Stopping(context, runtimes, stores)
        self.jobs = jobs = JobFollower(context, runtimes, stores, stopping)
        self.cells = CellRunner(context, runtimes, workspaces, stopping, jobs)
        self.restoring = Restoring(context, runtimes, workspaces, stores)
        self.job_starts = starts = JobStarts(context, runtimes, workspaces, stopping)
        self.compute = Compute(context, starts, jobs)
        self.overview = Overview(context, runtimes, jobs)

    def close(self) -> None:
        self.runtimes.close()
        self.context.ledger.close()
