"""Makes a project ready for work on a runtime: its files, its kernel and its variables."""

from dataclasses import replace

from colab_persist_ext.events import Listener, Notice, Progress, Receipt
from colab_persist_ext.manager import receipts
from colab_persist_ext.manager.context import Context
from colab_persist_ext.manager.job_logs import settle
from colab_persist_ext.manager.ledger import JobRow
from colab_persist_ext.manager.runtime import Runtime
from colab_persist_ext.manager.runtimes import Runtimes
from colab_persist_ext.manager.stores import Stores
from colab_persist_ext.vm import wire
from colab_persist_ext.vm.records import PENDING, SELF_RELEASES, Preparation, Variables

_VARIABLES_SECONDS = 900


class Workspaces:
    def __init__(self, context: Context, runtimes: Runtimes, stores: Stores) -> None:
        self._context = context
        self._runtimes = runtimes
        self._stores = stores

    def prepare(
        self, runtime: Runtime, project: str, listener: Listener, kernel: bool = False
    ) -> Preparation:
        """Costs no round trip once the project is ready."""
        known = runtime.prepared.get(project)
        if known and (known.has_kernel or not kernel):
            return known
        self.claim(runtime, project)
        stored = self._context.ledger.checkpoints(runtime.allocation.store or "", project)
        reply = runtime.control.call(
            "prepare",
            listener,
            project=project,
            client=self._context.client,
            was_durable=any(found.durability != PENDING for found in stored),
        )
        return self.adopt(runtime, project, wire.decode(Preparation, reply), listener, kernel)

    def claim(self, runtime: Runtime, project: str) -> None:
        allocation = runtime.allocation
        self._stores.refuse_foreign(allocation.store, project)
        with self._context.lock("projects.all"):
            self._runtimes.refuse_second_writer(allocation.name, allocation.store, project)
            self._context.join(allocation, project)

    def adopt(
        self, runtime: Runtime, project: str, fresh: Preparation, listener: Listener, kernel: bool
    ) -> Preparation:
        """Take note of what the runtime has prepared or restored, and tell the user."""
        if fresh.restored and runtime.allocation.store:
            self._context.ledger.remember(runtime.allocation.store, [fresh.restored])
            self._settle_jobs(fresh)
        if kernel and not fresh.has_kernel:
            if fresh.restored:
                listener(Progress("restore", "Restoring variables"))
            fresh = replace(fresh, has_kernel=True, variables=_attach(runtime, project))
        self._announce(runtime, fresh, listener)
        runtime.sources.pop(project, None)
        runtime.prepared[project] = replace(fresh, restored=None, warnings=())
        return fresh

    def _announce(self, runtime: Runtime, fresh: Preparation, listener: Listener) -> None:
        if (lost := runtime.predecessor) is not None:
            runtime.predecessor, found = None, fresh.restored
            fate = lost.fate or "released itself or was reclaimed"
            # An older checkpoint tells how an earlier runtime ended.
            if found and found.message in SELF_RELEASES and found.created_at > lost.requested_at:
                fate = f"released itself ({found.message})"
            start = f"a checkpoint saved {receipts.age(found)}" if found else "an empty workspace"
            listener(Notice(f"Runtime {lost.name!r} {fate}. Resuming from {start}."))
        if fresh.restored:
            events = receipts.restored(fresh, fresh.restored)
        else:
            listener(Receipt("restore", ""))
            for warning in fresh.warnings:
                listener(Notice(warning, warning=True))
            events = receipts.reloaded(fresh.variables or Variables())
        for event in events:
            listener(event)

    def _settle_jobs(self, fresh: Preparation) -> None:
        """A job that ended unwatched left its record in the checkpoint."""
        for record in fresh.jobs:
            row = self._context.ledger.get(JobRow, record.id)
            if row and row.status in ("queued", "running", "unknown"):
                settle(self._context, row, replace(record, checkpoint=fresh.restored))


def _attach(runtime: Runtime, project: str) -> Variables | None:
    reply = runtime.control.evaluate(
        runtime.kernel(project), "agent", "attach", _VARIABLES_SECONDS, project=project
    )
    return wire.decode(Variables, reply) if reply else None
