"""Learns how jobs stand, follows them and cancels them, from any process."""

import math
import time
from dataclasses import dataclass, replace

from colab_persist_ext.advice import remedy
from colab_persist_ext.base.logs import logged
from colab_persist_ext.checkpoints import Repository
from colab_persist_ext.errors import (
    ColabPersistError,
    InvalidRequestError,
    ProviderError,
    RuntimeLostError,
    RuntimeUnreachableError,
)
from colab_persist_ext.events import Listener, Notice, Output, format_names, ignore, warning
from colab_persist_ext.manager.connection.runtime import Runtime
from colab_persist_ext.manager.connection.stores import Stores
from colab_persist_ext.manager.ledger import job_logs
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.ledger.rows import Allocation, JobRow, detailed
from colab_persist_ext.manager.ledger.states import LIVE, State
from colab_persist_ext.manager.lifecycle.machines import Machines
from colab_persist_ext.manager.lifecycle.runtimes import Runtimes
from colab_persist_ext.manager.lifecycle.stopping import Stopping
from colab_persist_ext.manager.settings import Settings
from colab_persist_ext.manager.transfers.deliveries import deliver
from colab_persist_ext.manager.transfers.reading import Reading
from colab_persist_ext.protocol import calls
from colab_persist_ext.protocol.job_files import cut_off, read_stored_job
from colab_persist_ext.protocol.records import ACTIVE, FOLLOWER_SECONDS, JobRecord
from colab_persist_ext.stores import storage_type

_OUTAGE_SECONDS = 600


@dataclass
class JobFollower:
    _settings: Settings
    _ledger: Ledger
    _machines: Machines
    _stores: Stores
    _runtimes: Runtimes
    _stopping: Stopping
    _reading: Reading

    def find(self, id: str) -> JobRow:
        """By its id, the start of that, or `last`."""
        row = self._ledger.get(JobRow, id)
        if row is None and id:
            rows = self._ledger.select(JobRow)
            rows = rows[:1] if id == "last" else [r for r in rows if r.id.startswith(id.lower())]
            if len(rows) > 1:
                ids = format_names([found.id for found in rows])
                raise InvalidRequestError(f"Several jobs start with {id!r}. Choose from {ids}.")
            row = next(iter(rows), None)
        if row is None:
            raise InvalidRequestError(
                f"There is no job {id!r} of ours.", remedy("{} lists them.", "jobs")
            )
        if row.provider != self._ledger.provider:
            raise InvalidRequestError(f"Job {id} ran elsewhere. Set provider to {row.provider!r}.")
        return row

    def recent(self, most: int = 20, cells: bool = False) -> list[JobRow]:
        rows = [row for row in self._ledger.select(JobRow) if cells or row.role != "watched"]
        return [row for age, row in enumerate(rows) if age < most or row.status in ACTIVE]

    def peek(self, row: JobRow) -> JobRow:
        """Like `refresh`, but what cannot be learned now stays as it was last known."""
        with logged(ColabPersistError):
            return self.refresh(row, fetch=row.stop_after)
        return row

    def refresh(self, row: JobRow, listener: Listener = ignore, fetch: bool = True) -> JobRow:
        """Bring a job up to date, and stop its runtime if it has ended and was to do so."""
        row = self._learn(row, listener)
        if fetch and row.owes_files and row.status not in ACTIVE:
            self._settle_files(row, listener)
        if row.stop_after and row.status not in ACTIVE:
            self._stop_runtime(row, listener)
        return self._ledger.reread(row)

    def follow(self, row: JobRow, listener: Listener, show: bool = True) -> JobRow:
        """Wait for a job's end. Its log is shown from where the last follower left off."""
        pause, seen_at, position = 0.05, -math.inf, row.shown
        log, was_to_stop = job_logs.log_file(self._ledger, row.id), row.stop_after
        while True:
            before, asked_at = log.stat().st_size, time.time()
            row = self._learn_patiently(row, listener)
            if row.status == "unknown" and self._was_reclaimed(row, seen_at, was_to_stop):
                record = cut_off(JobRecord(row.id, row.project, "running"))
                row = job_logs.settle(self._ledger, row, record)
            if show:
                position = self._show(row, position, listener)
            if row.status not in ACTIVE:
                return self.refresh(row, listener)
            pause, seen_at = 0.1 if log.stat().st_size > before else min(pause * 1.5, 1), asked_at
            time.sleep(pause)

    def cancel(self, id: str, listener: Listener) -> JobRow | None:
        """Returns `None` for a foreground cell, which can be cancelled but is no job."""
        known = self._ledger.get(JobRow, id)
        if (
            known is None or (known.role, known.status) == ("watched", "running")
        ) and self._cancel_cell(id):
            return None
        with self._ledger.transaction():
            row = self.find(id)
            if row.status == "queued" and row.allocation is None:
                row = self._ledger.update(row, status="cancelled")
        if job_logs.cleanup(self._ledger, row) == "unverified":
            self._machines.reconcile(listener)
        while (row := self.refresh(row, listener)).status in ACTIVE:
            if row.submitted and (runtime := self._reach(row)):
                with logged(RuntimeLostError):
                    runtime.control.call(calls.StopJob(row.id, "cancelled"))
            time.sleep(0.05)
        return row

    def fetch_files(self, row: JobRow, listener: Listener) -> tuple[str, ...]:
        """From the runtime that has the project, or else from the checkpoint that the run left."""
        delivery = row.delivery
        assert delivery is not None
        live = (each for each in self._ledger.allocations(LIVE) if row.project in each.projects)
        holder = next(live, None)
        at = None if holder else row.checkpoint.snapshot if row.checkpoint else "latest"
        return self._reading.files(
            holder.name if holder else row.runtime,
            row.project,
            at,
            lambda source: deliver(source, row.id, delivery, row.created_at, listener),
            listener,
        )

    def stored_record(self, allocation: Allocation, project: str, id: str) -> JobRecord | None:
        """How a job or a cell ended on a runtime that is gone, if its store can be read now."""
        if allocation.store is None:
            return None
        with logged(ColabPersistError):
            if store := self._stores.direct(allocation.store):
                record = read_stored_job(Repository(store, project), id)
                if record and record.checkpoint:
                    return replace(
                        record, checkpoint=storage_type(allocation.store).stamp(record.checkpoint)
                    )
            for other in self._ledger.allocations((State.ACTIVE,), store=allocation.store):
                runtime = self._runtimes.connect(other)
                runtime.boot()
                return runtime.control.call(calls.StoredJob(project, id))
        return None

    def _settle_files(self, row: JobRow, listener: Listener) -> None:
        with self._ledger.lock(f"job.{row.id}"):
            try:
                if self._ledger.reread(row).owes_files:
                    self._ledger.update(
                        row, files=self.fetch_files(row, listener), owes_files=False
                    )
            except ColabPersistError as error:
                step = remedy("Then {} fetches them.", "job", id=row.id)
                listener(
                    warning(
                        "not_fetched", f"The files of job {row.id} are not here yet.", error, step
                    )
                )

    def _cancel_cell(self, id: str) -> bool:
        for allocation in self._ledger.allocations((State.ACTIVE,)):
            with logged(RuntimeLostError, InvalidRequestError):
                runtime = self._runtimes.connect(allocation)
                runtime.boot()
                runtime.control.call(calls.StopJob(id, "cancelled"))
                return True
        return False

    def _show(self, row: JobRow, position: int, listener: Listener) -> int:
        """Each follower keeps its own position, or two at once would take lines from each other."""
        ledger, log = self._ledger, job_logs.log_file(self._ledger, row.id)
        while (page := job_logs.page(log, position)).text:
            position = page.end
            with ledger.transaction():  # First, since a reader interrupts at what it has just seen.
                ledger.update(row, shown=max(position, ledger.reread(row).shown))
            listener(Output("stream", {"name": "stdout", "text": page.text}))
        return position

    def _reach(self, row: JobRow) -> Runtime | None:
        allocation = self._ledger.get(Allocation, row.allocation)
        if allocation is None or allocation.state != State.ACTIVE:
            return None
        runtime = self._runtimes.connect(allocation)
        runtime.boot()
        return runtime

    def _was_reclaimed(self, row: JobRow, seen_at: float, was_to_stop: bool) -> bool:
        """Whether its runtime went too soon after we saw it run for the job to have ended first.

        A follower on a sleeping laptop misses a good end, and the release that comes after it.
        """
        allocation = self._ledger.get(Allocation, row.allocation)
        idle = self._settings.idle_seconds
        soonest = min(FOLLOWER_SECONDS, idle) if was_to_stop else idle
        return bool(allocation and allocation.state == "lost" and time.time() < seen_at + soonest)

    def _learn_patiently(self, row: JobRow, listener: Listener) -> JobRow:
        """A job outlives an outage, so its follower does too."""
        deadline, told = time.monotonic() + _OUTAGE_SECONDS, False
        while True:
            try:
                return self._learn(row, listener)
            except (RuntimeUnreachableError, ProviderError) as error:
                if time.monotonic() > deadline:
                    raise
                if not told:
                    listener(warning("outage", error, f"Still following job {row.id}."))
                told = True
            time.sleep(1)

    def _learn(self, row: JobRow, listener: Listener) -> JobRow:
        row = self._ledger.reread(row)
        is_on_its_way = not row.submitted and row.owner.is_alive()
        if row.status not in (*ACTIVE, "unknown") or is_on_its_way:
            return row
        if row.allocation is None:
            return self._never_began(row)
        try:
            if runtime := self._reach(row):
                return self._read_from_runtime(runtime, row, listener)
        except RuntimeLostError:
            self._runtimes.forget_closed()
        allocation = self._ledger.get(Allocation, row.allocation)
        if allocation and (record := self.stored_record(allocation, row.project, row.id)):
            return job_logs.settle(self._ledger, row, record)
        detail = "Its runtime is gone. The project's next use reads its record from the checkpoint."
        if row.kind == "compute":
            detail = "Its runtime went away before its result was read."
        return self._ledger.advance(row, status="unknown", detail=detail)

    def _read_from_runtime(self, runtime: Runtime, row: JobRow, listener: Listener) -> JobRow:
        ledger, log = self._ledger, job_logs.log_file(self._ledger, row.id)
        while True:
            offset = log.stat().st_size
            news = runtime.control.call(calls.LookAtJob(row.id, offset))
            if news is None:
                return self._never_began(row)
            record = news.record
            job_logs.write_at(log, offset, news.text)
            if not news.text or log.stat().st_size >= record.log_size:
                break
        if record.status in ACTIVE:
            runtime.note_work()
            if news.warnings:
                runtime.watch(listener)
            if (record.status, record.trials) != (row.status, row.trials):
                return ledger.advance(
                    row, status=record.status, trials=record.trials, submitted=True
                )
            return ledger.reread(row)
        runtime.warn(news.warnings, listener)
        if record.checkpoint and runtime.allocation.store:
            ledger.remember(runtime.allocation.store, [record.checkpoint])
        return job_logs.settle(self._ledger, row, record)

    def _never_began(self, row: JobRow) -> JobRow:
        detail = "Its client went away before it began."
        return self._ledger.advance(row, status="interrupted", detail=detail, owes_files=False)

    def _stop_runtime(self, row: JobRow, listener: Listener) -> None:
        allocation = self._ledger.get(Allocation, row.allocation)
        with self._ledger.lock(f"job.{row.id}"):
            if not self._ledger.reread(row).stop_after:
                return
            try:
                if row.kind == "compute":
                    self._stopping.stop(row.runtime, True, listener)
                elif allocation and allocation.state == State.ACTIVE:
                    spared = self._stopping.stop_implicitly(allocation, listener, row).spared
                    self._ledger.update(row, **detailed(row.detail, *row.remedies, spared))
            except ColabPersistError as error:
                listener(Notice(str(error), warning=True))
                detail = detailed(row.detail, "Its runtime was not stopped.", error)
                self._ledger.update(row, troubles=(*row.troubles, "not_stopped"), **detail)
            self._ledger.update(row, stop_after=False)
