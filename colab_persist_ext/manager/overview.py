"""What is running, and what it costs. Looking never allocates, and wakes no kernel."""

import math
import time
from dataclasses import dataclass, replace

from colab_persist_ext.advice import Advice, remedy
from colab_persist_ext.errors import (
    ProviderError,
    RuntimeLostError,
    RuntimeUnreachableError,
    SignInError,
)
from colab_persist_ext.events import Listener, format_duration
from colab_persist_ext.manager.jobs import stories
from colab_persist_ext.manager.jobs.following import JobFollower
from colab_persist_ext.manager.ledger import job_logs
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.ledger.job_states import JobChange, JobState
from colab_persist_ext.manager.ledger.rows import Allocation, JobRow
from colab_persist_ext.manager.ledger.states import LIVE, OPEN, State
from colab_persist_ext.manager.lifecycle.machines import Machines
from colab_persist_ext.manager.lifecycle.runtimes import Runtimes
from colab_persist_ext.manager.results import Job, RuntimeStatus, Session, Status
from colab_persist_ext.manager.settings import Settings
from colab_persist_ext.protocol.courses import Course, Curve
from colab_persist_ext.protocol.records import PENDING, STALE_SECONDS, JobStatus
from colab_persist_ext.providers.base import as_tried

_PATIENCE_SECONDS = 3


@dataclass
class Overview:
    _settings: Settings
    _ledger: Ledger
    _machines: Machines
    _runtimes: Runtimes
    _jobs: JobFollower

    def sessions(self, listener: Listener) -> tuple[Session, ...]:
        self._machines.reconcile(listener)
        machines = self._machines.listing()
        names = {row.endpoint: row.name for row in self._ledger.allocations()}
        return tuple(Session(m.endpoint, m.hardware, names.get(m.endpoint)) for m in machines)

    def status(self, project: str, listener: Listener) -> Status:
        balance, failure = None, None
        try:
            listed = {session.endpoint for session in self.sessions(listener)}
            for allocation in self._ledger.allocations(LIVE):
                if allocation.endpoint not in listed:
                    self._machines.locate(allocation)
            balance = self._machines.provider.usage().balance
        except (ProviderError, SignInError) as error:
            failure = error
        warnings = [str(failure)] if failure else []
        present, jobs = self._look_around()
        for other in self._ledger.select_everywhere(Allocation, state=OPEN):
            if other.provider != self._ledger.provider:
                warnings.append(f"The {other.provider} provider has a runtime, {other.name!r}.")
        known = self._ledger.checkpoints(self._settings._store, project)
        return Status(
            provider=self._ledger.provider,
            runtimes=present,
            jobs=jobs,
            last_checkpoint=known[0] if known else None,
            balance=balance,
            sign_in=as_tried(self._machines.provider.sign_in(verify=False), failure),
            warnings=tuple(warnings),
            bills=self._machines.provider.bills,
        )

    def glance(self, earlier: Status, project: str) -> Status:
        """`earlier`, with what the ledger and the runtimes' own reports say now."""
        present, jobs = self._look_around(only_active_jobs=True)
        known = self._ledger.checkpoints(self._settings._store, project)
        return replace(
            earlier, runtimes=present, jobs=jobs, last_checkpoint=known[0] if known else None
        )

    def _look_around(
        self, only_active_jobs: bool = False
    ) -> tuple[tuple[RuntimeStatus, ...], tuple[Job, ...]]:
        at_work: dict[str, JobStatus] = {}
        looks = (self.look_at(allocation, at_work) for allocation in self._ledger.allocations())
        runtimes = tuple(filter(None, looks))
        self._runtimes.forget_closed()
        unreachable = {runtime.id for runtime in runtimes if runtime.state == "unreachable"}
        jobs = []
        for row in self._jobs.recent(5):
            # A job that is at work is not asked about, since asking counts as following it.
            if at_work.get(row.id) == "running" and row.state != JobState.RUNNING:
                row = self._ledger.change(row, JobChange.SEE_RUNNING)
            is_known = row.id in at_work or row.allocation in unreachable
            if not is_known and (row.is_active or not only_active_jobs):
                row = self._jobs.peek(row)
            jobs.append(job_logs.describe(self._ledger, row))
        return runtimes, tuple(jobs)

    def look_at(
        self, allocation: Allocation, at_work: dict[str, JobStatus]
    ) -> RuntimeStatus | None:
        """`at_work` gains the jobs and cells that the runtime reports."""
        uptime, rate = time.time() - allocation.requested_at, allocation.hourly_rate
        status = RuntimeStatus(
            allocation.name,
            "running",
            allocation.hardware,
            allocation.store,
            uptime,
            units_spent=None if rate is None else rate * uptime / 3600,
            id=allocation.id,
        )
        match allocation.state:
            case State.REQUESTED | State.ABANDONED:
                return replace(status, state="requested")
            case State.GRANTED if allocation.is_unclaimed:
                step = remedy("Use it, or run {}.", "stop", runtime=allocation.name)
                text = Advice("Nobody is setting it up, and it bills.", step, kind="unclaimed")
                return replace(status, state="starting", warnings=(text,))
            case State.GRANTED:
                return replace(status, state="starting")
            case State.RELEASING | State.UNVERIFIED:
                text = Advice(
                    "Its release is not verified yet, so it may still bill.", kind="may_be_up"
                )
                return replace(status, state="releasing", warnings=(text,))
        try:
            runtime = self._runtimes.connect(allocation)
            report = runtime.control.report(_PATIENCE_SECONDS)
            if allocation.storage.needs_token and report.store != "mounted":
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
            self._ledger.remember(allocation.store, durable)
        if (age := runtime.server.clock - (report.written_at or math.inf)) > STALE_SECONDS:
            text = Advice(
                f"It last reported {format_duration(age)} ago, so how it stands is unknown, and "
                "it may not release itself.",
                remedy("Try a cell, or {}.", "stop", runtime=allocation.name),
                kind="silent",
            )
            return replace(status, state="unreachable", warnings=(text, *report.warnings))
        self._ledger.note_alive(allocation.id, time.time(), report.checkpoints)
        for work in report.activities:
            at_work[work.id] = "queued" if work.id in report.queued else "running"
        steps = {id: f", at {course.step}" for id, course in report.courses.items()}
        kinds = {Advice(text).kind for text in report.warnings}
        is_saving = kinds.isdisjoint({"save_failed", "store_offline"})
        return replace(
            status,
            drive_mounted=report.store == "mounted",
            work=(*(f"{w}{steps.get(w.id, '')}" for w in report.activities), *report.steps),
            curves={id: self._whole_curves(id, course) for id, course in report.courses.items()},
            checkpoints=report.checkpoints,
            checkpoint_seconds=report.checkpoint_seconds if is_saving else None,
            release_in=report.release_in,
            resources=report.resources,
            samples=report.samples,
            save_ages=report.save_ages,
            seconds_at_risk=report.seconds_at_risk if allocation.store else None,
            warnings=report.warnings,
        )

    def _whole_curves(self, id: str, course: Course) -> tuple[Curve, ...]:
        if row := self._ledger.get(JobRow, id):
            job_logs.keep_course(self._ledger, id, course)
            course = stories.whole_course(self._ledger, row) or course
        return course.curves
