"""Durable saves, and the releases that only they permit."""

import sys
from dataclasses import dataclass

from colab_persist_ext.advice import Advice, remedy
from colab_persist_ext.base.logs import logged
from colab_persist_ext.checkpoints import Checkpoint, Repository
from colab_persist_ext.errors import (
    ColabPersistError,
    ProviderError,
    RuntimeBusyError,
    RuntimeLostError,
    RuntimeUnreachableError,
)
from colab_persist_ext.events import Listener, Notice, Progress, Receipt, format_date
from colab_persist_ext.manager import receipts
from colab_persist_ext.manager.connection.runtime import Runtime
from colab_persist_ext.manager.connection.stores import Stores
from colab_persist_ext.manager.ledger import job_logs
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.ledger.job_states import JobState
from colab_persist_ext.manager.ledger.rows import Allocation, JobRow, KnownFiles
from colab_persist_ext.manager.ledger.spending import cost_of
from colab_persist_ext.manager.ledger.states import LIVE, Change, State
from colab_persist_ext.manager.lifecycle.machines import Machines
from colab_persist_ext.manager.lifecycle.runtimes import Runtimes, Target
from colab_persist_ext.manager.results import StopResult
from colab_persist_ext.protocol import calls
from colab_persist_ext.protocol.layout import RUNNING_CELLS
from colab_persist_ext.stores import storage_type

_DISCARD_PATIENCE_SECONDS = 5


@dataclass
class Stopping:
    _ledger: Ledger
    _machines: Machines
    _stores: Stores
    _runtimes: Runtimes

    def save(self, name: str, message: str, listener: Listener) -> tuple[Checkpoint, ...]:
        def save(runtime: Runtime) -> tuple[Checkpoint, ...]:
            checkpoints = self._save(runtime, calls.Save(message), listener)
            runtime.drive.note_flush()
            return checkpoints

        return self._runtimes.with_runtime(Target(name), save, listener)

    def stop(self, name: str, discard: bool, listener: Listener) -> StopResult:
        self._ledger.note_stop(name)  # A client that waits for hardware then lets go of the lock.
        with self._ledger.name_lock(name):
            unsettled = [
                row for row in self._ledger.allocations(name=name) if row.state != State.ACTIVE
            ]
            for row in unsettled:
                self._ledger.apply(row, Change.ABANDON)
            try:
                self._machines.reconcile(listener, held=name)
            finally:
                self._machines.watch_for_late_grants(listener)
        if allocation := self._ledger.running(name):
            return self._stop(allocation, discard, listener)
        if not unsettled:
            others = [repr(row.name) for row in self._ledger.allocations(LIVE)]
            still_up = f" Still up: {', '.join(others)}." if others else ""
            listener(Receipt("cleanup", f"Runtime {name!r} is not running.{still_up}"))
            earlier = (
                row.cleanup for row in self._ledger.select(Allocation, name=name) if row.endpoint
            )
            return StopResult(name, next(earlier, "not_allocated"))
        cleanups = {self._ledger.reread(row).cleanup for row in unsettled}
        worst = min(cleanups, key=["unverified", "pending", "verified", "not_allocated"].index)
        return StopResult(name, worst)

    def stop_implicitly(
        self, allocation: Allocation, listener: Listener, job: JobRow | None = None
    ) -> StopResult:
        """Stop a runtime after work with `--stop`, unless the runtime finds that it is in use."""
        try:
            if (objection := self._objection(allocation, job)) is None:
                return self._stop(self._ledger.reread(allocation), False, listener)
        except RuntimeBusyError as error:
            objection = str(error)
        spared = Advice(f"Runtime {allocation.name!r} stays up.", objection, kind="spared")
        listener(Notice(spared))
        return StopResult(allocation.name, "pending", spared=spared)

    def leave(self, name: str) -> None:
        """Hand saving and release to the runtime. It takes one round trip."""
        allocation = self._ledger.running(name)
        if allocation and allocation.state == State.ACTIVE:
            self._ledger.leave(allocation)
            if not self._ledger.has_other_users(allocation):
                self._runtimes.reach(allocation).control.call(calls.Leave(self._ledger.client))

    def stop_after_failure(self, allocation: Allocation, listener: Listener) -> None:
        """Like `stop_implicitly`, but it only warns, so that the work's own error is raised."""
        try:
            self.stop_implicitly(allocation, listener)
        except ColabPersistError as error:
            listener(Notice(str(error), warning=True))

    def _objection(self, allocation: Allocation, job: JobRow | None) -> str | None:
        others_alive = self._ledger.has_other_users(allocation, job.client if job else "")
        try:
            question = calls.JudgeStop(job.id if job else None, others_alive)
            return self._runtimes.reach(allocation).control.call(question)
        except RuntimeLostError:
            return None
        except RuntimeUnreachableError as error:
            raise RuntimeUnreachableError(error, _may_be_up(allocation)) from None

    def _stop(self, allocation: Allocation, discard: bool, listener: Listener) -> StopResult:
        checkpoints = tuple[Checkpoint, ...]()
        allocation = self._ledger.apply(allocation, Change.GIVE_BACK_UNUSED)
        try:
            if allocation.state == State.ACTIVE and discard:
                self._refuse_if_busy(allocation)
                self._machines.notifier.withdraw_alarm(allocation)
            elif allocation.state == State.ACTIVE:
                checkpoints = self._seal(self._runtimes.connect(allocation), listener)
        except RuntimeLostError:
            if self._ledger.reread(allocation).state == State.ACTIVE:
                return self._stop(allocation, discard, listener)  # It is listed again, unsaved.
            checkpoints, text = self._find_last_save(allocation)
            gone = self._ledger.reread(allocation).cleanup == "verified"
            cost = f" {cost_of(self._ledger, allocation)}" if self._machines.provider.bills else ""
            listener(Receipt("cleanup", f"{text} Cleanup verified.{cost}" if gone else text))
        with self._ledger.name_lock(allocation.name):
            cleanup = self._machines.release(allocation, listener)
        self._runtimes.forget_closed()
        return StopResult(allocation.name, cleanup, checkpoints)

    def _find_last_save(self, allocation: Allocation) -> tuple[tuple[Checkpoint, ...], str]:
        """A runtime that is gone may have saved: by itself, or for a stop whose link broke."""
        gone, store = f"Runtime {allocation.name!r} was already gone.", allocation.store
        if not (store and allocation.projects):
            return (), gone
        with logged(ColabPersistError):
            if direct := self._stores.direct(store):
                listings = (Repository(direct, name).listing() for name in allocation.projects)
                newest = [
                    storage_type(store).stamp(c)
                    for found in listings
                    for c in found.checkpoints[:1]
                ]
                self._ledger.remember(store, newest)
                lines = [
                    f"The newest checkpoint of {c.project!r} is {c.snapshot} ({c.kind}), saved "
                    f"at {format_date(c.created_at)}."
                    for c in newest
                ]
                last = (c for c in newest if c.kind == "final")
                ours = tuple(c for c in last if c.created_at > allocation.requested_at)
                return ours, " ".join([gone, *(lines or ["It left no checkpoint."])])
        return (), f"{gone} Whether it saved first is unknown until the next cell reads the store."

    def _refuse_if_busy(self, allocation: Allocation) -> None:
        """A runtime that cannot be asked can still be discarded: that is the way out."""
        with logged(RuntimeUnreachableError, ProviderError):
            runtime = self._runtimes.connect(allocation)
            report = runtime.control.report(_DISCARD_PATIENCE_SECONDS)
            # The report lags by up to a second behind a cell that begins.
            if report.activities or runtime.server.file_sizes(f"content/{RUNNING_CELLS}"):
                runtime.boot()
                runtime.control.call(calls.CheckIdle("stop"))

    def _seal(self, runtime: Runtime, listener: Listener) -> tuple[Checkpoint, ...]:
        runtime.boot()
        try:
            return runtime.retry(lambda: self._save(runtime, calls.Seal(""), listener), listener)
        except (RuntimeBusyError, RuntimeLostError):
            raise
        except KeyboardInterrupt:
            listener(Notice(_may_be_up(runtime.allocation), warning=True))
            raise
        except RuntimeUnreachableError as error:
            raise RuntimeUnreachableError(error, _may_be_up(runtime.allocation)) from None
        except ColabPersistError as error:
            name = runtime.allocation.name
            raise type(error)(
                error,
                f"Runtime {name!r} stays up, as its work is unsaved. Fix that, and stop it again.",
                remedy("Or rescue files with {},", "get", runtime=name),
                remedy("and then use {}.", "stop", runtime=name, discard=True),
            ) from None

    def _save(
        self, runtime: Runtime, request: calls.Save | calls.Seal, listener: Listener
    ) -> tuple[Checkpoint, ...]:
        listener(Progress("checkpoint", "Looking for changes"))
        with runtime.control.interrupting_variables(listener):
            saves = runtime.control.call(request, listener)
        checkpoints = tuple(save.checkpoint for save in saves)
        if store := runtime.allocation.store:
            self._ledger.remember(store, checkpoints)
            for save in saves:
                if save.listing:
                    id = f"{store}/{save.checkpoint.project}"
                    self._ledger.put(KnownFiles(id, save.checkpoint, save.listing))
        for event in receipts.saved(saves):
            listener(event)
        self._confirm_jobs(runtime)
        return checkpoints

    def _confirm_jobs(self, runtime: Runtime) -> None:
        """A job whose own save failed is in the checkpoint that has just been made."""
        for row in self._ledger.select(JobRow, allocation=runtime.allocation.id):
            if row.state == JobState.UNCONFIRMED:
                with logged(ColabPersistError):
                    if news := runtime.control.call(calls.LookAtJob(row.id, sys.maxsize)):
                        job_logs.settle(self._ledger, row, news.record)


def _may_be_up(allocation: Allocation) -> Advice:
    return Advice(
        f"Runtime {allocation.name!r} may still be up, and whether its last save was made "
        "is unknown.",
        remedy("Run {} again.", "stop", runtime=allocation.name),
        kind="may_be_up",
    )
