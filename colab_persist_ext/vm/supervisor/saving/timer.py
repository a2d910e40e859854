"""The saves that run beside work: on a timer, within a budget, and thinned as they age."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from colab_persist_ext.base.logs import logged
from colab_persist_ext.checkpoints import Pacer
from colab_persist_ext.errors import ColabPersistError
from colab_persist_ext.events import format_duration, ignore
from colab_persist_ext.protocol.records import Policy
from colab_persist_ext.protocol.terms import Terms
from colab_persist_ext.stores.base import Storage
from colab_persist_ext.vm.supervisor.admission import Gate, Keeper
from colab_persist_ext.vm.supervisor.projects.installs import Installs
from colab_persist_ext.vm.supervisor.projects.project import Project
from colab_persist_ext.vm.supervisor.projects.projects import Projects
from colab_persist_ext.vm.supervisor.saving.room import Room
from colab_persist_ext.vm.supervisor.saving.saver import Saver
from colab_persist_ext.vm.supervisor.warnings import Warnings

_PRUNE_SECONDS = 3600
_REVIEW_SECONDS = 60
_PATIENCE_SECONDS = 5
_ANSWERS = 2  # One from the kernel, and one from a resumable loop.
_OLD_INTERVALS = 10


@dataclass
class _Round:
    """A project's turn. It is saved when a process has captured its values, or else by `due`."""

    due: float
    answered_at: int
    answers_left: int = _ANSWERS


@dataclass
class Timer:
    _terms: Terms
    _storage: Storage
    _gate: Gate
    _keeper: Keeper
    _warnings: Warnings
    _projects: Projects
    _installs: Installs
    _saver: Saver
    _room: Room

    def __post_init__(self) -> None:
        self._saved_at = time.monotonic()
        self._rounds: dict[str, _Round] = {}
        self._job_intervals: dict[str, float] = {}
        self._pruned_at: dict[str, float] = {}
        self._review_at = 0.0
        self._pacer = Pacer(self._terms.policy.checkpoint_seconds, self._budget)
        self._lock = threading.Lock()  # For the pacer, which the reporter reads too.

    @contextmanager
    def pace_for_job(self, id: str, seconds: float | None) -> Iterator[None]:
        if seconds:
            self._job_intervals[id] = seconds
        try:
            yield
        finally:
            self._job_intervals.pop(id, None)

    @property
    def interval(self) -> float:
        """The real time between timed saves, after stretching it to fit the budget and the room."""
        with self._lock:
            self._pacer.base, self._pacer.bytes_per_hour = self._base, self._budget
            return self._pacer.interval

    def tick(self) -> None:
        if not self._storage.keeps or self._gate.sealed_at is not None:
            return
        if time.monotonic() >= self._review_at:
            self._review_room()
        if time.monotonic() >= self._saved_at + self.interval:
            self._saved_at = time.monotonic()
            for project in self._projects.opened():
                self._begin_round(project)
        for name, turn in self._rounds.items():
            project = self._projects.get(name)
            is_answered = turn.answers_left and project.desk.answered_at != turn.answered_at
            if is_answered or time.monotonic() >= turn.due:
                turn.due, turn.answered_at = math.inf, project.desk.answered_at
                turn.answers_left -= bool(is_answered)
                before = project.churn.by_timed_saves
                self._save(project)
                with self._lock:
                    self._pacer.record(project.churn.by_timed_saves - before, time.monotonic())

    @property
    def _base(self) -> float:
        asked = list(self._job_intervals.values())
        return min(asked, default=self._terms.policy.checkpoint_seconds)

    @property
    def _budget(self) -> int:
        return math.ceil(self._terms.policy.checkpoint_gib_per_hour * 2**30)

    def _review_room(self) -> None:
        self._review_at = time.monotonic() + min(_REVIEW_SECONDS, max(self._base, 1))
        with self._storage.lock, logged(ColabPersistError):  # The next save tells of a failure.
            if self._gate.sealed_at is None and self._storage.state() == "mounted":
                self._pacer.allowance = self._room.review(self._base, self._budget)

    def _begin_round(self, project: Project) -> None:
        work = [work for work in self._gate.activities() if work.project == project.name]
        may_answer = work or project.cell_log
        patience = min(_PATIENCE_SECONDS, self.interval / 2) if may_answer else 0
        earlier = self._rounds.get(project.name)
        due = min(time.monotonic() + patience, earlier.due if earlier else math.inf)
        self._rounds[project.name] = _Round(due, project.desk.answered_at)
        if may_answer:
            project.desk.ask()
        limit = _OLD_INTERVALS * max(self.interval, Policy.checkpoint_seconds)
        is_old = project.cell_log.is_running and time.monotonic() > project.captured_at + limit
        if is_old and project.kernel and self._terms.policy.save_variables:
            self._warnings.set(
                "old_variables",
                f"The variables in the checkpoints of {project.name!r} are over "
                f"{format_duration(limit)} old, since no loop of the running cell has come round.",
                project=project.name,
            )
        else:
            self._warnings.clear("old_variables", project.name)

    def _save(self, project: Project) -> None:
        try:
            with self._storage.lock:
                self._prune_if_due(project)
                self._installs.record(project)
                project.gather()
                with project.catching_up():
                    if self._gate.sealed_at is None and project.has_changes():
                        self._saver.save_one(project, "timed", "", ignore)
        except Exception as error:
            text = f"Timed checkpoints of {project.name!r} are failing:"
            self._warnings.set("save_failed", text, error, project=project.name)

    def _prune_if_due(self, project: Project) -> None:
        due = time.monotonic() > self._pruned_at.get(project.name, -float("inf")) + _PRUNE_SECONDS
        if due and project.anchor and self._storage.state() == "mounted":
            self._pruned_at[project.name] = time.monotonic()
            try:
                with self._keeper.busy():
                    project.repository.prune(project.anchor, keep=project.unflushed)
                self._warnings.clear("prune_failed", project.name)
            except ColabPersistError as error:
                text = f"Old checkpoints of {project.name!r} were not thinned:"
                self._warnings.set("prune_failed", text, error, project=project.name)
