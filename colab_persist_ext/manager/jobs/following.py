"""Learns how jobs stand, follows them and cancels them, from any process."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from colab_persist_ext.advice import Advice, remedy
from colab_persist_ext.base.backoff import Backoff
from colab_persist_ext.base.logs import logged
from colab_persist_ext.base.waits import wait_until
from colab_persist_ext.errors import (
    ColabPersistError,
    InvalidRequestError,
    ProviderError,
    RuntimeLostError,
    RuntimeUnreachableError,
)
from colab_persist_ext.events import Listener, Notice, Output, format_names, ignore, notice, warning
from colab_persist_ext.manager.connection.runtime import Runtime
from colab_persist_ext.manager.jobs.endings import Endings
from colab_persist_ext.manager.ledger import job_logs, tries
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.ledger.job_states import JobChange, JobState
from colab_persist_ext.manager.ledger.rows import Allocation, JobRow
from colab_persist_ext.manager.ledger.states import LIVE, State
from colab_persist_ext.manager.lifecycle.machines import Machines
from colab_persist_ext.manager.lifecycle.runtimes import Runtimes
from colab_persist_ext.manager.lifecycle.stopping import Stopping
from colab_persist_ext.manager.transfers.deliveries import deliver
from colab_persist_ext.manager.transfers.reading import Reading
from colab_persist_ext.protocol import calls
from colab_persist_ext.protocol.records import ACTIVE

_OUTAGE = Backoff(1, 5, seconds=600)


@dataclass
class JobFollower:
    _ledger: Ledger
    _machines: Machines
    _runtimes: Runtimes
    _stopping: Stopping
    _reading: Reading
    _endings: Endings

    def find(self, id: str) -> JobRow:
        """`id` may also be the start of an id, or `last`."""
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
        return [row for age, row in enumerate(rows) if age < most or row.is_active]

    def catch_up(self, rows: list[JobRow] | None = None) -> None:
        """Follow each queue to the cell whose turn it is: the later ones have no row until then."""
        if rows is None:
            unsettled = self._ledger.select(JobRow, status=(*ACTIVE, "unknown"))
            rows = [row for row in unsettled if row.next]
        while rows:
            successors = (self._ledger.get(JobRow, self.peek(row).next) for row in rows)
            rows = [row for row in successors if row]

    def peek(self, row: JobRow) -> JobRow:
        """Like `refresh`, but what cannot be learned now stays as it was last known."""
        with logged(ColabPersistError):
            return self.refresh(row, fetch=row.stop_after)
        return row

    def refresh(self, row: JobRow, listener: Listener = ignore, fetch: bool = True) -> JobRow:
        """Bring a job up to date, and stop its runtime if it has ended and was to do so."""
        return self._close(self.learn(row, listener), listener, fetch)

    def follow(self, row: JobRow, listener: Listener, show: bool = True) -> JobRow:
        """Wait for a job's end. Its log is shown from where the last follower left off."""
        pause, seen_at, position = 0.05, -math.inf, row.shown
        log = job_logs.log_file(self._ledger, row.id)
        while True:
            before, asked_at = log.stat().st_size, time.time()
            row = self._learn_patiently(row, seen_at, listener)
            if show:
                position = self._show(row, position, listener)
            if not row.is_active:
                break
            pause, seen_at = 0.1 if log.stat().st_size > before else min(pause * 1.5, 1), asked_at
            time.sleep(pause)
        return self.finish(row, listener)

    def follow_all_tries(self, row: JobRow, listener: Listener, show: bool = True) -> JobRow:
        """Like `follow`, and on through the retries that others make. Returns the last try."""
        while True:
            # While it has the lock, the watcher leaves the job's end to us. A sweep's lock covers
            # the jobs on its other runtimes too, which nobody would then follow.
            lock = self._ledger.work_lock(row.chain or row.id)
            with nullcontext() if row.sweep else lock.if_free():
                row = self.follow(row, listener, show)
            self._await_retry(row)
            if (later := tries.successor(self._ledger, row)) is None:
                return self._ledger.reread(row)
            listener(notice("went_on", f"Job {row.id} was cut off, and goes on as {later.id}."))
            row = later

    def finish(self, row: JobRow, listener: Listener) -> JobRow:
        """Do all that is owed to a job that has ended."""
        if "not_saved" in row.troubles and not row.stop_after and self._active_allocation(row):
            with logged(ColabPersistError):  # Its save may have lacked only a client's new token.
                self._stopping.save(row.runtime, "after a job", listener)
        return self._close(row, listener)

    def cancel(self, id: str, listener: Listener) -> JobRow | None:
        """Returns `None` for a foreground cell, which can be cancelled but is no job."""
        known = self._ledger.get(JobRow, id)
        may_be_cell = known is None or (known.role == "watched" and known.is_active)
        if may_be_cell and self._cancel_cell(id):
            return None
        row = self._ledger.change(self._last_try(self.find(id)), JobChange.CANCEL_UNSENT)
        if job_logs.cleanup(self._ledger, row) == "unverified":
            self._machines.verify_again(listener)
        while (row := self.refresh(row, listener)).is_active:
            if row.is_on_its_way:
                self._await_arrival(row)
            elif allocation := self._active_allocation(row):
                with logged(RuntimeLostError):
                    self._runtimes.reach(allocation).control.call(
                        calls.StopJob(row.id, "cancelled")
                    )
                time.sleep(0.05)
        return row

    def fetch_files(self, row: JobRow, listener: Listener) -> tuple[str, ...]:
        """Fetch from the runtime that has the project, or else from the job's last checkpoint."""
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

    def _last_try(self, row: JobRow) -> JobRow:
        """See that no try follows, and return the newest."""
        is_due = any(tries.awaits_retry(self._ledger, each) for each in tries.of(self._ledger, row))
        tries.call_off(self._ledger, tries.of(self._ledger, row))
        if is_due:
            if self._ledger.running(row.runtime) is None:
                self._ledger.note_stop(row.runtime)  # That ends a wait for hardware.
            self._wait_for(
                lambda: self._is_unattended(row) or any(self._active_tries(row)),
                f"the retry of job {row.id} to end",
            )
            tries.call_off(self._ledger, tries.of(self._ledger, row))
        return tries.successor(self._ledger, row) or row

    def _active_tries(self, row: JobRow) -> list[JobRow]:
        return [each for each in tries.of(self._ledger, row) if each.is_active]

    def _is_unattended(self, row: JobRow) -> bool:
        with self._ledger.work_lock(row.chain).if_free() as is_free:
            return is_free

    def _await_retry(self, row: JobRow) -> None:
        def is_settled() -> bool:
            if not tries.awaits_retry(self._ledger, self._ledger.reread(row)):
                return True
            return self._is_unattended(row) and not handover.is_watched(row.runtime)

        if not tries.awaits_retry(self._ledger, row):
            return
        (handover := self._machines.handover).revive()  # It may have been killed meanwhile.
        self._wait_for(is_settled, f"a new runtime for job {row.id}")

    @staticmethod
    def _wait_for(condition: Callable[[], bool], what: str) -> None:
        def holds(seconds: float) -> bool:
            return any(condition() for _ in Backoff(0.05, 0.2, seconds).attempts())

        wait_until(holds, lambda: what)

    def _close(self, row: JobRow, listener: Listener, fetch: bool = True) -> JobRow:
        """Do what a job that is over still owes: fetch its files, and stop its runtime."""
        fetch = fetch and not tries.awaits_retry(self._ledger, row)  # Its successor brings them.
        if not row.is_active and ((fetch and row.owes_files) or row.stop_after):
            with self._ledger.job_lock(row.id):
                if fetch and self._ledger.reread(row).owes_files:
                    self._bring_files(row, listener)
                if self._ledger.reread(row).stop_after:
                    self._stop_runtime(row, listener)
        return self._ledger.reread(row)

    def _bring_files(self, row: JobRow, listener: Listener) -> None:
        try:
            self._ledger.change(row, JobChange.CLOSE_FILES, files=self.fetch_files(row, listener))
        except ColabPersistError as error:
            text = f"The files of job {row.id} are not here yet."
            step = remedy("Then {} fetches them.", "job", id=row.id)
            listener(warning("not_fetched", text, error, step))

    def _await_arrival(self, row: JobRow) -> None:
        self._wait_for(
            lambda: not self._ledger.reread(row).is_on_its_way, f"job {row.id} to reach its runtime"
        )

    def _cancel_cell(self, id: str) -> bool:
        for allocation in self._ledger.allocations((State.ACTIVE,)):
            with logged(RuntimeLostError, InvalidRequestError):
                self._runtimes.reach(allocation).control.call(calls.StopJob(id, "cancelled"))
                return True
        return False

    def _show(self, row: JobRow, position: int, listener: Listener) -> int:
        """Each follower keeps its own position, or two at once would take lines from each other."""
        ledger, log = self._ledger, job_logs.log_file(self._ledger, row.id)
        while (page := job_logs.page(log, position)).text:
            position = page.end
            with ledger.transaction():  # First, since the reader may interrupt as it sees the text.
                ledger.update(row, shown=max(position, ledger.reread(row).shown))
            listener(Output("stream", {"name": "stdout", "text": page.text}))
        return position

    def _active_allocation(self, row: JobRow) -> Allocation | None:
        allocation = self._ledger.get(Allocation, row.allocation)
        return allocation if allocation and allocation.state == State.ACTIVE else None

    def _learn_patiently(self, row: JobRow, seen_at: float, listener: Listener) -> JobRow:
        """A job outlives an outage, so its follower does too."""
        outages, has_told = (RuntimeUnreachableError, ProviderError), False

        def learn() -> JobRow:
            nonlocal has_told
            try:
                return self.learn(row, listener, seen_at)
            except outages as error:
                if not has_told:
                    listener(warning("outage", error, f"Still following job {row.id}."))
                has_told = True
                raise

        return _OUTAGE.retry(learn, outages, "the job's runtime")

    def learn(self, row: JobRow, listener: Listener, seen_at: float = -math.inf) -> JobRow:
        """Find out how a job stands. `seen_at` is when the caller last saw it run."""
        row = self._ledger.reread(row)
        if row.state >= JobState.UNCONFIRMED or row.is_on_its_way:
            return row
        if row.state == JobState.WAITING:
            return self._never_began(row)
        try:
            if allocation := self._active_allocation(row):
                return self._read_from_runtime(self._runtimes.reach(allocation), row, listener)
        except RuntimeLostError:
            self._runtimes.forget_closed()
        if record := self._endings.after_loss(row, seen_at):
            return job_logs.settle(self._ledger, row, record)
        detail = "Its runtime is gone. The project's next use reads its record from the checkpoint."
        if row.kind == "compute":
            detail = "Its runtime went away before its result was read."
        return self._ledger.change(row, JobChange.LOSE_SIGHT, detail=detail)

    def _read_from_runtime(self, runtime: Runtime, row: JobRow, listener: Listener) -> JobRow:
        ledger, log = self._ledger, job_logs.log_file(self._ledger, row.id)
        while True:
            offset = log.stat().st_size
            news = runtime.control.call(calls.LookAtJob(row.id, offset))
            if news is None:
                return self._never_began(row)
            record = news.record
            job_logs.write_at(log, offset, news.text)
            job_logs.keep_course(ledger, row.id, record.course)
            if not news.text or log.stat().st_size >= record.log_size:
                break
        if record.status in ACTIVE:
            runtime.note_work()
            ledger.note_alive(row.allocation, time.time())
            if news.warnings:
                runtime.watch(listener)
            if (record.status, record.trials) != (row.status, row.trials):
                seen = JobChange.SEE_RUNNING if record.status == "running" else JobChange.SEE_QUEUED
                return ledger.change(row, seen, trials=record.trials)
            return ledger.reread(row)
        runtime.warn(news.warnings, listener)
        if record.checkpoint and runtime.allocation.store:
            ledger.remember(runtime.allocation.store, [record.checkpoint])
        return job_logs.settle(self._ledger, row, record)

    def _never_began(self, row: JobRow) -> JobRow:
        detail = "The notebook or command that sent it ended before it began."
        return self._ledger.change(row, JobChange.NEVER_ARRIVE, detail=detail)

    def _stop_runtime(self, row: JobRow, listener: Listener) -> None:
        outcome: dict[str, Any] = {}
        try:
            if row.kind == "compute":
                self._stopping.stop(row.runtime, True, listener)
            elif allocation := self._active_allocation(row):
                spared = self._stopping.stop_implicitly(allocation, listener, row).spared
                outcome["why_still_up"] = spared or ""
        except ColabPersistError as error:
            listener(Notice(str(error), warning=True))
            outcome["why_still_up"] = Advice("Its runtime was not stopped.", error)
            outcome["troubles"] = (*row.troubles, "not_stopped")
        self._ledger.change(row, JobChange.CLOSE_RUNTIME, **outcome)
