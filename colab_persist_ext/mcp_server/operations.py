"""Work that outlasts a tool call. Clients abort a call at about 60 s, so none waits that long."""

import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

import anyio
from mcp.server.mcpserver import Context

from colab_persist_ext.advice import Advice
from colab_persist_ext.events import (
    ConsentNeeded,
    Event,
    Notice,
    Output,
    Progress,
    Receipt,
    StageEnded,
)
from colab_persist_ext.mcp_server.transcript import Transcript
from colab_persist_ext.presentation.remedies import for_agents
from colab_persist_ext.presentation.text import progress_text

T = TypeVar("T")
Call = Context[Any, Any]

PATIENCE_SECONDS = 45
_LIMIT_SECONDS = 48
_CONSENT_SECONDS = 5  # Long enough to notice a consent that has just been given.
_TICK_SECONDS = 0.02
_KEPT_NOTES = 20
_KEPT_RESULTS = 64


class Operation(Generic[T]):
    """One call of the manager in a thread of its own, and what that call has reported."""

    def __init__(self, work: Callable[["Operation[T]"], T]) -> None:
        self.future: Future[T] = Future()
        self.transcript = Transcript()
        self.notes: deque[str] = deque(maxlen=_KEPT_NOTES)
        self.activity = "Working"
        self.consent_url: str | None = None
        self.job_id: str | None = None
        self.replay: str | None = None  # What was said, if an earlier job stands for this one.
        # A daemon, since the ledger lets the next server finish whatever this one leaves open.
        threading.Thread(target=self._run, args=(work,), daemon=True).start()

    def listen(self, event: Event) -> None:
        match event:
            case Output():
                self.transcript.add(event)
            case ConsentNeeded(url, resource):
                self.consent_url, self.activity = url, f"Waiting for consent to use {resource}"
            case Progress():
                self.consent_url, self.activity = None, progress_text(event)
            case StageEnded():
                self.activity = "Working"
            case Receipt(text=text, details=details):
                self.notes.append(for_agents(Advice(text, *details)))
            case Notice(text=text):
                self.replay = text if event.kind == "replay" else self.replay
                self.notes.append(for_agents(text))

    def _run(self, work: Callable[["Operation[T]"], T]) -> None:
        try:
            self.future.set_result(work(self))
        except BaseException as error:  # It is raised again in the call that collects it.
            self.future.set_exception(error)


class OperationState(Generic[T]):
    """How an operation stands when a tool call returns. `value` is `None` until it is `done`."""

    def __init__(self, operation: Operation[T], done: bool, joined: bool) -> None:
        self.operation = operation
        self.done = done
        self.value: T | None = operation.future.result() if done else None
        self._joined = joined

    def state(self) -> dict[str, Any]:
        """The fields that every result has."""
        operation, notes = self.operation, list(self.operation.notes)
        if self._joined:
            notes.insert(0, "This call joined an earlier one with the same arguments.")
        if self.done:
            return {"notes": notes}
        step = f"{operation.activity}. Call again with the same arguments to go on waiting."
        if link := operation.consent_url:
            step = (
                "Ask the person to open consent_url and allow the access. The work then goes "
                "on by itself: call again with the same arguments to wait for it."
            )
        return {"notes": notes, "in_progress": True, "next_step": step, "consent_url": link}


class Operations:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._operations: dict[Hashable, tuple[Operation[Any], bool]] = {}

    def begin(
        self, key: Hashable, work: Callable[[Operation[T]], T], once: bool = False
    ) -> tuple[Operation[T], bool]:
        """The operation under `key`, and whether it was already there.

        Work that must run only `once` keeps its result until a call has collected it. Other work
        is done afresh, so that no answer is out of date.
        """
        with self._lock:
            self._drop_finished()
            joined = key in self._operations
            if not joined:
                self._operations[key] = Operation(work), once
            return self._operations[key][0], joined

    async def run(
        self,
        call: Call,
        key: Hashable,
        work: Callable[[Operation[T]], T],
        *,
        once: bool = False,
        patience: float = PATIENCE_SECONDS,
        not_before: Callable[[Operation[T]], object] = lambda operation: True,
    ) -> OperationState[T]:
        """Begin or join `work`, and wait until it ends, needs a person, or outlasts `patience`.

        The wait goes on past `patience` until `not_before` is true, within the limit for a call.
        Cancelling the call ends the wait, and not the work.
        """
        operation, joined = self.begin(key, work, once)
        began, known_link, told, reports = time.monotonic(), operation.consent_url, "", 0
        while not (done := operation.future.done()):
            waited, link = time.monotonic() - began, operation.consent_url
            if link and (link != known_link or waited > _CONSENT_SECONDS):
                break
            if waited > _LIMIT_SECONDS or (waited > patience and not_before(operation)):
                break
            if operation.activity != told:
                told, reports = operation.activity, reports + 1
                await call.report_progress(reports, message=told)
            await anyio.sleep(_TICK_SECONDS)
        if done:
            self.forget(lambda other: other is operation)
        return OperationState(operation, done, joined)

    def forget(self, collected: Callable[[Operation[Any]], bool]) -> None:
        with self._lock:
            for key, (operation, _) in list(self._operations.items()):
                if collected(operation):
                    del self._operations[key]

    def _drop_finished(self) -> None:
        finished = [key for key, entry in self._operations.items() if entry[0].future.done()]
        kept = [key for key in finished if self._operations[key][1]][-_KEPT_RESULTS:]
        for key in set(finished) - set(kept):
            del self._operations[key]
