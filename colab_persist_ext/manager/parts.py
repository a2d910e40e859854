"""The manager's parts, wired together."""

from colab_persist_ext.base import logs
from colab_persist_ext.manager.cells.attempts import CellParts
from colab_persist_ext.manager.cells.queueing import Queueing
from colab_persist_ext.manager.cells.replay import Replay
from colab_persist_ext.manager.cells.runner import CellRunner
from colab_persist_ext.manager.connection.stores import Stores
from colab_persist_ext.manager.history.catalogue import Catalogue
from colab_persist_ext.manager.history.restoring import Restoring
from colab_persist_ext.manager.jobs.endings import Endings
from colab_persist_ext.manager.jobs.ephemeral import Compute
from colab_persist_ext.manager.jobs.following import JobFollower
from colab_persist_ext.manager.jobs.starting import JobStarts
from colab_persist_ext.manager.jobs.sweeps import Sweeps
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.lifecycle.budget import Budget
from colab_persist_ext.manager.lifecycle.machines import Machines
from colab_persist_ext.manager.lifecycle.runtimes import Runtimes
from colab_persist_ext.manager.lifecycle.stopping import Stopping
from colab_persist_ext.manager.lifecycle.switching import Switching
from colab_persist_ext.manager.lifecycle.workspaces import Workspaces
from colab_persist_ext.manager.lookout import Lookout
from colab_persist_ext.manager.naming import Naming
from colab_persist_ext.manager.overview import Overview
from colab_persist_ext.manager.resuming import Resuming
from colab_persist_ext.manager.settings import Settings
from colab_persist_ext.manager.streams.opening import Streams
from colab_persist_ext.manager.transfers.reading import Reading
from colab_persist_ext.manager.visitors import Visitors


class Parts:
    """Fixed to the provider, home and credentials that were set when it was made."""

    def __init__(self, settings: Settings) -> None:
        self.made_for = settings.provider, settings._provider_options
        self.ledger = ledger = Ledger(settings.home_path, settings.provider)
        logs.attach(logs.LogFile(ledger.home / logs.CLIENT_LOG))
        self.machines = machines = Machines(settings, ledger)
        self.stores = stores = Stores(settings, ledger)
        self.budget = Budget(settings, ledger)
        self.runtimes = runtimes = Runtimes(settings, ledger, machines, stores, self.budget)
        self.workspaces = workspaces = Workspaces(ledger, stores, runtimes)
        self.stopping = stopping = Stopping(ledger, machines, stores, runtimes)
        self.switching = Switching(ledger, machines, runtimes, workspaces, stopping)
        self.reading = reading = Reading(settings, ledger, stores, runtimes, workspaces)
        self.catalogue = Catalogue(settings, ledger, machines, reading)
        self.streams = Streams(ledger, machines, runtimes, workspaces)
        self.naming = Naming(ledger)
        self.visitors = Visitors(settings, ledger)
        self.handover = handover = machines.handover
        self.endings = endings = Endings(
            settings, ledger, stores, runtimes, workspaces, stopping, machines.notifier
        )
        self.jobs = jobs = JobFollower(ledger, machines, runtimes, stopping, reading, endings)
        self.replay = Replay(ledger)
        self.queueing = Queueing(ledger, jobs)
        for_cells = CellParts(
            settings, ledger, runtimes, workspaces, endings, self.replay, handover, self.queueing
        )
        self.cells = CellRunner(for_cells, stopping, jobs)
        self.restoring = Restoring(ledger, stores, runtimes, workspaces, reading)
        self.job_starts = starts = JobStarts(
            ledger, runtimes, workspaces, stopping, jobs, endings, handover
        )
        self.compute = Compute(settings, ledger, machines, starts, jobs)
        self.sweeps = Sweeps(
            ledger,
            machines,
            runtimes,
            workspaces,
            stopping,
            starts,
            jobs,
            endings,
            reading,
            self.catalogue.copy,
            self.catalogue.remove,
        )
        self.resuming = Resuming(settings, ledger, jobs, endings, starts, self.sweeps, self.cells)
        self.overview = Overview(settings, ledger, machines, runtimes, jobs)
        self.lookout = Lookout(
            ledger, machines, runtimes, jobs, endings, self.resuming, self.overview
        )

    def close(self) -> None:
        self.streams.close()
        self.runtimes.close()
        self.ledger.close()
        self.machines.notifier.close()
