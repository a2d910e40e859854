"""Did the work end before its runtime went away? The one answer, and what `--retries` does with it.

Only a checkpoint can say for sure. Where none can be read, work that was seen to run a moment
before the loss counts as cut off, and any other is unknown.
"""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TypeVar

from colab_persist_ext.advice import Advice
from colab_persist_ext.base import logs
from colab_persist_ext.base.logs import logged
from colab_persist_ext.checkpoints import Repository
from colab_persist_ext.errors import (
    AllocationRefusedError,
    ColabPersistError,
    InvalidRequestError,
    ProviderError,
    RuntimeUnreachableError,
)
from colab_persist_ext.events import Listener, notice
from colab_persist_ext.manager import receipts
from colab_persist_ext.manager.connection.runtime import Runtime
from colab_persist_ext.manager.connection.stores import Stores
from colab_persist_ext.manager.ledger import tries
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.ledger.job_logs import keep_course, recipe_file
from colab_persist_ext.manager.ledger.notifier import Notifier
from colab_persist_ext.manager.ledger.rows import Allocation, JobRow
from colab_persist_ext.manager.ledger.states import LIVE, State
from colab_persist_ext.manager.lifecycle.runtimes import CutOffError, Runtimes
from colab_persist_ext.manager.lifecycle.stopping import Stopping
from colab_persist_ext.manager.lifecycle.workspaces import Workspaces
from colab_persist_ext.manager.settings import Settings
from colab_persist_ext.manager.transfers.work import Work
from colab_persist_ext.protocol import calls
from colab_persist_ext.protocol.courses import read_stored_course
from colab_persist_ext.protocol.job_files import cut_off, read_stored_job, unrecorded
from colab_persist_ext.protocol.records import FOLLOWER_SECONDS, JobRecord

T = TypeVar("T")
_JUST_SEEN_SECONDS = 30
_FROM_FIRST_LINE = "It starts again at its first line: no loop in resumable() had saved its place."
_RETRYING = "The runtime went away. Getting a new one, to go on from the last checkpoint."


@dataclass
class Endings:
    _settings: Settings
    _ledger: Ledger
    _stores: Stores
    _runtimes: Runtimes
    _workspaces: Workspaces
    _stopping: Stopping
    _notifier: Notifier

    def after_loss(self, row: JobRow, seen_running_at: float) -> JobRecord | None:
        """How a job or a cell ended whose runtime is gone. `None` if that is unknown."""
        if (allocation := self._ledger.get(Allocation, row.allocation)) is None:
            return None
        self._ledger.note_alive(allocation.id, seen_running_at)
        record = self._stored_record(allocation, row)
        # A runtime that went any later may have finished, saved and released itself unseen.
        soonest = FOLLOWER_SECONDS if row.stop_after else _JUST_SEEN_SECONDS
        was_just_seen = time.time() < seen_running_at + min(soonest, self._settings.idle_seconds)
        if record is None and allocation.state == State.LOST and was_just_seen:
            record = cut_off(JobRecord(row.id, row.project, "running"))
        if record and "reclaimed" in record.troubles and allocation.state == State.LOST:
            keep_course(self._ledger, row.id, record.course)
            self._notifier.tell_of_loss(row, allocation)
        return record

    @contextmanager
    def in_charge(self, chain: str) -> Iterator[None]:
        """Follow and retry the work of `chain`. The watcher leaves it alone meanwhile."""
        with self._ledger.work_lock(chain), self.giving_up_on_failure(chain):
            yield

    @contextmanager
    def giving_up_on_failure(self, chain: str) -> Iterator[None]:
        """A retry that fails is the last, unless an outage stopped it before it cost a rental."""
        try:
            yield
        except BaseException as error:
            is_outage = isinstance(error, ProviderError | RuntimeUnreachableError)
            may_pass = is_outage and not isinstance(error, AllocationRefusedError)
            rows = self._ledger.select(JobRow, chain=chain)
            if isinstance(error, KeyboardInterrupt) and rows and rows[0].role == "watched":
                tries.call_off(self._ledger, rows[:1])  # The cell may be slow to heed it.
            for row in map(self._ledger.reread, rows):
                if tries.awaits_retry(self._ledger, row) and (
                    not may_pass or self._has_cost_a_rental(row)
                ):
                    why = logs.hidden.mask(Advice(error).cause) or "It was interrupted."
                    self._ledger.update(row, retries=0, retry_failure=why)
                    if isinstance(error, Exception):
                        self._notifier.tell_of_failed_retry(row, error)
            raise

    def with_retries(
        self,
        work: Work,
        attempt: Callable[[str, bool], T],
        already_ended: Callable[[JobRecord, Runtime], T] | None,
        listener: Listener,
    ) -> T:
        """Make `attempt` again each time it raises `CutOffError`, `work.retries` times at most.

        It gets the id of the try before, if any, and whether it is the last. Before each retry, the
        new runtime reads the checkpoint. If the work had ended, `already_ended` gives the result.
        """
        asked_for = "" if work.is_retry else work.resumes
        while True:
            if (lost := work.resumes) != asked_for:
                listener(notice("retrying", _RETRYING))
            if lost and already_ended:
                record, runtime = self._read_on_new_runtime(work, lost, lost != asked_for, listener)
                if record and _is_final(record, was_asked_for=lost == asked_for):
                    listener(notice("already_ended", "The work had ended, so it is not run again."))
                    return already_ended(record, runtime)
                if not any(id.startswith(lost) for id in runtime.prepared[work.project].standings):
                    listener(notice("from_first_line", _FROM_FIRST_LINE))
            if lost != asked_for and (row := self._ledger.get(JobRow, lost)):
                self._announce_retry(row)
            try:
                result = attempt(lost, not work.retries_left)
                self._note_run_again(lost)
                return result
            except CutOffError as error:
                if error.work:  # Else it was a cell before this one that was cut off.
                    self._note_run_again(lost)
                row = self._ledger.get(JobRow, error.work)
                if not work.retries_left or (row and tries.was_stopped(self._ledger, row)):
                    raise
                work.resumes, work.retries_left = error.work or lost, work.retries_left - 1

    def has_work_of(self, id: str, work: Work, listener: Listener) -> bool:
        """Whether the checkpoint that `work` is to go on from holds all of an earlier cell."""
        record, _ = self._read_on_new_runtime(work, id, work.is_retry, listener)
        return record is not None and record.status == "completed"

    def may_be_reclaimed(self, row: JobRow) -> bool:
        return row.may_be_reclaimed and not tries.was_stopped(self._ledger, row)

    def _announce_retry(self, lost: JobRow) -> None:
        self._notifier.tell_of_retry(lost)
        if self._settings.notify and (successor := self._ledger.running(lost.runtime)):
            with logged(ColabPersistError):
                request = calls.ExpectRetry(lost.project, self._notifier.units_of(lost) or 0)
                self._runtimes.reach(successor).control.call(request)

    def _has_cost_a_rental(self, row: JobRow) -> bool:
        """Whether a runtime has come and gone under its name since it was cut off."""
        later = self._ledger.select(Allocation, name=row.runtime)
        since = itertools.takewhile(lambda each: each.id != row.allocation, later)
        return any(each.endpoint and each.state not in LIVE for each in since)

    def _note_run_again(self, id: str) -> None:
        if id and (row := self._ledger.get(JobRow, id)):
            self._ledger.update(row, was_run_again=True)
            recipe_file(self._ledger, id).unlink(missing_ok=True)

    def _read_on_new_runtime(
        self, work: Work, id: str, is_retry: bool, listener: Listener
    ) -> tuple[JobRecord | None, Runtime]:
        used: list[Runtime] = []

        def read(runtime: Runtime) -> tuple[JobRecord | None, Runtime]:
            used.append(runtime)
            work.lend_secrets(runtime)
            self._workspaces.prepare(
                runtime, work.project, briefly, work.target.kernel, work.in_content
            )
            if is_retry and (row := self._ledger.get(JobRow, work.resumes)) and not row.retries:
                raise InvalidRequestError(f"Job {row.id} was cancelled, so it does not go on.")
            return runtime.control.call(calls.StoredJob(work.project, id)), runtime

        try:
            with receipts.in_one_line(listener, is_retry) as briefly:
                return self._runtimes.with_runtime(work.target, read, briefly)
        except BaseException:
            if work.stop and used:
                self._stopping.stop_after_failure(used[-1].allocation, listener)
            raise

    def _stored_record(self, allocation: Allocation, row: JobRow) -> JobRecord | None:
        """From the store itself, or through another runtime that has it mounted."""
        if allocation.store is None:
            return None
        with logged(ColabPersistError):
            if store := self._stores.direct(allocation.store):
                record = read_stored_job(repository := Repository(store, row.project), row.id)
                if record and record.checkpoint:
                    return replace(record, checkpoint=allocation.storage.stamp(record.checkpoint))
                for newest in repository.listing().checkpoints[:1]:  # A running cell has no record.
                    course = read_stored_course(repository, newest.snapshot, row.id)
                    keep_course(self._ledger, row.id, course)
                    self._ledger.note_alive(allocation.id, newest.created_at)
                return unrecorded(row.id, row.project)
            for other in self._ledger.allocations((State.ACTIVE,), store=allocation.store):
                return self._runtimes.reach(other).control.call(
                    calls.StoredJob(row.project, row.id)
                )
        return None


def _is_final(record: JobRecord, was_asked_for: bool) -> bool:
    """A retry repeats only what a reclaim cut off, and a resume all that did not complete."""
    return record.status == "completed" or not (was_asked_for or "reclaimed" in record.troubles)
