"""Runs a cell in a project's remote kernel."""

import queue
import time
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from colab_persist_ext.advice import remedy
from colab_persist_ext.base import logs
from colab_persist_ext.errors import (
    CellError,
    CellTimeoutError,
    ColabPersistError,
    KernelCrashedError,
    RemoteError,
    RuntimeLostError,
    RuntimeUnreachableError,
    SignInError,
    TransferError,
)
from colab_persist_ext.events import Listener, Output, notice, warning
from colab_persist_ext.jupyter.channel import Break
from colab_persist_ext.jupyter.messages import Message
from colab_persist_ext.manager.cells.output import CellOutput
from colab_persist_ext.manager.cells.queueing import Queueing
from colab_persist_ext.manager.cells.recent import CellLeft, WatchedCell, announce_left_cells
from colab_persist_ext.manager.cells.replay import Ended, Replay
from colab_persist_ext.manager.cells.run import Ask, CellRun
from colab_persist_ext.manager.cells.uploads import ask_for_upload
from colab_persist_ext.manager.connection.runtime import Runtime, as_output
from colab_persist_ext.manager.jobs.endings import Endings
from colab_persist_ext.manager.jobs.following import JobFollower
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.ledger.job_states import JobChange
from colab_persist_ext.manager.ledger.rows import JobRow
from colab_persist_ext.manager.lifecycle.handover import Handover
from colab_persist_ext.manager.lifecycle.runtimes import CutOffError, Runtimes
from colab_persist_ext.manager.lifecycle.stopping import Stopping
from colab_persist_ext.manager.lifecycle.workspaces import Workspaces
from colab_persist_ext.manager.results import CellResult
from colab_persist_ext.manager.settings import Settings
from colab_persist_ext.manager.transfers import variables
from colab_persist_ext.manager.transfers.private_files import PrivateFiles
from colab_persist_ext.manager.transfers.transfer import FileTransfer
from colab_persist_ext.manager.transfers.work import Work, new_id
from colab_persist_ext.protocol.layout import DOWNLOADS
from colab_persist_ext.protocol.records import (
    OUTPUT_KINDS,
    UPLOAD_PROMPT,
    CellMark,
    CellOutcome,
    CellRequest,
    JobRecord,
    label_of,
)

_CALLBACK_SECONDS = 30


@dataclass
class CellRunner:
    _settings: Settings
    _ledger: Ledger
    _runtimes: Runtimes
    _workspaces: Workspaces
    _stopping: Stopping
    _jobs: JobFollower
    _endings: Endings
    _replay: Replay
    _handover: Handover
    _queueing: Queueing
    _greeted: set[str] = field(default_factory=set)  # The projects that it has run a cell in.

    def run(
        self,
        code: str,
        work: Work,
        namespace: dict[str, Any],
        ask: Ask | None,
        comms: Listener | None,
        listener: Listener,
    ) -> CellResult:
        used: list[Runtime] = []
        cells: list[WatchedCell] = []
        if is_first := work.caller and work.project not in self._greeted:
            self._greeted.add(work.project)
            announce_left_cells(self._ledger, self._jobs, work.project, listener)

        turn, queueing = self._queueing.turn_of(work), self._queueing
        has_queue = bool(work.caller and work.caller.queued)
        outputs: dict[str, CellOutput] = {}  # Of each try, by its id.

        def follow(
            runtime: Runtime, request: CellRequest, own: Work, listener: Listener, has_begun: bool
        ) -> Ended:
            """`own` is another's than `work` for an earlier cell that is being run again."""
            mark = CellMark(request.id, logs.hidden.mask(label_of(request.code)), time.time())
            cell = WatchedCell(
                self._ledger,
                runtime.allocation,
                request.id,
                mark.label,
                own,
                self._handover,
                listener,
            )
            cells.append(cell)
            answer = ask and partial(self._answer, ask, runtime, own, listener)
            closing = own.caller.closing if own.caller else None
            leads = has_queue and own is work
            offer = partial(queueing.offer, runtime, request, own, cell)
            run = CellRun(runtime, request, cell, answer, closing, offer if leads else lambda: None)
            outputs[request.id] = run.output
            try:
                with nullcontext() if has_begun else cell.counting_time():
                    outcome = run.rejoin() if has_begun else run.run()
            except CutOffError as error:
                if leads and not has_begun:
                    queueing.record(runtime, request, own, cell)
                self._workspaces.note_cell(runtime, own.project, mark)
                outcome = self._look_up(runtime, cell, run, error, listener)
            cell.note_end(outcome)
            self._workspaces.note_cell(runtime, own.project, replace(mark, ended_at=time.time()))
            return cell.row, outcome

        def send(runtime: Runtime, code: str, own: Work, listener: Listener) -> Ended:
            own.lend_secrets(runtime)
            own.send_source(runtime, listener)
            ready = self._workspaces.prepare(runtime, own.project, listener, True, own.in_content)
            if has_queue and turn is None:
                queueing.forget()
            id = turn.id if turn and own is work else new_id()
            request = own.cell(runtime, id, code, ready.generation, listener)
            if comms:
                runtime.comms[runtime.kernel(own.project)] = comms
            return follow(runtime, request, own, listener, False)

        def rejoin() -> Ended | None:
            """`None` if this cell has not begun, and is ours to send."""
            nonlocal turn
            state = turn and queueing.claim(turn, work.project)
            if state == "withdrawn":
                turn = None
            if turn is None or state == "queued":
                return None
            used.append(turn.runtime)
            request = work.cell(turn.runtime, turn.id, code, turn.generation, listener)
            return follow(turn.runtime, request, work, listener, True)

        def run_on(runtime: Runtime) -> Ended:
            is_claim_stale = turn and (used or runtime is not turn.runtime)
            if is_claim_stale and (ended := rejoin()):
                return ended
            used.append(runtime)
            work.lend_secrets(runtime)
            runtime.drive.reopen_after_flush(listener)
            if is_first and work.in_content and not work.resumes:
                self._workspaces.note_kept_session(runtime, work.project, listener)
            self._workspaces.prepare(runtime, work.project, listener, True, work.in_content)
            if work.retries:
                self._replay.secure(runtime, work, send, listener)
            return send(runtime, code, work, listener)

        def attempt(lost: str, is_last: bool) -> Ended:
            nonlocal turn
            turn = None if lost else turn
            return rejoin() or self._runtimes.with_runtime(work.target, run_on, listener)

        def already_ended(record: JobRecord, runtime: Runtime) -> Ended:
            used.append(runtime)
            if record.outcome is None:  # The watcher ran it as a job, whose log is all there is.
                listener(Output("stream", {"name": "stdout", "text": record.log_tail}))
                if record.status != "completed":
                    raise CellError(record.detail)
                return self._jobs.find(record.id), CellOutcome("ok")
            output = outputs.get(record.id) or CellOutput(runtime.control, record.id, listener)
            output.read_from(record)
            output.finish(record.outcome)
            return self._jobs.find(record.id), record.outcome

        try:
            row, outcome = self._endings.with_retries(work, attempt, already_ended, listener)
            self._replay.note(row.id, used[-1], code, work, outcome)
            used[-1].warn(outcome.warnings, listener)
            files = self._deliver(row, outcome, listener)
            _raise_failure(outcome, work, listener)
            values = _fetch_outputs(used[-1], row, outcome, namespace) if outcome.outputs else {}
        except CellLeft:
            queueing.leave()
            cells[-1].become_job(JobChange.LEAVE, owes_files=bool(work.delivery.patterns))
            if work.stop:
                self._stopping.leave(work.target.runtime)
            raise
        except BaseException as error:
            if has_queue:
                goes_on = isinstance(error, RuntimeUnreachableError | SignInError | CutOffError)
                (queueing.leave if goes_on else queueing.drop)()
            if isinstance(error, KeyboardInterrupt):
                self._replay.forget(work.project)
            if work.stop and used and not isinstance(error, CutOffError):
                self._stopping.stop_after_failure(used[-1].allocation, listener)
            raise
        result = CellResult(values, files=files)
        if work.stop:
            result = replace(
                result, stop=self._stopping.stop_implicitly(used[-1].allocation, listener)
            )
        return result

    def send_comm(self, name: str, project: str, message: Output, listener: Listener) -> bool:
        """Pass a widget's message on, and relay what its callbacks do. False if it is gone."""
        allocation = self._ledger.running(name)
        if allocation is None:
            return False
        runtime = self._runtimes.connect(allocation)
        channel = runtime.kernel(project)
        if channel not in runtime.comms:
            return False
        channel.connect()
        request = Message(message.kind, message.content, buffers=message.buffers)
        with channel.request(request) as inbox, suppress(queue.Empty):
            while not isinstance(reply := inbox.get(timeout=_CALLBACK_SECONDS), Break):
                if reply.state == "idle":
                    break
                if reply.kind.startswith("comm_"):
                    runtime.comms[channel](as_output(reply))
                elif reply.kind in OUTPUT_KINDS:
                    listener(as_output(reply))
        return True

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
        transfer = FileTransfer(runtime, work.project, self._ledger.client)
        folder, private = Path(work.delivery.folder), PrivateFiles(self._settings)
        return ask_for_upload(ask, transfer, folder, private, listener)

    def _deliver(self, row: JobRow, outcome: CellOutcome, listener: Listener) -> tuple[str, ...]:
        assert row.delivery is not None
        if outcome.has_downloads or row.delivery.patterns:
            try:
                return self._jobs.fetch_files(row, listener)
            except ColabPersistError as error:  # The cell's own result comes first.
                where = f"{DOWNLOADS}/{row.id}"
                listener(
                    warning("not_fetched", error, f"Any downloads are in the project's {where}.")
                )
        return ()

    def _look_up(
        self,
        runtime: Runtime,
        cell: WatchedCell,
        run: CellRun,
        cut_off: CutOffError,
        listener: Listener,
    ) -> CellOutcome:
        """The runtime is gone. While this client slept, it may have finished the cell and saved."""
        allocation = runtime.allocation
        record = self._endings.after_loss(cell.row, run.seen_at)
        if record and record.outcome:
            run.output.read_from(record)
            run.output.finish(record.outcome)
            if run.seen_at:  # Else it is a queued cell, and the one before it has said so.
                text = f"Runtime {allocation.name!r} has since saved this cell's work and gone."
                listener(notice("saved_and_gone", text))
            return record.outcome
        if record:
            self._ledger.update(allocation, fate="went away during a cell")
            cell.note_end(None)
            raise cut_off
        cell.become_job(JobChange.ADOPT, JobChange.LOSE_SIGHT)
        raise CutOffError(
            f"How this cell ended is unknown: runtime {allocation.name!r} went away while this "
            "computer was out of touch. It may have completed, so it was not run again. The next "
            "cell reads the checkpoint, and says what became of it.",
            self._ledger.reread(cell.row).next and "The cells queued behind it may have run too.",
            work=cell.row.id,
        ) from None


def _fetch_outputs(
    runtime: Runtime, cell: JobRow, outcome: CellOutcome, namespace: dict[str, Any]
) -> dict[str, Any]:
    if runtime.allocation.id == cell.allocation:  # Else a retry has found that it had ended.
        with logs.logged(RuntimeLostError):
            return variables.receive(runtime, outcome, namespace)
    raise TransferError(
        f"The cell completed, but its runtime went away before {', '.join(outcome.outputs)} "
        "could be fetched.",
        remedy("To fetch what was saved, run a cell of just `pass` with {}.", outputs=None),
    )


def _raise_failure(outcome: CellOutcome, work: Work, listener: Listener) -> None:
    if outcome.status == "ok" and not outcome.stopped:  # The code may swallow an interrupt.
        return
    if outcome.status in ("crashed", "killed"):
        raise KernelCrashedError(
            f"{_cause_of_death(outcome)} The workspace is intact, and the next cell gets a new "
            "kernel with the variables that were last saved."
        )
    if outcome.stopped and outcome.traceback:
        error = {"ename": outcome.ename, "evalue": outcome.evalue, "traceback": outcome.traceback}
        listener(Output("error", error))
    if outcome.stopped == "timed_out":
        raise CellTimeoutError(
            f"The cell was interrupted after {work.timeout:g} s. Its variables are kept.",
            remedy("Raise {},", timeout=None),
            remedy("or use {}.", "detach_cell"),
        )
    if outcome.stopped == "interrupted":
        raise CellError(
            "The cell was interrupted because the runtime reached max_seconds or max_units, or "
            "the budget. It is saving and releasing itself, and the next cell resumes on a new one."
        )
    if outcome.failure:
        raise outcome.failure.as_error()
    if outcome.remedies:
        listener(warning("remote_error", outcome.evalue, *outcome.remedies))
    raise RemoteError(outcome.ename or "KeyboardInterrupt", outcome.evalue, outcome.traceback)


def _cause_of_death(outcome: CellOutcome) -> str:
    if outcome.status == "crashed":
        return "The remote kernel died, most often for lack of memory."
    at_limit = outcome.stopped == "interrupted"
    why = "The runtime reached max_seconds or max_units" if at_limit else "The cell was cancelled"
    return f"{why}. An interrupt did not stop the code, so its kernel was ended."
