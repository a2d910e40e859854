"""The saves that run beside work: on a timer, within a budget, and thinned as they age."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from colab_persist_ext.checkpoints import Pacer
from colab_persist_ext.errors import ColabPersistError
from colab_persist_ext.events import ignore
from colab_persist_ext.vm.supervisor.context import Context
from colab_persist_ext.vm.supervisor.projects.installs import Installs
from colab_persist_ext.vm.supervisor.projects.project import Project
from colab_persist_ext.vm.supervisor.projects.projects import Projects
from colab_persist_ext.vm.supervisor.saving.saver import Saver

_PRUNE_SECONDS = 3600


class Timer:
    def __init__(
        self, context: Context, projects: Projects, installs: Installs, saver: Saver
    ) -> None:
        self._context = context
        self._projects = projects
        self._installs = installs
        self._saver = saver
        self._job_intervals: dict[str, float] = {}
        self._pruned_at: dict[str, float] = {}
        self._budget = context.policy.checkpoint_gib_per_hour
        self._pacer = Pacer(context.policy.checkpoint_seconds, int(self._budget * 2**30))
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
        policy = self._context.policy
        base = min(list(self._job_intervals.values()), default=policy.checkpoint_seconds)
        with self._lock:
            if policy.checkpoint_gib_per_hour != self._budget:
                self._budget = policy.checkpoint_gib_per_hour
                self._pacer = Pacer(base, int(self._budget * 2**30))
            self._pacer.base = base
            return self._pacer.interval

    def run(self) -> None:
        last = time.monotonic()
        while self._context.storage and self._context.gate.sealed_at is None:
            # In steps, since a setting or a job may shorten the interval meanwhile.
            if (wait := last + self.interval - time.monotonic()) > 0:
                time.sleep(min(wait, 1))
                continue
            last = time.monotonic()
            written = sum(self._save(project) for project in self._projects.opened())
            with self._lock:
                self._pacer.record(written, time.monotonic())

    def _save(self, project: Project) -> int:
        warnings = self._context.warnings
        try:
            with self._context.store_lock:
                self._prune_if_due(project)
                self._installs.record(project)
                if self._context.gate.sealed_at is not None or not project.has_changes():
                    return 0
                save = self._saver.save_one(project, "timed", "", ignore)
        except Exception as error:
            warnings[project.name] = f"Timed checkpoints of {project.name!r} are failing: {error}"
            return 0
        return save.bytes_written

    def _prune_if_due(self, project: Project) -> None:
        due = time.monotonic() > self._pruned_at.get(project.name, -float("inf")) + _PRUNE_SECONDS
        if due and project.anchor and project.storage.state() == "mounted":
            self._pruned_at[project.name] = time.monotonic()
            try:
                with self._context.keeper.busy():
                    project.repository.prune(project.anchor, keep=project.unflushed)
                self._context.warnings.pop(f"prune {project.name}", None)
            except ColabPersistError as error:
                text = f"Old checkpoints of {project.name!r} were not thinned: {error}"
                self._context.warnings[f"prune {project.name}"] = text
