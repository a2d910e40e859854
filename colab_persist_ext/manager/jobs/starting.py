"""Hands jobs to a runtime. Each is in the ledger before it can begin."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from colab_persist_ext.advice import remedy
from colab_persist_ext.base import logs
from colab_persist_ext.errors import InvalidRequestError, RuntimeLostError, RuntimeUnreachableError
from colab_persist_ext.events import (
    Listener,
    Notice,
    format_age,
    format_count,
    ignore,
    notice,
    warning,
)
from colab_persist_ext.manager.arguments import check_positive, is_notebook
from colab_persist_ext.manager.connection.runtime import Runtime
from colab_persist_ext.manager.jobs.endings import Endings
from colab_persist_ext.manager.jobs.following import JobFollower
from colab_persist_ext.manager.jobs.notebook_file import NotebookJob
from colab_persist_ext.manager.ledger import queues
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.ledger.job_logs import settle
from colab_persist_ext.manager.ledger.job_states import JobChange
from colab_persist_ext.manager.ledger.rows import JobRow, Spell, detailed
from colab_persist_ext.manager.lifecycle.handover import Handover
from colab_persist_ext.manager.lifecycle.runtimes import CutOffError, Runtimes
from colab_persist_ext.manager.lifecycle.stopping import Stopping
from colab_persist_ext.manager.lifecycle.workspaces import Workspaces
from colab_persist_ext.manager.transfers import files
from colab_persist_ext.manager.transfers.transfer import FileTransfer
from colab_persist_ext.manager.transfers.work import Order, Work, new_id
from colab_persist_ext.protocol import calls
from colab_persist_ext.protocol.files import scan
from colab_persist_ext.protocol.records import JobRecord, JobRequest, SweepPlan, label_of

_TOKEN_SECONDS = 40 * 60


@dataclass(frozen=True)
class Script:
    path: Path
    arguments: Sequence[str] = ()
    checkpoint_seconds: float | None = None
    max_log_bytes: int | None = None
    sweep: SweepPlan | None = None

    def __post_init__(self) -> None:
        check_positive("checkpoint_seconds", self.checkpoint_seconds)
        if not self.path.is_file():
            raise InvalidRequestError(
                f"There is no script at {self.path}. Give a Python file here."
            )
        words = self.arguments
        if isinstance(words, str) or not all(isinstance(w, str) and "\0" not in w for w in words):
            raise InvalidRequestError(
                "A script's arguments are a list of strings without NUL, such as ['--steps', '3']."
            )


Task = Script | NotebookJob | str  # A string is a cell's code.


def task_in(order: Order, listener: Listener) -> Script | NotebookJob:
    if not is_notebook(path := Path(order.script)):
        if order.parameters or order.output:
            raise InvalidRequestError("Only a notebook has parameters and an executed copy.")
        return Script(path, order.arguments, order.checkpoint_seconds)
    if order.arguments:
        raise InvalidRequestError(remedy("A notebook takes {} instead.", parameters=None))
    task = NotebookJob(path, order.parameters, Path(order.output) if order.output else None)
    if task.local_cells:
        text = f"A job leaves out its {format_count(task.local_cells, 'local cell')}."
        listener(warning("local_cells", text))
    return task


def replay_notice(earlier: JobRow) -> Notice:
    return notice(
        "replay",
        f"This is a replay: request_id {earlier.request_id!r} started job {earlier.id} "
        f"{format_age(earlier.created_at)}, so nothing was run now.",
        "To run it again, give a new request_id.",
    )


@dataclass
class JobStarts:
    _ledger: Ledger
    _runtimes: Runtimes
    _workspaces: Workspaces
    _stopping: Stopping
    _jobs: JobFollower
    _endings: Endings
    _handover: Handover

    def start(
        self, task: Task, work: Work, request_id: str | None, listener: Listener, lost: str = ""
    ) -> JobRow:
        """A repeated `request_id` gets the earlier job, unless that is the one that was `lost`."""
        ledger = self._ledger
        with ledger.transaction():
            earlier = self.repeated(request_id)
            is_new = earlier is None or earlier.id == lost
            row = earlier if earlier and not is_new else self.describe(task, work, request_id)
            if is_new:
                ledger.add(row)
        if not is_new:
            listener(replay_notice(row))
            return row
        work.recipe.write(ledger, row.id)
        self._handover.hand(row.runtime, work.project, work.secrets)
        return self.submit(row, task, work, listener)

    def repeated(self, request_id: str | None) -> JobRow | None:
        if not request_id:
            return None
        rows = self._ledger.select(JobRow, request_id=request_id)
        return next(iter(rows), None)

    def describe(self, task: Task, work: Work, request_id: str | None) -> JobRow:
        delivery = work.delivery
        if isinstance(task, NotebookJob):
            delivery = replace(
                delivery, notebook=task.plan.name, output=str(task.output) if task.output else None
            )
        return JobRow(
            id=new_id(),
            provider=self._ledger.provider,
            runtime=work.target.runtime,
            project=work.project,
            kind="cell" if isinstance(task, str) else "script",
            label=logs.hidden.mask(label_of(task)) if isinstance(task, str) else task.path.name,
            arguments=() if isinstance(task, str) else logs.hidden.mask(tuple(task.arguments)),
            sweep=task.sweep.key if isinstance(task, Script) and task.sweep else None,
            delivery=delivery,
            owes_files=bool(delivery.notebook or delivery.patterns),
            client=self._ledger.client,
            stop_after=work.stop,
            request_id=request_id,
            **work.place_in_chain,
        )

    def submit(self, row: JobRow, task: Task, work: Work, listener: Listener) -> JobRow:
        ledger, used = self._ledger, list[Runtime]()

        def hand_over(runtime: Runtime) -> None:
            used.append(runtime)
            self._hand_over(runtime, row, task, work, listener)

        try:
            self._runtimes.with_runtime(work.target, hand_over, listener)
        except CutOffError:
            ledger.change(row, JobChange.SEND)
            raise
        except BaseException as error:
            is_unanswered = isinstance(error, RuntimeUnreachableError | KeyboardInterrupt)
            if is_unanswered and ledger.reread(row).allocation:
                ledger.change(row, JobChange.SEND)  # It may have arrived. The runtime knows.
                raise
            self._record_failure(row, str(error) or "It was interrupted before it began.")
            if work.stop and used and row.kind != "compute":
                self._stopping.stop_after_failure(used[-1].allocation, listener)
            raise
        return ledger.change(row, JobChange.SEND)

    def run(
        self, task: Task, work: Work, request_id: str | None, follow: bool, listener: Listener
    ) -> JobRow:
        """Start a job. With `follow`, see it to its end, through the retries that it asks for."""

        def attempt(lost: str, is_last: bool) -> JobRow:
            if lost and self._jobs.find(lost).owes_files:  # Its successor brings the files.
                self._ledger.change(self._jobs.find(lost), JobChange.CLOSE_FILES)
            row = self.start(task, work, request_id, listener, lost)
            if not follow:
                return row
            if row.chain != work.chain:  # A repeated request, whose retries are another's to make.
                return self._jobs.follow_all_tries(row, listener)
            row = self._jobs.follow(row, listener)
            if is_last or not self._endings.may_be_reclaimed(row):
                return row
            raise CutOffError(work=row.id)

        def already_ended(record: JobRecord, runtime: Runtime) -> JobRow:
            row = settle(self._ledger, self._jobs.find(record.id), record)
            row = self._jobs.follow(row, listener, show=follow)
            if work.stop:
                self._stopping.stop_implicitly(runtime.allocation, listener)
            return row

        return self._endings.with_retries(work, attempt, already_ended, listener)

    def _record_failure(self, row: JobRow, detail: str) -> None:
        # The caller gets an error, not this job, so a repeat must be free to try again. An
        # ephemeral job's caller already has its id, and its runtime is of no use to anyone.
        undone = {} if row.kind == "compute" else {"stop_after": False, "request_id": None}
        if spell := self._ledger.get(Spell, row.id):
            self._ledger.remove(spell)
        self._ledger.change(row, JobChange.FAIL_UNSENT, **detailed(detail), **undone)

    def _hand_over(
        self, runtime: Runtime, row: JobRow, task: Task, work: Work, listener: Listener
    ) -> None:
        work.lend_secrets(runtime)
        runtime.drive.reopen_after_flush(listener)
        ready = self._workspaces.prepare(
            runtime, work.project, listener, not isinstance(task, Script), work.in_content
        )
        self._workspaces.run_setup(runtime, work.project, listener)
        if work.retries:
            work.save_first(runtime, True, listener)
        work.send_source(runtime, listener)
        request = JobRequest(
            row.id,
            self._ledger.client,
            work.project,
            timeout=work.timeout,
            stop_after=work.stop,
            is_shared=self._ledger.has_other_users(runtime.allocation),
            secrets=work.secrets,
            grace=work.grace,
            has_retries=work.goes_on,
        )
        if not isinstance(task, Script):
            code, plan = (task, None) if isinstance(task, str) else ("", task.plan)
            cell = work.cell(runtime, row.id, code, ready.generation, listener)
            request = replace(request, cell=replace(cell, timeout=None), notebook=plan)
            codes = list(plan.codes) if plan else [code]
            if work.caller and work.caller.queued:
                behind = [replace(queued, id=new_id()) for queued in work.caller.queued()]
                queues.write(self._ledger, row, [work.leading_queue(row.id), *behind])
                request = replace(request, queue=queues.requests_for(behind, cell))
        else:
            request = replace(
                request,
                command=(self._place(runtime, task, work), *task.arguments),
                checkpoint_seconds=task.checkpoint_seconds,
                max_log_bytes=task.max_log_bytes,
                sweep=task.sweep,
            )
            codes = list(task.sweep.trials[0].codes or ()) if task.sweep else []
        if any("authenticate_user" in text for text in codes):
            runtime.drive.authorize_account(listener)  # Later there is nobody to ask.
        if runtime.allocation.storage.needs_token and (work.timeout or math.inf) > _TOKEN_SECONDS:
            text = (
                "With the drive-api store, saves pause within the hour once this computer sleeps. "
                "For a long job with the laptop closed, a bucket or the drive store suits better."
            )
            listener(warning("token_lapses", text))
        placed = self._ledger.change(row, JobChange.PLACE, allocation=runtime.allocation.id)
        if not placed.is_active:
            raise InvalidRequestError(f"Job {row.id} was cancelled before it began.")
        runtime.control.ensure_keeper()
        where = self._ledger.provider, runtime.allocation.id, work.project
        self._ledger.put(Spell(row.id, *where, time.time(), None, work.stop))
        try:
            runtime.control.call(calls.StartJob(request, ready.generation))
            runtime.note_work()
        except RuntimeLostError as error:
            raise CutOffError(
                error, f"Job {row.id} may have begun, and was not run again.", work=row.id
            ) from None

    def _place(self, runtime: Runtime, script: Script, work: Work) -> str:
        """Returns the script's path in the workspace."""
        remote = script.path.name
        if is_notebook(remote):  # A sweep sends its cells.
            return remote
        if work.source and script.path.is_relative_to(work.source.root):
            remote = script.path.relative_to(work.source.root).as_posix()
        with FileTransfer(runtime, work.project, self._ledger.client) as transfer:
            files.upload(transfer, script.path, remote, scan(script.path).entries, {}, ignore)
        return remote
