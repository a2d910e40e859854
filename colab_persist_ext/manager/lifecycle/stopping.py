"""Durable saves, and the releases that only they permit."""

from contextlib import suppress

from colab_persist_ext.checkpoints import Checkpoint, Repository
from colab_persist_ext.errors import (
    ColabPersistError,
    ProviderError,
    RuntimeBusyError,
    RuntimeLostError,
    RuntimeUnreachableError,
)
from colab_persist_ext.events import Listener, Notice, Progress, Receipt
from colab_persist_ext.manager import receipts
from colab_persist_ext.manager.connection.runtime import Runtime
from colab_persist_ext.manager.connection.stores import Stores, stamped
from colab_persist_ext.manager.context import ClientContext
from colab_persist_ext.manager.ledger.database import Allocation
from colab_persist_ext.manager.lifecycle.machines import reconcile, watch_for_late_grants
from colab_persist_ext.manager.lifecycle.runtimes import Runtimes, Target
from colab_persist_ext.manager.release import cleanup_of, release
from colab_persist_ext.manager.results import StopResult
from colab_persist_ext.protocol import wire
from colab_persist_ext.protocol.layout import RUNNING_CELLS
from colab_persist_ext.protocol.records import ProjectSave

_DISCARD_PATIENCE_SECONDS = 5


class Stopping:
    def __init__(self, context: ClientContext, runtimes: Runtimes, stores: Stores) -> None:
        self._stores = stores
        self._context = context
        self._runtimes = runtimes

    def save(self, name: str, message: str, listener: Listener) -> tuple[Checkpoint, ...]:
        def save(runtime: Runtime) -> tuple[Checkpoint, ...]:
            return self._save(runtime, "save", message, listener)

        return self._runtimes.with_runtime(Target(name), save, listener)

    def stop(self, name: str, discard: bool, listener: Listener) -> StopResult:
        context = self._context
        with context.lock(name):
            unsettled = [row for row in context.allocations(name=name) if row.state != "active"]
            for row in unsettled:
                context.ledger.move(row, ("requested",), state="abandoned")
            try:
                reconcile(context, listener, held=name)
            finally:
                watch_for_late_grants(context, listener)
        if allocation := context.running(name):
            return self._stop(allocation, discard, listener)
        if not unsettled:
            others = [repr(row.name) for row in context.allocations(("granted", "active"))]
            still_up = f" Still up: {', '.join(others)}." if others else ""
            listener(Receipt("cleanup", f"Runtime {name!r} is not running.{still_up}"))
            return StopResult(name, cleanup_of(context.latest(name)))
        cleanups = {cleanup_of(context.ledger.reread(row)) for row in unsettled}
        worst = min(cleanups, key=["unverified", "pending", "verified", "not_allocated"].index)
        return StopResult(name, worst)

    def stop_implicitly(
        self, allocation: Allocation, listener: Listener, on_behalf_of: str = ""
    ) -> StopResult:
        reason = "Another client is using it."
        if not self._context.has_other_users(allocation, on_behalf_of):
            try:
                return self._stop(self._context.ledger.reread(allocation), False, listener)
            except RuntimeBusyError as error:
                reason = str(error)
        spared = f"Runtime {allocation.name!r} stays up. {reason}"
        listener(Notice(spared))
        return StopResult(allocation.name, "pending", spared=spared)

    def stop_after_failure(self, allocation: Allocation, listener: Listener) -> None:
        """For work that was to stop its runtime, and whose own failure comes first."""
        try:
            self.stop_implicitly(allocation, listener)
        except ColabPersistError as error:
            listener(Notice(str(error), warning=True))

    def _stop(self, allocation: Allocation, discard: bool, listener: Listener) -> StopResult:
        context, checkpoints = self._context, tuple[Checkpoint, ...]()
        allocation = context.ledger.move(allocation, ("granted",), state="releasing")
        try:
            if allocation.state == "active" and discard:
                self._refuse_if_busy(allocation)
            elif allocation.state == "active":
                checkpoints = self._seal(self._runtimes.connect(allocation), listener)
        except RuntimeLostError:
            if context.ledger.reread(allocation).state == "active":
                return self._stop(allocation, discard, listener)  # It is listed again, unsaved.
            checkpoints, text = self._find_last_save(allocation)
            gone = cleanup_of(context.ledger.reread(allocation)) == "verified"
            listener(Receipt("cleanup", f"{text} Cleanup verified." if gone else text))
        with context.lock(allocation.name):
            cleanup = release(context, allocation, listener)
        self._runtimes.forget_closed()
        return StopResult(allocation.name, cleanup, checkpoints)

    def _find_last_save(self, allocation: Allocation) -> tuple[tuple[Checkpoint, ...], str]:
        """A runtime that is gone may have saved: by itself, or for a stop whose link broke."""
        gone, store = f"Runtime {allocation.name!r} was already gone.", allocation.store
        if not (store and allocation.projects):
            return (), gone
        with suppress(ColabPersistError):
            if direct := self._stores.direct(store):
                listings = (Repository(direct, name).listing() for name in allocation.projects)
                newest = [stamped(store, c) for found in listings for c in found.checkpoints[:1]]
                self._context.ledger.remember(store, newest)
                lines = [
                    f"The newest checkpoint of {c.project!r} is {c.snapshot} ({c.kind}), saved "
                    f"{receipts.age(c)}."
                    for c in newest
                ]
                last = (c for c in newest if c.kind == "final")
                ours = tuple(c for c in last if c.created_at > allocation.requested_at)
                return ours, " ".join([gone, *(lines or ["It left no checkpoint."])])
        return (), f"{gone} Whether it saved first is unknown until the next cell reads the store."

    def _refuse_if_busy(self, allocation: Allocation) -> None:
        """A runtime that cannot be asked can still be discarded: that is the way out."""
        with suppress(RuntimeUnreachableError, ProviderError):
            runtime = self._runtimes.connect(allocation)
            report = runtime.control.report(_DISCARD_PATIENCE_SECONDS)
            # The report lags by up to a second behind a cell that begins.
            if report.activities or runtime.server.file_sizes(f"content/{RUNNING_CELLS}"):
                runtime.boot()
                runtime.control.call("check_idle", action="stop")

    def _seal(self, runtime: Runtime, listener: Listener) -> tuple[Checkpoint, ...]:
        runtime.boot()
        try:
            return runtime.retry(lambda: self._save(runtime, "seal", "", listener), listener)
        except (RuntimeBusyError, RuntimeLostError):
            raise
        except KeyboardInterrupt:
            listener(Notice(_may_be_up(runtime), warning=True))
            raise
        except RuntimeUnreachableError as error:
            raise RuntimeUnreachableError(f"{error} {_may_be_up(runtime)}") from None
        except ColabPersistError as error:
            raise type(error)(
                f"{error} Runtime {runtime.allocation.name!r} stays up, as its work is unsaved. "
                "Mend that and stop it again, or rescue files with %colab_get and then use "
                "%colab_stop --discard."
            ) from None

    def _save(
        self, runtime: Runtime, method: str, message: str, listener: Listener
    ) -> tuple[Checkpoint, ...]:
        listener(Progress("checkpoint", "Looking for changes"))
        with runtime.control.interrupting_variables(listener):
            reply = runtime.control.call(method, listener, message=message)
        saves = [wire.decode(ProjectSave, save) for save in reply]
        checkpoints = tuple(save.checkpoint for save in saves)
        if store := runtime.allocation.store:
            self._context.ledger.remember(store, checkpoints)
        for event in receipts.saved(saves):
            listener(event)
        return checkpoints


def _may_be_up(runtime: Runtime) -> str:
    return (
        f"Runtime {runtime.allocation.name!r} may still be up, and whether its last save was made "
        "is unknown. Run %colab_stop again."
    )
