"""Every way in which a runtime saves: on a timer, on request, and for the last time."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from colab_persist_ext.checkpoints import Pacer
from colab_persist_ext.errors import CheckpointError, ColabPersistError
from colab_persist_ext.events import Listener, Progress, ignore
from colab_persist_ext.vm.records import Preparation, ProjectSave
from colab_persist_ext.vm.supervisor.context import Context
from colab_persist_ext.vm.supervisor.installs import Installs
from colab_persist_ext.vm.supervisor.project import Project, SaveKind
from colab_persist_ext.vm.supervisor.projects import Projects
from colab_persist_ext.vm.wire import SealedError, StoreOfflineError

_PRUNE_SECONDS = 3600


class Saver:
    def __init__(self, context: Context, projects: Projects, installs: Installs) -> None:
        self._context = context
        self._projects = projects
        self._installs = installs
        self._job_intervals: dict[str, float] = {}
        self._pruned_at: dict[str, float] = {}
        self._last_saves: tuple[ProjectSave, ...] = ()
        self._budget = context.policy.checkpoint_gib_per_hour
        self._pacer = Pacer(context.policy.checkpoint_seconds, int(self._budget * 2**30))
        self._lock = threading.Lock()

    def save(self, message: str, listener: Listener) -> tuple[ProjectSave, ...]:
        with self._context.gate.exclusive("save"):
            self._context.gate.touch()
            return self._save_durably("manual", message, listener)

    def save_at_rest(self, message: str, owner: str | None = None) -> tuple[ProjectSave, ...]:
        with self._context.gate.exclusive("save", owner):
            return self._save_durably("final", message, ignore)

    def seal(self, message: str, listener: Listener) -> tuple[ProjectSave, ...]:
        """The last save. Once it has succeeded, and only then, the runtime may be released."""
        try:
            with self._context.gate.exclusive("stop"):
                saves = self._save_durably("final", message, listener)
                for save in saves:
                    _refuse_stale(save)
                self._last_saves = saves
                self._context.gate.seal()
        except SealedError:
            pass
        return self._last_saves

    def restore(
        self, project: str, snapshot: str, overwrite: bool, listener: Listener
    ) -> Preparation:
        target = self._projects.get(project)
        with self._context.gate.exclusive("restore"), self._context.store_lock:
            self._context.gate.touch()
            target.storage.require()
            found = target.repository.find(snapshot)
            if overwrite and target.generation:
                snapshot = found.snapshot  # The save below becomes "latest".
                self._capture(target, listener)
                present = self.save_one(target, "manual", f"before restoring {snapshot}", listener)
                _refuse_stale(present)
            return self._projects.restore(target, snapshot, overwrite, listener)

    def save_one(
        self, project: Project, kind: SaveKind, message: str, listener: Listener
    ) -> ProjectSave:
        self._installs.wait_for_libraries()
        with self._context.store_lock, self._context.keeper.busy():
            project.storage.require()
            save = project.save(kind, message, listener)
        self._context.warnings.pop(project.name, None)
        return save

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

    def run_timer(self) -> None:
        last = time.monotonic()
        while self._context.storage and self._context.gate.sealed_at is None:
            # In steps, since a setting or a job may shorten the interval meanwhile.
            if (wait := last + self.interval - time.monotonic()) > 0:
                time.sleep(min(wait, 1))
                continue
            last = time.monotonic()
            written = sum(self._save_on_timer(project) for project in self._projects.opened())
            with self._lock:
                self._pacer.record(written, time.monotonic())

    def _save_on_timer(self, project: Project) -> int:
        warnings = self._context.warnings
        try:
            with self._context.store_lock:
                self._prune_if_due(project)
                self._installs.record(project)
                if self._context.gate.sealed_at is not None or not project.has_changes():
                    return 0
                save = self.save_one(project, "timed", "", ignore)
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

    def _capture(self, project: Project, listener: Listener) -> None:
        self._installs.record(project)
        project.capture_variables(listener)

    def _save_durably(
        self, kind: SaveKind, message: str, listener: Listener
    ) -> tuple[ProjectSave, ...]:
        storage = self._context.storage
        if storage is None:
            return ()
        with self._context.store_lock, self._context.keeper.busy():
            projects = self._projects.opened()
            for project in projects:
                self._capture(project, listener)
            # Mounting takes a client, so do without it when all is already safe.
            may_skip = kind == "final" and storage.state() != "mounted"
            if may_skip and not any(p.unflushed or p.has_changes() for p in projects):
                return tuple(ProjectSave(p.head) for p in projects if p.head)
            mount = storage.mount_id()
            storage.require()
            saves = [self.save_one(project, kind, message, listener) for project in projects]
            if storage.writes_back:
                listener(Progress("checkpoint", "Waiting for Drive to take the upload"))
                storage.flush()
            if storage.mount_id() != mount:
                raise StoreOfflineError("Drive was mounted anew during the save, and may lack it.")
            for project in projects:
                project.note_flush()
            return tuple(
                replace(save, checkpoint=project.stamp(save.checkpoint))
                for project, save in zip(projects, saves, strict=True)
            )


def _refuse_stale(save: ProjectSave) -> None:
    if stale := save.checkpoint.stale:
        raise CheckpointError(
            f"{', '.join(stale[:5])} kept changing during the save, so checkpoint "
            f"{save.checkpoint.snapshot} lacks the latest version. End the process that writes it."
        )
