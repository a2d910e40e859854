"""Makes a project ready for work on a runtime: its files, its kernel and its variables."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from colab_persist_ext.errors import ColabPersistError, InvalidRequestError
from colab_persist_ext.events import Listener, Notice, Receipt
from colab_persist_ext.manager import receipts
from colab_persist_ext.manager.connection.runtime import Runtime
from colab_persist_ext.manager.connection.stores import Stores
from colab_persist_ext.manager.context import ClientContext
from colab_persist_ext.manager.ledger.database import JobRow
from colab_persist_ext.manager.ledger.job_logs import settle
from colab_persist_ext.manager.lifecycle.runtimes import Runtimes
from colab_persist_ext.protocol import wire
from colab_persist_ext.protocol.records import (
    PENDING,
    SELF_RELEASES,
    Attachment,
    JobRecord,
    Preparation,
    Variables,
)

_VARIABLES_SECONDS = 900
_NO_RECORD = "Its runtime went away before a checkpoint could record its end."


class Workspaces:
    def __init__(self, context: ClientContext, runtimes: Runtimes, stores: Stores) -> None:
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

    def restart(self, runtime: Runtime, project: str, fresh: bool, listener: Listener) -> None:
        if runtime.control.is_first_release:
            raise InvalidRequestError(
                "This runtime was started by an older release, which cannot restart a kernel. Run "
                "%colab_stop: the next cell gets a new kernel, with your variables."
            )
        ready = self.prepare(runtime, project, listener)
        del runtime.prepared[project]
        with runtime.control.interrupting_variables(listener):
            saved = runtime.control.call(
                "dismiss_kernel",
                listener,
                project=project,
                client=self._context.client,
                fresh=fresh,
            )
        listener(Receipt("checkpoint", ""))
        if saved:
            for event in receipts.skipped(wire.decode(Variables, saved), "saved"):
                listener(event)
        blank = Preparation(ready.generation, ready.path, has_kernel=False)
        variables = self.adopt(runtime, project, blank, listener, True, restart=True).variables
        if not (variables and variables.names):
            listener(Notice("This is a new kernel, with no variables."))

    def claim(self, runtime: Runtime, project: str) -> None:
        allocation = runtime.allocation
        self._stores.refuse_foreign(allocation.store, project)
        with self._context.lock("projects.all"):
            self._runtimes.refuse_second_writer(allocation.name, allocation.store, project)
            self._context.join(allocation, project)

    def adopt(
        self,
        runtime: Runtime,
        project: str,
        fresh: Preparation,
        listener: Listener,
        kernel: bool,
        restart: bool = False,
    ) -> Preparation:
        """Take note of what the runtime has prepared or restored, and tell the user."""
        if fresh.restored and runtime.allocation.store:
            self._context.ledger.remember(runtime.allocation.store, [fresh.restored])
        try:
            if kernel and not fresh.has_kernel:
                variables = self._attach(
                    runtime, project, listener, restart or bool(fresh.packages)
                )
                fresh = replace(fresh, has_kernel=True, variables=variables)
        finally:  # Only this call hears of the restore.
            self._announce(runtime, fresh, listener)
            if fresh.restored:
                self._settle_jobs(runtime, fresh, listener)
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

    def _settle_jobs(self, runtime: Runtime, fresh: Preparation, listener: Listener) -> None:
        """A job or a cell that ended unwatched left its record in the checkpoint."""
        context = self._context
        for record in fresh.jobs:
            row = context.ledger.get(JobRow, record.id)
            if row and row.status in ("queued", "running", "unknown"):
                settle(context, row, replace(record, checkpoint=fresh.restored))
        assert fresh.restored is not None
        wanted = {"provider": context.provider_name, "project": fresh.restored.project}
        for row in context.ledger.select(JobRow, kind="cell", status="unknown", **wanted):
            with suppress(ColabPersistError):
                if reply := runtime.control.call("stored_job", project=row.project, id=row.id):
                    row = settle(context, row, wire.decode(JobRecord, reply))
                else:
                    row = context.ledger.advance(row, status="interrupted", detail=_NO_RECORD)
                text = f"Cell {row.id}, whose end was unknown, is {row.status}. {row.detail}"
                shown = f" %colab_job {row.id} shows its output." if reply else ""
                listener(Notice(text.strip() + shown, warning=row.status != "completed"))

    def _attach(
        self, runtime: Runtime, project: str, listener: Listener, restart: bool
    ) -> Variables | None:
        """Each variable that ends the kernel as it loads is passed over by the next kernel."""
        control, channel = runtime.control, runtime.kernel(project)

        def attach(**options: bool) -> Any:
            return control.evaluate(
                channel, "agent", "attach", _VARIABLES_SECONDS, project=project, **options
            )

        def start() -> Attachment:
            if not restart and not (state := wire.decode(Attachment, attach())).needs_restart:
                return state
            channel.restart()
            return wire.decode(Attachment, attach(was_restarted=True))

        if control.is_first_release:  # It loads the variables at once.
            return wire.decode(Variables, reply) if (reply := attach()) else None
        while channel.start_for(start, control.check_kernels_start).needs_variables:
            with suppress(wire.KernelLostError), control.interrupting_variables(listener):
                client = self._context.client
                reply = control.call("load_variables", listener, project=project, client=client)
                return wire.decode(Variables, reply) if reply else None
            restart = True
        return None
