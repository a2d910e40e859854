"""Sends one cell and sees it to its end, through dropped sockets, crashes and interrupts."""

import queue
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from enum import IntEnum, auto

from colab_persist_ext.advice import remedy
from colab_persist_ext.base.logs import logged
from colab_persist_ext.base.waits import Wait
from colab_persist_ext.errors import (
    CellError,
    CellTimeoutError,
    RemoteError,
    RuntimeLostError,
    RuntimeUnreachableError,
    SignInError,
)
from colab_persist_ext.events import Notice, ignore, notice
from colab_persist_ext.jupyter.channel import Break, Inbox
from colab_persist_ext.jupyter.messages import Message
from colab_persist_ext.manager.cells.output import CellOutput
from colab_persist_ext.manager.cells.recent import CellLeft, WatchedCell
from colab_persist_ext.manager.connection.runtime import Runtime, as_output
from colab_persist_ext.manager.lifecycle.runtimes import CutOffError
from colab_persist_ext.protocol import calls, wire
from colab_persist_ext.protocol.records import CellOutcome, CellRequest

Ask = Callable[[str, bool], str]  # Gets a prompt, and whether the answer is a password.
_WATCH_SECONDS = 5
_STOP_SECONDS = 10
_ABSENCE_SECONDS = 15  # So long between two looks means sleep or an outage, which kill sockets.
_ARRIVAL_SECONDS = 20  # An idle kernel that has not begun a cell by then never got it.
_CLOSING_SECONDS = 0.7  # Jupyter interrupts a kernel just before it tells it to shut down.


class _Phase(IntEnum):
    """How far the cell is known to have come. It never goes back."""

    SENT = auto()
    QUEUED = auto()  # Behind other work, as the user has been told.
    RUNNING = auto()
    DRAINED = auto()  # All its output has arrived.


class _Reply(IntEnum):
    """Whether the kernel's own answer can be counted on. If not, the supervisor is asked."""

    EXPECTED = auto()
    DOUBTFUL = auto()
    LOST = auto()


class CellRun:
    def __init__(
        self,
        runtime: Runtime,
        request: CellRequest,
        listener: WatchedCell,
        ask: Ask | None,
        closing: threading.Event | None,
        while_running: Callable[[str], None],  # It gets the project's present generation.
    ) -> None:
        self._closing, self._while_running = closing, while_running
        self._wait = Wait()
        self._runtime = runtime
        self._request = request
        self._listener = listener
        self._ask = ask
        self._channel = runtime.kernel(request.project)
        self.output = CellOutput(runtime.control, request.id, listener)
        self._outcome: CellOutcome | None = None
        self._phase, self._reply = _Phase.SENT, _Reply.EXPECTED
        self._give_up_at = self._due_at = float("inf")
        self.seen_at = time.time()  # When it had not yet ended, on the clock that counts sleep.

    def run(self) -> CellOutcome:
        """Raises a `NotReadyError` only where the runtime has sworn that the cell did not run.

        A plain `RuntimeLostError` also means that it did not: it was never sent.
        """
        self._channel.connect()
        self._channel.keep_ready()
        self.seen_at = time.time()
        self._due_at = time.monotonic() + _ARRIVAL_SECONDS
        message = self._runtime.control.release.cell_message(self._request, bool(self._ask))
        return self._see_through(self._channel.request(message))

    def rejoin(self) -> CellOutcome:
        """Follow a cell that the runtime has begun by itself. Its output comes from its journal."""
        self._phase, self._reply, self.seen_at = _Phase.RUNNING, _Reply.LOST, 0
        inbox = Inbox()
        inbox.put(Break.DROPPED)
        return self._see_through(nullcontext(inbox))

    def _see_through(self, request: AbstractContextManager[Inbox]) -> CellOutcome:
        self._runtime.watchers[self._channel] = self._listener
        try:
            with request as inbox:
                try:
                    return self._follow(inbox)
                except KeyboardInterrupt as interrupt:
                    self._interrupt(inbox, interrupt)
                    raise
        except RuntimeLostError:
            raise CutOffError(
                f"Runtime {self._runtime.allocation.name!r} went away during this cell, which was "
                "not run again. The next cell resumes from the newest checkpoint.",
                remedy("{} goes on with this one.", "resume"),
                work=self._request.id,
            ) from None
        except (RuntimeUnreachableError, SignInError) as error:
            raise type(error)(error, "The cell may still be running there.") from None
        finally:
            self._runtime.watchers.pop(self._channel, None)
            self._wait.end()

    def _interrupt(self, inbox: Inbox, interrupt: KeyboardInterrupt) -> None:
        """Stop the cell. The remote error becomes the interrupt's cause, to show where it was."""
        is_closing = False
        with logged(KeyboardInterrupt):  # A second one comes from a person, so wait no longer.
            is_closing = bool(self._closing and self._closing.wait(_CLOSING_SECONDS))
        if is_closing:
            raise CellLeft
        if self._runtime.control.call(calls.InterruptCell(self._request.id, "cancelled")):
            self._reply = max(self._reply, _Reply.DOUBTFUL)
            self._give_up_at = time.monotonic() + _STOP_SECONDS
            try:
                outcome = self._follow(inbox)
                self._listener.note_end(outcome)
                interrupt.__cause__ = RemoteError(outcome.ename, outcome.evalue, outcome.traceback)
            except CellTimeoutError as error:
                self._listener(Notice(str(error), warning=True))

    def _follow(self, inbox: Inbox) -> CellOutcome:
        watch_at = time.monotonic() + 1
        while self._outcome is None or self._phase < _Phase.DRAINED:
            try:
                item = inbox.get(timeout=0.5)
            except queue.Empty:
                if self._outcome is not None:
                    break
                if self._reply > _Reply.EXPECTED:
                    self._settle()
            else:
                if isinstance(item, Break):
                    self._recover()
                else:
                    self._handle(item)
            if self._outcome is None and time.monotonic() > watch_at:
                watch_at = time.monotonic() + self._watch()
            if self._outcome is None and time.monotonic() > self._give_up_at:
                raise CellTimeoutError(
                    "The cell was interrupted, but is still running.",
                    remedy(
                        "Wait for it, or end its kernel with {}.", "cancel", id=self._request.id
                    ),
                )
        self.output.finish(self._outcome)
        return self._outcome

    def _handle(self, message: Message) -> None:
        if answer := self._runtime.control.release.outcome_in(message):
            reply = self._runtime.control.parse(answer)
            self._outcome = wire.decode(CellOutcome, wire.unwrap(reply))
            return
        self.output.add(message)
        if message.state == "busy":
            self._wait.end()
            self._phase = max(self._phase, _Phase.RUNNING)
            if self._request.timeout:
                self._give_up_at = time.monotonic() + self._request.timeout + _STOP_SECONDS
        elif message.state == "idle":
            self._phase = _Phase.DRAINED
        elif message.kind == "execute_reply":
            self._reply = _Reply.LOST  # Unless the outcome is among the output that is yet to come.
        elif message.kind == "input_request":
            self._answer(message)
        elif message.kind.startswith("comm_"):
            self._runtime.comms.get(self._channel, ignore)(as_output(message))
        if (self._outcome, self._phase, self._reply) == (None, _Phase.DRAINED, _Reply.LOST):
            self._settle()

    def _answer(self, request: Message) -> None:
        assert self._ask is not None
        self.output.catch_up()  # What was printed before the prompt travels on another socket.
        value = "\x04"  # The kernel raises EOFError for this.
        with suppress(EOFError, NotImplementedError):
            value = self._ask(request.content["prompt"], request.content["password"])
        self._channel.connect(is_busy=True)
        self._channel.send(Message("input_reply", {"value": value}, channel="stdin"))

    def _recover(self) -> None:
        if self._outcome is None:
            self._reply = _Reply.LOST
            self._channel.connect()
            self._settle()

    def _settle(self) -> None:
        request = self._request
        news = self._runtime.control.call(calls.SettleCell(request.id, request.generation))
        if news.state == "withdrawn":
            raise wire.UnpreparedError("The project's kernel did not take the cell.")
        if news.state == "unknown" and self._reply < _Reply.LOST:
            return  # The supervisor is a new one, but the kernel has yet to have its say.
        if news.state == "unknown":
            raise CellError(
                "The connection broke, and the runtime no longer knows how this cell ended. It was "
                "not run again: check its results, and run it yourself if need be."
            )
        self._phase = max(self._phase, _Phase.DRAINED if news.outcome else _Phase.RUNNING)
        self.output.catch_up()
        self._outcome = news.outcome

    def _watch(self) -> float:
        """Read the runtime's report, in case the socket has failed. Returns the next pause."""
        asked_at = time.time()
        try:
            report = self._runtime.watch(self._listener, patience=0)
            is_overdue = self._phase < _Phase.RUNNING and time.monotonic() > self._due_at
            is_astray = is_overdue and self._channel.is_kernel_idle()
        except (RuntimeUnreachableError, SignInError):  # The socket, and the cell, may be well.
            return _WATCH_SECONDS
        here = [work for work in report.activities if work.project == self._request.project]
        project, generation = self._request.project, self._request.generation
        is_outdated = report.generations.get(project, generation) != generation
        if any(work.id == self._request.id for work in here):
            if asked_at > self.seen_at + _ABSENCE_SECONDS:
                self._channel.connect(is_busy=True)
            self.seen_at = asked_at
            self._listener.note_running(report.courses.get(self._request.id))
            self._while_running(report.generations.get(project, generation))
        elif self._phase >= _Phase.RUNNING or is_outdated:  # A restart may have swallowed it.
            self._reply = max(self._reply, _Reply.DOUBTFUL)
        elif is_astray and not here:  # Its socket has died, or the kernel that it went to.
            self._channel.close()
        elif here and self._phase == _Phase.SENT:
            self._phase = _Phase.QUEUED
            text = f"Waiting for the kernel, which is busy with {here[0]}."
            self._listener(notice("kernel_busy", text))
        elif report.steps:
            self._wait.say(f"Waiting for the runtime, which is {report.steps[0]}")
        if self._phase < _Phase.RUNNING:
            return 1
        return min(max(report.checkpoint_seconds / 2, 0.5), _WATCH_SECONDS)
