"""The messages that a runtime cannot send itself: that it is lost, replaced, or needs a click."""

import hashlib
from dataclasses import replace

from colab_persist_ext.base.locks import Lock
from colab_persist_ext.base.notifications import Note, Outbox
from colab_persist_ext.errors import AllocationRefusedError, ConsentError, SignInError
from colab_persist_ext.manager.ledger import job_logs, tries
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.ledger.rows import Allocation, JobRow, Told
from colab_persist_ext.manager.settings import Settings

_RESUME = "It waits for you to resume it."
# An error's own text may name files or hold output, so a message has only its kind.
_OBSTACLES = {
    AllocationRefusedError: "No runtime could be rented.",
    ConsentError: "Nobody allowed the new runtime to use Drive.",
    SignInError: "Google wants a new sign-in.",
}


def alarm_key(allocation: Allocation) -> str:
    """Names the message that a runtime has ntfy hold back for as long as it lives."""
    return hashlib.sha256(allocation.id.encode()).hexdigest()[:16]


class Notifier:
    """Several clients may see one event. The one that first puts it in the ledger tells it."""

    def __init__(self, settings: Settings, ledger: Ledger) -> None:
        self._settings, self._ledger = settings, ledger
        self._lock = Lock()  # Owns the next.
        self._outbox: Outbox | None = None

    def tell_of_loss(self, row: JobRow, allocation: Allocation) -> None:
        """On ntfy, this takes the place of the runtime's own postponed message."""
        sequel = "It is to go on, on a new one." if row.retries else _RESUME
        text = f"Runtime {allocation.name!r} went away during job {row.id}. {sequel}"
        self._tell_of(row, Note("lost", row.project, "runtime lost", text), alarm_key(allocation))

    def tell_of_retry(self, lost: JobRow) -> None:
        text = f"Job {lost.id} goes on from its last checkpoint, on a new runtime."
        self._tell_of(lost, Note("retried", lost.project, "going on", text))

    def tell_of_failed_retry(self, lost: JobRow, error: Exception) -> None:
        why = "".join(f"{text} " for kind, text in _OBSTACLES.items() if isinstance(error, kind))
        text = f"The retry of job {lost.id} failed. {why}{_RESUME}"
        self._tell_of(lost, Note("not_retried", lost.project, "not going on", text))

    def ask_for_click(self, allocation: Allocation, resource: str) -> None:
        """The link names the account, and so stays on this computer."""
        if outbox := self._outbox_if_first(f"click/{allocation.id}/{resource}"):
            text = (
                f"Runtime {allocation.name!r} needs your consent to use {resource}. Open the link "
                "where the work was started, or start the runtime again for a new one."
            )
            users = self._ledger.reread(allocation), self._ledger.predecessor(allocation.name)
            projects = next((each.projects for each in users if each and each.projects), ())
            outbox.send(Note("click", ", ".join(projects), "a click is needed", text))

    def units_of(self, row: JobRow) -> float | None:
        """What the runtimes of all its tries have cost."""
        lives = tries.runtimes_of(self._ledger, [row, *tries.of(self._ledger, row)]).values()
        return round(sum(life.units_since(0) for life in lives), 2) or None

    def withdraw_alarm(self, allocation: Allocation) -> None:
        """For a runtime that is released without a last save, and so without notice."""
        if outbox := self._current_outbox():
            outbox.withdraw(alarm_key(allocation))

    def close(self) -> None:
        if outbox := self._outbox:
            outbox.finish()

    def _tell_of(self, row: JobRow, note: Note, key: str = "") -> None:
        """Once for a runtime, however many cells and jobs it took with it."""
        if outbox := self._outbox_if_first(f"{note.event}/{row.allocation}"):
            course = job_logs.course_of(self._ledger, row.id)
            step = course.step if course else None
            outbox.send(replace(note, step=step, units=self.units_of(row)), key)

    def _outbox_if_first(self, event: str) -> Outbox | None:
        if outbox := self._current_outbox():
            with self._ledger.transaction():
                if self._ledger.get(Told, event):
                    return None
                self._ledger.add(Told(event))
        return outbox

    def _current_outbox(self) -> Outbox | None:
        address = self._settings.notify
        with self._lock:
            if address and address != (self._outbox and self._outbox.address):
                self._outbox = Outbox(address)
            return self._outbox if address else None
