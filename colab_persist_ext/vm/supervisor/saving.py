"""The saves that keep all work out: on request, at rest, and for the last time."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from colab_persist_ext.checkpoints import Unsaved
from colab_persist_ext.errors import CheckpointError
from colab_persist_ext.events import Listener, Progress, ignore
from colab_persist_ext.vm.records import Preparation, ProjectSave
from colab_persist_ext.vm.supervisor.context import Context
from colab_persist_ext.vm.supervisor.installs import Installs
from colab_persist_ext.vm.supervisor.project import Project, SaveKind
from colab_persist_ext.vm.supervisor.projects import Projects
from colab_persist_ext.vm.wire import SealedError, StoreOfflineError

_LAST_SAVE_ATTEMPTS = 3
_LOG_TAIL_BYTES = 1 << 20  # A logger that nobody ended must not keep a runtime up for good.


class Saver:
    def __init__(self, context: Context, projects: Projects, installs: Installs) -> None:
        self._context = context
        self._projects = projects
        self._installs = installs
        self._last_saves: tuple[ProjectSave, ...] = ()

    def save(self, message: str, listener: Listener) -> tuple[ProjectSave, ...]:
        with self._context.gate.exclusive("save"):
            self._context.gate.touch()
            return self._save_durably(
                lambda project: self.save_one(project, "manual", message, listener),
                listener,
                even_if_safe=True,
            )

    def save_at_rest(self, message: str, owner: str | None = None) -> tuple[ProjectSave, ...]:
        with self._context.gate.exclusive("save", owner):
            return self._save_durably(
                lambda project: self.save_one(project, "final", message, ignore), ignore
            )

    def rest(self, still_seconds: float) -> bool:
        """Save and flush, unless a workspace was written within `still_seconds`.

        A flush unmounts Drive and only a client can mount it, so later writes could not be saved.
        """
        storage = self._context.storage
        if storage and storage.writes_back:
            with self._context.gate.exclusive("save"), self._context.store_lock:
                projects = self._projects.opened()
                if any(time.time() - p.workspace.written_at() < still_seconds for p in projects):
                    for project in projects:
                        self._capture(project, ignore)  # The next timed save takes it along.
                    return False
        self.save_at_rest("at rest")
        return True

    def seal(self, message: str, listener: Listener) -> tuple[ProjectSave, ...]:
        """The last save. Once it has succeeded, and only then, the runtime may be released."""
        with suppress(SealedError), self._context.gate.exclusive("stop"):
            saves = self._save_durably(lambda p: self._catch_up(p, message, listener), listener)
            self._last_saves = tuple(map(self._confirm, saves))
            self._context.gate.seal()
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
        with self._context.store_lock:
            project.storage.require()  # First, since a save that cannot begin is no activity.
            with self._context.keeper.busy():
                save = project.save(kind, message, listener)
        self._context.warnings.pop(project.name, None)
        return save

    def _capture(self, project: Project, listener: Listener) -> None:
        self._installs.record(project)
        project.capture_variables(listener)

    def _catch_up(self, project: Project, message: str, listener: Listener) -> ProjectSave:
        """Save until nothing is left that a thread or process has written meanwhile."""
        for _ in range(_LAST_SAVE_ATTEMPTS):
            save = self.save_one(project, "final", message, listener)
            _refuse_stale(save)
            if not (late := _worth_staying_for(project.unsaved())):
                return save
        raise _kept_changing(late, save)

    def _confirm(self, save: ProjectSave) -> ProjectSave:
        """A flush can take long, and what was written during it is in no checkpoint."""
        unsaved = self._projects.get(save.checkpoint.project).unsaved()
        if late := _worth_staying_for(unsaved):
            raise StoreOfflineError(
                f"{', '.join(late[:5])} changed after the last save. End the process that writes."
            )
        return replace(save, growing=tuple(unsaved.appended))

    def _save_durably(
        self,
        save_project: Callable[[Project], ProjectSave],
        listener: Listener,
        even_if_safe: bool = False,
    ) -> tuple[ProjectSave, ...]:
        storage = self._context.storage
        if storage is None:
            return ()
        with self._context.store_lock:
            projects = self._projects.opened()
            for project in projects:
                self._capture(project, listener)
            # Mounting takes a client, so do without it when all is already safe.
            may_skip = not even_if_safe and storage.state() != "mounted"
            if may_skip and not any(p.unflushed or p.has_changes() for p in projects):
                return tuple(ProjectSave(p.head) for p in projects if p.head)
            mount = storage.mount_id()
            storage.require()
            with self._context.keeper.busy():
                saves = [save_project(project) for project in projects]
                if storage.writes_back:
                    listener(Progress("checkpoint", "Waiting for Drive to take the upload"))
                    with self._context.gate.flushing():
                        storage.flush()
            if storage.mount_id() != mount:
                raise StoreOfflineError("Drive was mounted anew during the save, and may lack it.")
            for project in projects:
                project.note_flush()
            return tuple(
                replace(save, checkpoint=project.stamp(save.checkpoint))
                for project, save in zip(projects, saves, strict=True)
            )


def _worth_staying_for(unsaved: Unsaved) -> list[str]:
    grown = [path for path, gain in unsaved.appended.items() if gain > _LOG_TAIL_BYTES]
    return [*unsaved.written, *grown]


def _refuse_stale(save: ProjectSave) -> None:
    if save.checkpoint.stale:
        raise _kept_changing(save.checkpoint.stale, save)


def _kept_changing(paths: Sequence[str], save: ProjectSave) -> CheckpointError:
    return CheckpointError(
        f"{', '.join(paths[:5])} kept changing during the save, so checkpoint "
        f"{save.checkpoint.snapshot} lacks the latest version. End the process that writes it."
    )
