"""What a runtime tells the `notify` address by itself, so that it arrives with no client awake."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from colab_persist_ext.base.locks import Lock, Rank
from colab_persist_ext.base.notifications import Note, Outbox
from colab_persist_ext.events import format_count, format_duration
from colab_persist_ext.protocol.courses import live_file, read_course
from colab_persist_ext.protocol.layout import Layout
from colab_persist_ext.protocol.records import JobRecord
from colab_persist_ext.protocol.terms import Terms
from colab_persist_ext.vm.supervisor.gate import Gate
from colab_persist_ext.vm.supervisor.lasting_secrets import LastingSecrets
from colab_persist_ext.vm.supervisor.warnings import Warnings

_GAP_SECONDS = 5  # A cell that begins this soon after another belongs to the same Run All.
_FAILURE_SHARE = 0.1  # Of `notify_seconds`. A failure is worth telling sooner than a success.
_RENEW_SECONDS = 20 * 60
_SILENCE_SECONDS = 25 * 60
_NOT_SAVING = ("save_failed", "save_slow", "store_offline", "stays_up")
_FAILED_INTERVALS = 3
_REMINDER_SECONDS = 3 * 3600
# ntfy.sh takes 250 a day from one machine, and a runtime lives for a day at most.
_MOST_MESSAGES, _MOST_WITH_TROUBLES = 150, 200


@dataclass
class _Stretch:
    """The work that gets one message: a job, or cells that follow each other without a gap."""

    project: str
    job: str | None  # None for cells.
    began_at: float
    is_awaited: bool = False  # Whether its end is told however soon it comes.
    ended_at: float = math.inf  # While any of it is running or queued.
    busy_at: float = 0  # When its project was last seen to save or to move files.
    running: set[str] = field(default_factory=set)
    cells: int = 0
    step: str | None = None

    @property
    def seconds(self) -> float:
        return min(self.ended_at, time.time()) - self.began_at


class News:
    def __init__(
        self, layout: Layout, terms: Terms, secrets: LastingSecrets, gate: Gate, warnings: Warnings
    ) -> None:
        self._layout, self._terms, self._secrets = layout, terms, secrets
        self._gate, self._warnings = gate, warnings
        self._lock = Lock(Rank.NEWS)  # Owns all that follows.
        self._outbox: Outbox | None = None
        self._key = ""  # Names the message that ntfy holds back while this runtime lives.
        self._renew_at: float | None = None  # None if there is no such message.
        self._sent = 0
        self._stretches: list[_Stretch] = []
        self._retried: set[str] = set()  # The projects whose next work goes on after a loss.
        self._units_before: dict[str, float] = {}  # What their lost runtimes had cost.
        self._is_at_limit = False
        self._unsaved_since: dict[str, float] = {}  # By project.
        self._reminded_at = -math.inf
        if kept := secrets.kept.get("notify"):  # By a supervisor that was killed.
            self._outbox, self._key, self._renew_at = Outbox(kept[0]), kept[1], 0

    def set_address(self, address: str, key: str) -> None:
        """An empty address turns the messages off."""
        with self._lock:
            if address != (self._outbox.address if self._outbox else ""):
                self._withdraw_alarm()
                self._outbox, self._key = Outbox(address) if address else None, key
                self._secrets.keep("notify", address and [address, key], [])
                self._secrets.add([address])  # Kernels then mask it, and save no value with it.

    def expect_retry(self, project: str, units_before: float) -> None:
        """Whoever has been told of a retry waits for its end, even if little was left to do."""
        with self._lock:
            self._retried.add(project)
            self._units_before[project] = units_before

    def note_start(
        self, id: str, project: str, is_cell: bool, is_awaited: bool = False, since: float = 0
    ) -> None:
        """`since` is when it began, if that was under a supervisor that has been killed."""
        with self._lock:
            of_cells = (s for s in self._stretches if s.project == project and not s.job)
            if not (is_cell and (stretch := next(of_cells, None))):
                stretch = _Stretch(project, None if is_cell else id, since or time.time())
                self._stretches.append(stretch)
            stretch.running.add(id)
            stretch.ended_at = math.inf
            stretch.is_awaited |= is_awaited or project in self._retried
            self._retried.discard(project)

    def note_end(self, record: JobRecord) -> None:
        with self._lock:
            for stretch in [s for s in self._stretches if record.id in s.running]:
                stretch.step = self._step_of(stretch, record.id)
                stretch.running.remove(record.id)
                stretch.cells += 1
                if record.status != "completed" or stretch.job:
                    self._close(stretch, record)
                elif not stretch.running:
                    stretch.ended_at = time.time()

    def note_limit(self) -> None:
        with self._lock:
            if not self._is_at_limit:
                self._is_at_limit = True
                text = (
                    "The runtime reached max_seconds, max_units or the budget. It saves and goes."
                )
                self._send(self._about_the_work(Note("limit", "", "stopped at a limit", text)))
                self._stretches = [s for s in self._stretches if not s.running]

    @contextmanager
    def before_release(self) -> Iterator[None]:
        """Around the last save, so that what is left to tell goes out meanwhile."""
        self.tick(is_leaving=True)
        yield
        if outbox := self._outbox:
            outbox.finish()

    def tick(self, is_leaving: bool = False) -> None:
        unsaved, now = self._warnings.projects_with(_NOT_SAVING), time.time()
        moving = {work.project for work in self._gate.activities() if work.kind == "transfer"}
        with self._lock:
            for stretch in [s for s in self._stretches if not s.running]:
                is_held_up = self._gate.is_closed or stretch.project in moving
                if is_held_up or self._gate.has_queue(stretch.project):  # A next cell may come.
                    stretch.busy_at = now
                if is_leaving or now > max(stretch.ended_at, stretch.busy_at) + _GAP_SECONDS:
                    self._close(stretch, JobRecord("", stretch.project, "completed"))
            self._tell_of_failing_saves(unsaved)
            self._postpone_alarm()

    def _close(self, stretch: _Stretch, last: JobRecord) -> None:
        self._stretches.remove(stretch)
        if rest := stretch.running:  # Cells that were queued behind a failure, and may yet run.
            self._stretches.append(_Stretch(stretch.project, None, time.time(), running=rest))
        is_good = last.status == "completed"
        long = self._terms.policy.notify_seconds * (1 if is_good else _FAILURE_SHARE)
        if last.status == "cancelled" or not (stretch.is_awaited or stretch.seconds >= long):
            return
        what = f"Job {stretch.job}" if stretch.job else format_count(stretch.cells, "cell")
        facts = [f"{what} ran for {format_duration(stretch.seconds)}."]
        if last.trials:
            done = sum(trial.status == "completed" for trial in last.trials)
            facts.append(f"{done} of {format_count(len(last.trials), 'trial')} completed.")
        if "not_saved" in last.troubles:
            facts.append("Its checkpoint failed, so the runtime stays up.")
        status = "not saved" if is_good and last.troubles else last.status.replace("_", " ")
        self._send(Note("ended", stretch.project, status, " ".join(facts), stretch.step))

    def _tell_of_failing_saves(self, projects: list[str]) -> None:
        now, patience = time.time(), _FAILED_INTERVALS * self._terms.policy.checkpoint_seconds
        self._unsaved_since = {name: self._unsaved_since.get(name, now) for name in projects}
        overdue = [name for name, since in self._unsaved_since.items() if now > since + patience]
        if overdue and now > self._reminded_at + _REMINDER_SECONDS:
            self._reminded_at = now
            text = "Saves keep failing, and the runtime stays up. Its status says why."
            self._send(self._about_the_work(Note("not_saving", max(overdue), "not saving", text)))

    def _postpone_alarm(self) -> None:
        """While long work runs, ntfy holds a message that arrives only if this runtime dies."""
        long = self._terms.policy.notify_seconds
        is_needed = any(s.is_awaited or s.seconds >= long for s in self._stretches)
        if not (self._outbox and is_needed and self._sent < _MOST_MESSAGES):
            self._withdraw_alarm()
        elif time.time() >= (self._renew_at or 0):
            self._renew_at, self._sent = time.time() + _RENEW_SECONDS, self._sent + 1
            text = (
                f"The runtime last gave word {format_duration(_SILENCE_SECONDS)} ago, so it has "
                "most likely been reclaimed. The figures are from then."
            )
            note = self._about_the_work(Note("silent", "", "runtime silent", text))
            self._outbox.postpone(self._with_cost(note), self._key, _SILENCE_SECONDS)

    def _withdraw_alarm(self) -> None:
        if self._outbox and self._renew_at is not None:
            self._outbox.withdraw(self._key)
            self._renew_at, self._sent = None, self._sent + 1

    def _send(self, note: Note) -> None:
        most = _MOST_WITH_TROUBLES if note.is_trouble else _MOST_MESSAGES
        if self._outbox and self._sent < most:
            self._sent += 1
            self._outbox.send(self._with_cost(note))

    def _about_the_work(self, note: Note) -> Note:
        """Give a message about the runtime the project and the step of its longest work."""
        for stretch in self._stretches:
            if note.project in ("", stretch.project):
                step = self._step_of(stretch, *stretch.running)
                return replace(note, project=stretch.project, step=step)
        return note

    def _with_cost(self, note: Note) -> Note:
        rate, before = self._terms.policy.hourly_rate, self._units_before.get(note.project, 0)
        return replace(note, units=rate and round(before + rate * self._terms.age / 3600, 2))

    def _step_of(self, stretch: _Stretch, *ids: str) -> str | None:
        courses = (read_course(live_file(self._layout, stretch.project, id)) for id in ids)
        return next((course.step for course in courses if course), stretch.step)
