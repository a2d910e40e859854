"""The saves that run beside work: on a timer, within a budget, and thinned as they age."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from colab_persist_ext.base.locks import Lock
from colab_persist_ext.base.logs import logged
from colab_persist_ext.checkpoints import Pacer
from colab_persist_ext.errors import ColabPersistError
from colab_persist_ext.events import format_duration, ignore
from colab_persist_ext.protocol.records import Policy
from colab_persist_ext.protocol.terms import Terms
from colab_persist_ext.stores.base import Storage
from colab_persist_ext.vm.supervisor.chores import Chores
from colab_persist_ext.vm.supervisor.gate import Gate
from colab_persist_ext.vm.supervisor.keeper import Keeper
from colab_persist_ext.vm.supervisor.projects.installs import Installs
from colab_persist_ext.vm.supervisor.projects.project import Project
from colab_persist_ext.vm.supervisor.projects.projects import Projects
from colab_persist_ext.vm.supervisor.saving.room import Room
from colab_persist_ext.vm.supervisor.saving.saver import Saver
from colab_persist_ext.vm.supervisor.warnings import Warnings

TICK_SECONDS = 0.25
_PRUNE_SECONDS = 3600
_REVIEW_SECONDS = 60
_CAPTURE_SECONDS = 5  # How long a save waits for the capture that it has asked for.
_CAPTURES_IN_A_ROUND = 2  # One from the kernel, and one from a resumable loop.
_OVERDUE_INTERVALS = 10


@dataclass
class _Schedule:
    """One project's, and only that project's thread changes it.

    A round begins by asking for a capture. A save follows each that arrives, or else at `due`.
    """

    began_at: float
    held_up_since: float = math.inf  # While the thread saves, or finds the project locked.
    due: float = math.inf
    last_capture: int = 0
    captures_left: int = 0
    pruned_at: float = -math.inf


@dataclass
class Timer:
    """Each project is saved by a thread of its own, and all share one pace."""

    _terms: Terms
    _storage: Storage
    _gate: Gate
    _keeper: Keeper
    _warnings: Warnings
    _chores: Chores
    _projects: Projects
    _installs: Installs
    _saver: Saver
    _room: Room

    def __post_init__(self) -> None:
        self._schedules: dict[Project, _Schedule] = {}  # Owned by the thread that runs `tick`.
        self._lock = Lock()  # Owns all that follows.
        self._job_intervals: dict[str, float] = {}
        self._review_at = 0.0
        self._pacer = Pacer(self._terms.policy.checkpoint_seconds, self._budget)

    @contextmanager
    def pace_for_job(self, id: str, seconds: float | None) -> Iterator[None]:
        if seconds:
            with self._lock:
                self._job_intervals[id] = seconds
        try:
            yield
        finally:
            with self._lock:
                self._job_intervals.pop(id, None)

    @property
    def interval(self) -> float:
        """The real time between timed saves, after stretching it to fit the budget and the room."""
        with self._lock:
            self._pacer.base, self._pacer.bytes_per_hour = self._asked_interval, self._budget
            return self._pacer.interval

    def tick(self) -> None:
        """Give each new project its thread, and warn of those whose saves have fallen behind."""
        for project in self._projects.opened() if self._storage.keeps else ():
            if project not in self._schedules:
                schedule = self._schedules[project] = _Schedule(time.monotonic())
                self._chores.every(TICK_SECONDS, partial(self._look_after, project, schedule))
            self._warn_if_overdue(project, self._schedules[project])

    @property
    def _asked_interval(self) -> float:
        with self._lock:
            return min(self._job_intervals.values(), default=self._terms.policy.checkpoint_seconds)

    @property
    def _budget(self) -> int:
        return math.ceil(self._terms.policy.checkpoint_gib_per_hour * 2**30)

    def _look_after(self, project: Project, schedule: _Schedule) -> None:
        schedule.held_up_since = min(schedule.held_up_since, time.monotonic())
        with project.lock.if_free() as is_free:
            if not is_free or self._gate.sealed_at is not None:
                return
            self._review_room_if_due()
            if time.monotonic() >= schedule.began_at + self.interval:
                self._begin_round(project, schedule)
            capture = project.captures.answered_at
            has_capture = schedule.captures_left > 0 and capture != schedule.last_capture
            if has_capture or time.monotonic() >= schedule.due:
                schedule.due, schedule.last_capture = math.inf, capture
                schedule.captures_left -= has_capture
                before = project.churn.by_timed_saves
                with project.lock.held_for(f"a timed save of project {project.name!r}"):
                    self._save(project, schedule)
                with self._lock:
                    self._pacer.record(project.churn.by_timed_saves - before, time.monotonic())
            schedule.held_up_since = math.inf

    def _review_room_if_due(self) -> None:
        with self._lock:
            if time.monotonic() < self._review_at:
                return
            self._review_at = time.monotonic() + min(_REVIEW_SECONDS, max(self._asked_interval, 1))
        with logged(ColabPersistError):  # The next save tells of a failure.
            if self._storage.state() == "mounted":
                allowance = self._room.review(self._asked_interval, self._budget)
                with self._lock:
                    self._pacer.allowance = allowance

    def _begin_round(self, project: Project, schedule: _Schedule) -> None:
        schedule.began_at, patience = time.monotonic(), 0.0
        schedule.last_capture = project.captures.answered_at
        schedule.captures_left = _CAPTURES_IN_A_ROUND
        if self._is_at_work(project) or project.kernel.has_unsaved_cells:
            project.captures.ask()
            patience = min(_CAPTURE_SECONDS, self.interval / 2)
        schedule.due = min(schedule.began_at + patience, schedule.due)

    def _save(self, project: Project, schedule: _Schedule) -> None:
        try:
            self._prune_if_due(project, schedule)
            self._installs.record(project)
            if project.kernel.cells_with_retries or project.kernel.has_run_unattended:
                # Or a retry or a resume would run a cell again on its own results.
                project.record_last_cells(only_captured=True)
            project.gather()
            with project.advancing_safe_until():
                if project.has_changes():
                    self._saver.save_one(project, "timed", "", ignore)
        except Exception as error:
            text = f"Timed checkpoints of {project.name!r} are failing:"
            self._warnings.set("save_failed", text, error, project=project.name)

    def _prune_if_due(self, project: Project, schedule: _Schedule) -> None:
        is_due = time.monotonic() > schedule.pruned_at + _PRUNE_SECONDS
        if is_due and project.anchor and self._storage.state() == "mounted":
            schedule.pruned_at = time.monotonic()
            with self._keeper.busy(), self._room.thinning(project):
                project.repository.prune(project.anchor, keep=project.unflushed)

    def _warn_if_overdue(self, project: Project, schedule: _Schedule) -> None:
        limit = _OVERDUE_INTERVALS * max(self.interval, Policy.checkpoint_seconds)
        since, name, kernel = time.monotonic() - limit, project.name, project.kernel
        if schedule.held_up_since < since and self._is_at_work(project):
            text = f"A save or restore of {name!r} has taken over {format_duration(limit)}"
            self._warnings.set("save_slow", f"{text}, so newer work is unsaved.", project=name)
        else:
            self._warnings.clear("save_slow", name)
        is_uncaptured = kernel.is_in_a_cell and kernel.current_at < since
        if is_uncaptured and kernel.running and self._terms.policy.save_variables:
            self._warnings.set(
                "old_variables",
                f"The variables in the checkpoints of {name!r} are over {format_duration(limit)} "
                "old, since no loop of the running cell has finished a turn.",
                project=name,
            )
        else:
            self._warnings.clear("old_variables", name)

    def _is_at_work(self, project: Project) -> bool:
        return any(work.project == project.name for work in self._gate.activities())
