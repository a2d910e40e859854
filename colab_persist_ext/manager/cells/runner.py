"""Runs a cell in a project's remote kernel, and turns its end into a result or an error."""

import queue
from contextlib import suppress
from dataclasses import dataclass, field, replace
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
from colab_persist_ext.events import Listener, Output, warning
from colab_persist_ext.jupyter.channel import Break
from colab_persist_ext.jupyter.messages import Message
from colab_persist_ext.manager.cells.attempts import CellAttempts, CellParts
from colab_persist_ext.manager.cells.recent import CellLeft, announce_left_cells
from colab_persist_ext.manager.cells.run import Ask
from colab_persist_ext.manager.connection.runtime import Runtime, as_output
from colab_persist_ext.manager.jobs.following import JobFollower
from colab_persist_ext.manager.ledger.job_states import JobChange
from colab_persist_ext.manager.ledger.rows import JobRow
from colab_persist_ext.manager.lifecycle.runtimes import CutOffError
from colab_persist_ext.manager.lifecycle.stopping import Stopping
from colab_persist_ext.manager.results import CellResult
from colab_persist_ext.manager.transfers import variables
from colab_persist_ext.manager.transfers.work import Work
from colab_persist_ext.protocol.layout import DOWNLOADS
from colab_persist_ext.protocol.records import (
    OUTPUT_KINDS,
    CellOutcome,
)

_CALLBACK_SECONDS = 30


@dataclass
class CellRunner:
    _parts: CellParts
    _stopping: Stopping
    _jobs: JobFollower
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
        parts, queueing = self._parts, self._parts.queueing
        if is_first := work.caller is not None and work.project not in self._greeted:
            self._greeted.add(work.project)
            announce_left_cells(parts.ledger, self._jobs, work.project, listener)
        attempts = CellAttempts(parts, code, work, ask, comms, listener, is_first)
        used = attempts.used
        try:
            row, outcome = attempts.run()
            parts.replay.note(row.id, used[-1], code, work, outcome)
            used[-1].warn(outcome.warnings, listener)
            files = self._deliver(row, outcome, listener)
            _raise_failure(outcome, work, listener)
            values = _fetch_outputs(used[-1], row, outcome, namespace) if outcome.outputs else {}
        except CellLeft:
            queueing.leave()
            attempts.sent[-1].become_job(JobChange.LEAVE, owes_files=bool(work.delivery.patterns))
            if work.stop:
                self._stopping.leave(work.target.runtime)
            raise
        except BaseException as error:
            if attempts.has_queue:
                goes_on = isinstance(error, RuntimeUnreachableError | SignInError | CutOffError)
                (queueing.leave if goes_on else queueing.drop)()
            if isinstance(error, KeyboardInterrupt):
                parts.replay.forget(work.project)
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
        allocation = self._parts.ledger.running(name)
        if allocation is None:
            return False
        runtime = self._parts.runtimes.connect(allocation)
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
