"""The saves that run beside work: on a timer, within a budget, and thinned as they age."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from colab_persist_ext.checkpoints import Pacer
from colab_persist_ext.errors import ColabPersistError
from colab_persist_ext.events import ignore
from colab_persist_ext.stores.base import Storage
from colab_persist_ext.vm.supervisor.admission import Gate, Keeper
from colab_persist_ext.vm.supervisor.projects.installs import Installs
from colab_persist_ext.vm.supervisor.projects.project import Project
from colab_persist_ext.vm.supervisor.projects.projects import Projects
from colab_persist_ext.vm.supervisor.saving.saver import Saver
from colab_persist_ext.vm.supervisor.warnings import Warnings
from colab_persist_ext.vm.terms import Terms

_PRUNE_SECONDS = 3600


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

    def __post_init__(self) -> None:
        self._saved_at = time.monotonic()
        self._job_intervals: dict[str, float] = {}
        self._pruned_at: dict[str, float] = {}
        self._budget = self._terms.policy.checkpoint_gib_per_hour
        self._pacer = Pacer(self._terms.policy.checkpoint_seconds, int(self._budget * 2**30))
        self._lock = threading.Lock()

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
        """The real time between timed saves, after stretching it to fit the budget."""
        policy = self._terms.policy
        base = min(list(self._job_intervals.values()), default=policy.checkpoint_seconds)
        with self._lock:
            if policy.checkpoint_gib_per_hour != self._budget:
                self._budget = policy.checkpoint_gib_per_hour
                self._pacer = Pacer(base, int(self._budget * 2**30))
            self._pacer.base = base
            return self._pacer.interval

    def tick(self) -> None:
        is_due = time.monotonic() >= self._saved_at + self.interval
        if is_due and self._storage.keeps and self._gate.sealed_at is None:
            self._saved_at = time.monotonic()
            written = sum(self._save(project) for project in self._projects.opened())
            with self._lock:
                self._pacer.record(written, time.monotonic())

    def _save(self, project: Project) -> int:
        try:
            with self._storage.lock:
                self._prune_if_due(project)
                self._installs.record(project)
                if self._gate.sealed_at is not None or not project.has_changes():
                    return 0
                save = self._saver.save_one(project, "timed", "", ignore)
        except Exception as error:
            text = f"Timed checkpoints of {project.name!r} are failing:"
            self._warnings.set("save_failed", text, error, project=project.name)
            return 0
        return save.bytes_written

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
