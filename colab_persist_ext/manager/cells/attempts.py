"""Gets one cell to its end: by sending it, by joining it in a queue, or on a later runtime."""

import time
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from colab_persist_ext.base import logs
from colab_persist_ext.errors import (
    CellError,
)
from colab_persist_ext.events import Listener, Output, notice
from colab_persist_ext.manager.cells.output import CellOutput
from colab_persist_ext.manager.cells.queueing import Queueing
from colab_persist_ext.manager.cells.recent import WatchedCell
from colab_persist_ext.manager.cells.replay import Ended, Replay
from colab_persist_ext.manager.cells.run import Ask, CellRun
from colab_persist_ext.manager.cells.uploads import ask_for_upload
from colab_persist_ext.manager.connection.runtime import Runtime
from colab_persist_ext.manager.jobs.endings import Endings
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.ledger.job_states import JobChange
from colab_persist_ext.manager.ledger.rows import JobRow
from colab_persist_ext.manager.lifecycle.handover import Handover
from colab_persist_ext.manager.lifecycle.runtimes import CutOffError, Runtimes
from colab_persist_ext.manager.lifecycle.workspaces import Workspaces
from colab_persist_ext.manager.settings import Settings
from colab_persist_ext.manager.transfers.private_files import PrivateFiles
from colab_persist_ext.manager.transfers.transfer import FileTransfer
from colab_persist_ext.manager.transfers.work import Work, new_id
from colab_persist_ext.protocol.records import (
    UPLOAD_PROMPT,
    CellMark,
    CellOutcome,
    CellRequest,
    JobRecord,
    label_of,
)


@dataclass(frozen=True)
class CellParts:
    """The manager's parts that a cell needs."""

    settings: Settings
    ledger: Ledger
    runtimes: Runtimes
    workspaces: Workspaces
    endings: Endings
    replay: Replay
    handover: Handover
    queueing: Queueing


@dataclass
class CellAttempts:
    """Its methods take a `work` where that may be an earlier cell's, which is being run again."""

    _parts: CellParts
    _code: str
    _work: Work
    _ask: Ask | None
    _comms: Listener | None
    _listener: Listener
    _is_notebooks_first: bool

    def __post_init__(self) -> None:
        self.used: list[Runtime] = []
        self.sent: list[WatchedCell] = []
        self.has_queue = bool(self._work.caller and self._work.caller.queued)
        self._turn = self._parts.queueing.turn_of(self._work)
        self._outputs: dict[str, CellOutput] = {}  # Of each try, by its id.

    def run(self) -> Ended:
        endings = self._parts.endings
        return endings.with_retries(self._work, self._attempt, self._already_ended, self._listener)

    def _attempt(self, lost: str, is_last: bool) -> Ended:
        if lost:
            self._turn = None
        runtimes, target = self._parts.runtimes, self._work.target
        return self._rejoin() or runtimes.with_runtime(target, self._run_on, self._listener)

    def _rejoin(self) -> Ended | None:
        """Follow the cell that the runtime has begun from its queue. `None` if it has not."""
        if (turn := self._turn) is None:
            return None
        state = self._parts.queueing.claim(turn, self._work.project)
        if state == "withdrawn":
            self._turn = None
        if state in ("withdrawn", "queued"):
            return None
        self.used.append(turn.runtime)
        work, listener = self._work, self._listener
        request = work.cell(turn.runtime, turn.id, self._code, turn.generation, listener)
        return self._follow(turn.runtime, request, work, listener, has_begun=True)

    def _run_on(self, runtime: Runtime) -> Ended:
        work, listener, workspaces = self._work, self._listener, self._parts.workspaces
        is_claim_stale = self._turn and (self.used or runtime is not self._turn.runtime)
        if is_claim_stale and (ended := self._rejoin()):
            return ended
        self.used.append(runtime)
        work.lend_secrets(runtime)
        runtime.drive.reopen_after_flush(listener)
        if self._is_notebooks_first and work.in_content and not work.resumes:
            workspaces.note_kept_session(runtime, work.project, listener)
        workspaces.prepare(runtime, work.project, listener, True, work.in_content)
        if work.retries:
            self._parts.replay.secure(runtime, work, self._send, listener)
        return self._send(runtime, self._code, work, listener)

    def _send(self, runtime: Runtime, code: str, work: Work, listener: Listener) -> Ended:
        work.lend_secrets(runtime)
        work.send_source(runtime, listener)
        workspaces = self._parts.workspaces
        ready = workspaces.prepare(runtime, work.project, listener, True, work.in_content)
        if self.has_queue and self._turn is None:
            self._parts.queueing.forget()
        id = self._turn.id if self._turn and work is self._work else new_id()
        request = work.cell(runtime, id, code, ready.generation, listener)
        if self._comms:
            runtime.comms[runtime.kernel(work.project)] = self._comms
        return self._follow(runtime, request, work, listener, has_begun=False)

    def _follow(
        self,
        runtime: Runtime,
        request: CellRequest,
        work: Work,
        listener: Listener,
        has_begun: bool,
    ) -> Ended:
        parts = self._parts
        mark = CellMark(request.id, logs.hidden.mask(label_of(request.code)), time.time())
        cell = WatchedCell(
            parts.ledger, runtime.allocation, request.id, mark.label, work, parts.handover, listener
        )
        self.sent.append(cell)
        answer = self._ask and partial(self._answer, self._ask, runtime, work, listener)
        closing = work.caller.closing if work.caller else None
        leads = self.has_queue and work is self._work
        offer = partial(parts.queueing.offer, runtime, request, work, cell)
        run = CellRun(runtime, request, cell, answer, closing, offer if leads else lambda _: None)
        self._outputs[request.id] = run.output
        try:
            with nullcontext() if has_begun else cell.counting_time():
                outcome = run.rejoin() if has_begun else run.run()
        except CutOffError as error:
            if leads and not has_begun:
                parts.queueing.record(runtime, request, work, cell)
            parts.workspaces.note_cell(runtime, work.project, mark)
            outcome = self._look_up(runtime, cell, run, error)
        cell.note_end(outcome)
        parts.workspaces.note_cell(runtime, work.project, replace(mark, ended_at=time.time()))
        return cell.row, outcome

    def _look_up(
        self, runtime: Runtime, cell: WatchedCell, run: CellRun, cut_off: CutOffError
    ) -> CellOutcome:
        """The runtime is gone. While this client slept, it may have finished the cell and saved."""
        allocation = runtime.allocation
        record = self._parts.endings.after_loss(cell.row, run.seen_at)
        if record and record.outcome:
            run.output.read_from(record)
            run.output.finish(record.outcome)
            if run.seen_at:  # Else it is a queued cell, and the one before it has said so.
                text = f"Runtime {allocation.name!r} has since saved this cell's work and gone."
                cell(notice("saved_and_gone", text))
            return record.outcome
        if record:
            self._parts.ledger.update(allocation, fate="went away during a cell")
            cell.note_end(None)
            raise cut_off
        # The cells behind it inherit its role, and the watcher would retry those of a job too.
        keeps_its_queue = self.has_queue and self._work.retries_left
        cell.become_job(*(() if keeps_its_queue else (JobChange.ADOPT,)), JobChange.LOSE_SIGHT)
        raise CutOffError(
            f"How this cell ended is unknown: runtime {allocation.name!r} went away while this "
            "computer was out of touch. It may have completed, so it was not run again. The next "
            "cell reads the checkpoint, and says what became of it.",
            self._parts.ledger.reread(cell.row).next
            and "The cells queued behind it may have run too.",
            work=cell.row.id,
        ) from None

    def _already_ended(self, record: JobRecord, runtime: Runtime) -> Ended:
        self.used.append(runtime)
        row = self._parts.ledger.get(JobRow, record.id)
        assert row is not None
        if record.outcome is None:  # The watcher ran it as a job, whose log is all there is.
            self._listener(Output("stream", {"name": "stdout", "text": record.log_tail}))
            if record.status != "completed":
                raise CellError(record.detail)
            return row, CellOutcome("ok")
        output = self._outputs.get(row.id) or CellOutput(runtime.control, row.id, self._listener)
        output.read_from(record)
        output.finish(record.outcome)
        return row, record.outcome

    def _answer(
        self,
        ask: Ask,
        runtime: Runtime,
        work: Work,
        listener: Listener,
        prompt: str,
        is_secret: bool,
    ) -> str:
        if prompt != UPLOAD_PROMPT:
            return ask(prompt, is_secret)
        transfer = FileTransfer(runtime, work.project, self._parts.ledger.client)
        folder, private = Path(work.delivery.folder), PrivateFiles(self._parts.settings)
        return ask_for_upload(ask, transfer, folder, private, listener)
