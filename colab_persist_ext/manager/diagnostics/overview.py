"""What is running, and what it costs. Looking never allocates, and wakes no kernel."""

import math
import time
from dataclasses import replace

from colab_persist_ext.errors import (
    ProviderError,
    RuntimeLostError,
    RuntimeUnreachableError,
    SignInError,
)
from colab_persist_ext.events import Listener, format_duration
from colab_persist_ext.manager.context import ClientContext
from colab_persist_ext.manager.jobs.following import JobFollower
from colab_persist_ext.manager.ledger import job_logs
from colab_persist_ext.manager.ledger.database import OPEN, Allocation, JobRow
from colab_persist_ext.manager.lifecycle.machines import reclaim_strays, reconcile
from colab_persist_ext.manager.lifecycle.runtimes import Runtimes
from colab_persist_ext.manager.release import locate
from colab_persist_ext.manager.results import RuntimeStatus, Session, Status
from colab_persist_ext.protocol.records import PENDING
from colab_persist_ext.providers.base import as_tried

_PATIENCE_SECONDS = 3
_STALE_SECONDS = 30


class Overview:
    def __init__(self, context: ClientContext, runtimes: Runtimes, jobs: JobFollower) -> None:
        self._context = context
        self._runtimes = runtimes
        self._jobs = jobs

    def sessions(self, listener: Listener) -> tuple[Session, ...]:
        reconcile(self._context, listener)
        machines = self._context.provider.machines()
        reclaim_strays(self._context, machines)
        names = {row.endpoint: row.name for row in self._context.allocations()}
        return tuple(Session(m.endpoint, m.hardware, names.get(m.endpoint)) for m in machines)

    def status(self, project: str, listener: Listener) -> Status:
        context, balance, failure = self._context, None, None
        try:
            listed = {session.endpoint for session in self.sessions(listener)}
            for allocation in context.allocations(("granted", "active")):
                if allocation.endpoint not in listed:
                    locate(context, allocation)
            balance = context.provider.usage().balance
        except (ProviderError, SignInError) as error:
            failure = error
        warnings = [str(failure)] if failure else []
        runtimes = [self._look_at(allocation) for allocation in context.allocations()]
        self._runtimes.forget_closed()
        for other in context.ledger.select(Allocation, state=OPEN):
            if other.provider != context.provider_name:
                warnings.append(f"The {other.provider} provider has a runtime, {other.name!r}.")
        present = tuple(filter(None, runtimes))
        known = context.ledger.checkpoints(context.settings._store, project)
        return Status(
            provider=context.provider_name,
            runtimes=present,
            jobs=tuple(
                job_logs.describe(context, self._update(row, present))
                for row in self._jobs.recent(5)
            ),
            last_checkpoint=known[0] if known else None,
            balance=balance,
            sign_in=as_tried(context.provider.sign_in(verify=False), failure),
            warnings=tuple(warnings),
        )

    def _update(self, row: JobRow, runtimes: tuple[RuntimeStatus, ...]) -> JobRow:
        """Ask about a job only if it no longer runs, since asking counts as following it."""
        for runtime in runtimes:
            if runtime.name == row.runtime and runtime.state == "unreachable":
                return row
            if any(row.id in work for work in runtime.work):
                return replace(row, status="running") if row.kind != "cell" else row
        return self._jobs.peek(row)

    def _look_at(self, allocation: Allocation) -> RuntimeStatus | None:
        uptime, rate = time.time() - allocation.requested_at, allocation.hourly_rate
        status = RuntimeStatus(
            allocation.name,
            "running",
            allocation.hardware,
            allocation.store,
            uptime,
            units_spent=None if rate is None else rate * uptime / 3600,
        )
        match allocation.state:
            case "requested" | "abandoned":
                return replace(status, state="requested")
            case "granted" if allocation.is_unclaimed:
                text = "Nobody is setting it up, and it bills. Use it, or run %colab_stop."
                return replace(status, state="starting", warnings=(text,))
            case "granted":
                return replace(status, state="starting")
            case "releasing" | "unverified":
                text = "Its release is not verified yet, so it may still bill."
                return replace(status, state="releasing", warnings=(text,))
        try:
            runtime = self._runtimes.connect(allocation)
            report = runtime.control.report(_PATIENCE_SECONDS)
            if allocation.store == "drive-api" and report.store != "mounted":
                runtime.boot()
                runtime.drive.open(lambda event: None)
                report = runtime.control.report(_PATIENCE_SECONDS)
        except RuntimeLostError:
            return None
        except (RuntimeUnreachableError, ProviderError, SignInError) as error:
            return replace(status, state="unreachable", warnings=(str(error),))
        if allocation.store:
            # One that is pending dies with the runtime, and the ledger would go on listing it.
            durable = [found for found in report.checkpoints if found.durability != PENDING]
            self._context.ledger.remember(allocation.store, durable)
        if (age := runtime.server.clock - (report.written_at or math.inf)) > _STALE_SECONDS:
            text = (
                f"It last reported {format_duration(age)} ago, so how it stands is unknown, and "
                "it may not release itself. Try a cell, or %colab_stop."
            )
            return replace(status, state="unreachable", warnings=(text, *report.warnings))
        return replace(
            status,
            drive_mounted=report.store == "mounted",
            work=(*map(str, report.activities), *report.steps),
            checkpoints=report.checkpoints,
            checkpoint_seconds=report.checkpoint_seconds,
            release_in=report.release_in,
            resources=report.resources,
            warnings=report.warnings,
        )
