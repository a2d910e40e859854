"""Makes a project ready for work on a runtime: its files, its kernel and its variables."""

from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches

from colab_persist_ext.advice import Remedy, remedy
from colab_persist_ext.base.logs import logged
from colab_persist_ext.checkpoints import Checkpoint
from colab_persist_ext.errors import ColabPersistError
from colab_persist_ext.events import (
    Listener,
    Notice,
    Progress,
    StageEnded,
    notice,
    warning,
)
from colab_persist_ext.manager import receipts
from colab_persist_ext.manager.connection.runtime import Runtime
from colab_persist_ext.manager.connection.stores import Stores
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.ledger.job_logs import recipe_file, settle
from colab_persist_ext.manager.ledger.job_states import JobState
from colab_persist_ext.manager.ledger.rows import Allocation, JobRow
from colab_persist_ext.manager.ledger.states import GONE
from colab_persist_ext.manager.lifecycle.runtimes import Runtimes
from colab_persist_ext.protocol import calls, wire
from colab_persist_ext.protocol.job_files import unrecorded
from colab_persist_ext.protocol.records import (
    PENDING,
    Attachment,
    CellMark,
    JobRecord,
    Preparation,
    SelfRelease,
    Variables,
)

_VARIABLES_SECONDS = 900
_REMEMBERED_CELLS = 30


@dataclass
class Workspaces:
    _ledger: Ledger
    _stores: Stores
    _runtimes: Runtimes

    def __post_init__(self) -> None:
        # This client's cells since the last save it knows of. A checkpoint may be older than some.
        self._cells: dict[tuple[str, str], dict[str, CellMark]] = {}

    def note_cell(self, runtime: Runtime, project: str, mark: CellMark) -> None:
        marks = self._cells.setdefault((runtime.allocation.id, project), {})
        marks[mark.id] = mark
        if len(marks) > _REMEMBERED_CELLS:
            del marks[next(iter(marks))]

    def run_setup(self, runtime: Runtime, project: str, listener: Listener) -> None:
        """Run the setup cells for a script, which needs what they do but none of the variables."""
        ready = runtime.prepared[project]
        if ready.has_setup and not ready.has_kernel:
            with self._ledger.kernel_lock(runtime.allocation.name, project):
                self._attach(runtime, project, listener, False, True, load=False)

    def prepare(
        self,
        runtime: Runtime,
        project: str,
        listener: Listener,
        kernel: bool = False,
        in_content: bool = False,
    ) -> Preparation:
        """Restore a project, and with `kernel` its variables. Once ready, this sends nothing."""
        known = runtime.prepared.get(project)
        if known and known.has_kernel >= kernel and known.is_in_content >= in_content:
            return known
        # One client at a time starts a kernel, or each could restart it under the other's cell.
        with (
            self._ledger.kernel_lock(runtime.allocation.name, project) if kernel else nullcontext()
        ):
            fresh = self._open(runtime, project, in_content, listener)
            return self.adopt(runtime, project, fresh, listener, kernel)

    def restart(
        self, runtime: Runtime, project: str, fresh: bool, save_first: bool, listener: Listener
    ) -> None:
        is_new = self.prepare(runtime, project, listener).is_new
        undo = self._way_back(runtime, project, listener) if save_first and not is_new else None
        with self._ledger.kernel_lock(runtime.allocation.name, project):
            runtime.prepared.pop(project, None)
            with runtime.control.interrupting_variables(listener):
                request = calls.RestartKernel(project, self._ledger.client, fresh)
                saved = runtime.control.call(request, listener)
            listener(StageEnded("checkpoint"))
            for event in receipts.skipped(saved, "saved", project):
                listener(event)
            blank = self._open(runtime, project, False, listener)
            blank = replace(blank, has_kernel=False, has_setup=blank.has_setup and not fresh)
            variables = self.adopt(runtime, project, blank, listener, True, restart=True).variables
        if not (variables and variables.names):
            listener(notice("new_kernel", "This is a new kernel, with no variables.", undo))

    def note_kept_session(self, runtime: Runtime, project: str, listener: Listener) -> None:
        """Tell a notebook's new kernel if the remote one is not new. Nothing else shows it."""
        was_used = project in self._ledger.reread(runtime.allocation).announced
        is_unknown = was_used and project not in runtime.prepared
        if is_unknown and self.prepare(runtime, project, listener, False, True).has_kernel:
            text = f"Project {project!r} has kept its variables and directory on the runtime."
            step = remedy("{} starts afresh.", "restart", fresh=True)
            listener(notice("session_kept", text, step))

    def claim(self, runtime: Runtime, project: str) -> None:
        allocation = runtime.allocation
        self._stores.refuse_foreign(allocation.store, project)
        with self._ledger.claim_lock(project):
            self._runtimes.refuse_second_writer(allocation.name, allocation.store, project)
            self._ledger.join(allocation, project)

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
            self._ledger.remember(runtime.allocation.store, [fresh.restored])
        try:
            if kernel and not fresh.has_kernel:
                variables = self._attach(runtime, project, listener, restart, fresh.has_setup)
                fresh = replace(fresh, has_kernel=True, variables=variables)
        finally:  # The files are back, whatever became of the variables.
            self._announce(runtime, project, fresh, listener)
            if fresh.restored:
                self._settle_jobs(runtime, fresh.restored, fresh.jobs, listener)
            self._ledger.note_announced(runtime.allocation, project)
        runtime.sources.pop(project, None)
        runtime.prepared[project] = replace(fresh, restored=None, warnings=(), is_new=False)
        return fresh

    def _way_back(self, runtime: Runtime, project: str, listener: Listener) -> Remedy | None:
        with runtime.control.interrupting_variables(listener):
            runtime.control.call(
                calls.SaveBeforeWork(project, self._ledger.client, False), listener
            )
        report = runtime.control.report()
        runtime.warn(report.warnings, listener)
        for saved in report.checkpoints:
            if saved.project == project:
                return remedy(
                    "{} brings back the earlier session, and the files as they were then.",
                    "restore",
                    snapshot=saved.snapshot,
                    project=project,
                    runtime=runtime.allocation.name,
                    replace=True,
                )
        return None

    def _open(
        self, runtime: Runtime, project: str, in_content: bool, listener: Listener
    ) -> Preparation:
        self.claim(runtime, project)
        ledger, allocation = self._ledger, runtime.allocation
        stored = ledger.checkpoints(allocation.store or "", project)
        request = calls.Prepare(
            project,
            ledger.client,
            was_durable=any(found.durability != PENDING for found in stored),
            in_content=in_content,
            in_use=tuple(other.project for other in ledger.others_at(allocation)),
            was_announced=project in ledger.reread(allocation).announced,
        )
        opened = runtime.control.call(request, listener)
        if in_content:  # The project that had /content may have been saved to make way.
            listener(StageEnded("checkpoint"))
        return opened

    def _announce(
        self, runtime: Runtime, project: str, fresh: Preparation, listener: Listener
    ) -> None:
        cause = ""
        if (lost := runtime.predecessor) is not None:
            runtime.predecessor, cause = None, _fate_of(lost, fresh.restored)
            if fresh.has_kernel:
                fresh = self._with_own_cells(lost, project, fresh)
        if fresh.restored:
            events = receipts.restored(fresh, fresh.restored, cause, self._resumable(fresh))
        else:
            listener(StageEnded("restore"))
            if cause:
                listener(notice("resuming", cause, "There is no checkpoint to restore."))
            if fresh.is_new and project != "default":
                hint = similar_project(self._ledger, project)
                listener(notice("new_project", f"Project {project!r} is new, and empty.", hint))
            for text in fresh.warnings:
                listener(Notice(text, warning=True))
            events = receipts.reloaded(fresh.variables or Variables(), project)
        for event in events:
            listener(event)

    def _resumable(self, fresh: Preparation) -> receipts.CutOff | None:
        cells = (fresh.variables or Variables()).newer_cells
        unfinished = [(mark.id, "") for mark in cells if mark.ended_at is None]
        for run, standing in [*list(fresh.standings.items())[:1], *unfinished]:
            id = run.partition("-")[0]  # A sweep's trial has its job's id before its own.
            if (row := self._ledger.get(JobRow, id)) and recipe_file(self._ledger, id).exists():
                return receipts.CutOff(id, row.label, standing)
        return None

    def _settle_jobs(
        self,
        runtime: Runtime,
        restored: Checkpoint,
        jobs: tuple[JobRecord, ...],
        listener: Listener,
    ) -> None:
        """The checkpoint has the last word on the jobs and cells whose runtime is gone."""
        ledger, records = self._ledger, {record.id: record for record in jobs}
        gone = tuple(
            row.id for row in ledger.allocations(GONE, store=runtime.allocation.store or "")
        )
        rows = ledger.select(JobRow, project=restored.project)
        for row in rows:
            if row.state == JobState.ENDED or row.allocation not in gone or row.is_on_its_way:
                continue
            with logged(ColabPersistError):
                asking = calls.StoredJob(row.project, row.id)
                stored = records.get(row.id) or runtime.control.call(asking)
                record = stored or unrecorded(row.id, row.project)
                if "not_saved" in row.troubles and "reclaimed" in record.troubles:
                    continue  # We saw its end, which the checkpoint lacks.
                ended = settle(ledger, row, replace(record, checkpoint=restored))
                if (queued := ledger.get(JobRow, ended.next)) and queued not in rows:
                    rows.append(queued)  # Its row was made just now. Only the last is told of.
                elif row.kind == "cell" and row.state != JobState.UNCONFIRMED:
                    text = f"Cell {row.id}, whose end was unknown, is {ended.status}."
                    step = stored and remedy("{} shows its output.", "job", id=row.id)
                    if row.was_queued:
                        text = f"The queued cells ran up to `{row.label}`, which is {ended.status}."
                        step = remedy("{} lists them, with their output.", "jobs")
                    tell = notice if ended.status == "completed" else warning
                    listener(tell("cell_settled", text, ended.detail, step))

    def _attach(
        self,
        runtime: Runtime,
        project: str,
        listener: Listener,
        restart: bool,
        has_setup: bool,
        load: bool = True,
    ) -> Variables | None:
        """Start the kernel and load its variables. If one ends it, start over without that one."""
        control, channel, client = runtime.control, runtime.kernel(project), self._ledger.client

        def attach(was_restarted: bool) -> Attachment:
            request = calls.Attach(project, was_restarted, runtime.secrets.get(project, {}))
            return control.call(request, channel=channel, patience=_VARIABLES_SECONDS)

        def start() -> Attachment:
            if not restart and not (state := attach(False)).needs_restart:
                return state
            listener(Progress("restore", "Starting the kernel"))
            channel.restart()
            return attach(True)

        while True:
            state = channel.start_for(start, control.check_kernels_start)
            with suppress(wire.KernelLostError), control.interrupting_variables(listener):
                if has_setup and state.needs_setup:
                    for text in control.call(calls.RunSetup(project, client), listener):
                        listener(Notice(text, warning=True))
                if load and state.needs_variables:
                    return control.call(calls.LoadVariables(project, client), listener)
                return state.variables
            restart = True

    def _with_own_cells(self, lost: Allocation, project: str, fresh: Preparation) -> Preparation:
        """Add this client's cells that began after the checkpoint, which cannot know of them."""
        own = self._cells.pop((lost.id, project), {})
        since = fresh.restored.created_at if fresh.restored else 0
        variables = fresh.variables or Variables()
        known = {mark.id: mark for mark in variables.newer_cells}
        known |= {id: mark for id, mark in own.items() if id in known or mark.began_at > since}
        return replace(fresh, variables=replace(variables, newer_cells=tuple(known.values())))


def similar_project(ledger: Ledger, project: str) -> str:
    """A question that names the project which a mistyped name was meant for, if there is one."""
    near = get_close_matches(project, ledger.known_projects() - {project}, 1, 0.75)
    return f"Did you mean {near[0]!r}?" if near else ""


def _fate_of(lost: Allocation, restored: Checkpoint | None) -> str:
    fate = lost.fate or "released itself or was reclaimed"
    # A checkpoint from before the lost runtime would tell how some other one ended.
    is_its_own = restored and restored.created_at > lost.requested_at
    if restored and is_its_own and (cause := SelfRelease.recorded_in(restored)):
        fate = f"released itself ({cause})"
    return f"Runtime {lost.name!r} {fate}."
