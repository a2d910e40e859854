"""The saves that keep all work out: on request, at rest, and for the last time."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from colab_persist_ext.base.logs import logged, timed
from colab_persist_ext.base.masking import Secrets
from colab_persist_ext.base.processes import open_for_writing
from colab_persist_ext.checkpoints import Kind, Unsaved
from colab_persist_ext.errors import CheckpointError, RuntimeBusyError, StoreError
from colab_persist_ext.events import Listener, Progress, format_names, ignore
from colab_persist_ext.protocol.job_files import store_job
from colab_persist_ext.protocol.records import (
    FileTree,
    JobRecord,
    Preparation,
    ProjectSave,
    Variables,
)
from colab_persist_ext.protocol.wire import SealedError, StoreOfflineError
from colab_persist_ext.stores.base import Storage
from colab_persist_ext.stores.drive_mount import flush_drive, is_mounted
from colab_persist_ext.vm.supervisor import reserve
from colab_persist_ext.vm.supervisor.gate import Gate
from colab_persist_ext.vm.supervisor.keeper import Keeper
from colab_persist_ext.vm.supervisor.projects.installs import Installs
from colab_persist_ext.vm.supervisor.projects.project import Project
from colab_persist_ext.vm.supervisor.projects.projects import Projects
from colab_persist_ext.vm.supervisor.reserve import Reserve
from colab_persist_ext.vm.supervisor.saving.room import Room
from colab_persist_ext.vm.supervisor.warnings import Warnings

_LAST_SAVE_ATTEMPTS = 3
_NAMED = 20
_LOG_TAIL_BYTES = 1 << 20  # A logger that nobody ended must not keep a runtime up for good.
_STILL_WRITTEN_SECONDS = 120
_log = logging.getLogger(__name__)


@dataclass
class Saver:
    _mount: Path
    _storage: Storage
    _secrets: Secrets
    _gate: Gate
    _keeper: Keeper
    _reserve: Reserve
    _warnings: Warnings
    _projects: Projects
    _installs: Installs
    _room: Room
    _last_saves: tuple[ProjectSave, ...] = ()  # Set once, as the gate is sealed.

    def save(self, listener: Listener, message: str) -> tuple[ProjectSave, ...]:
        with self._gate.for_a_client(), self._alone("save"):
            return self._save_durably(
                lambda project: self.save_one(project, "manual", message, listener),
                listener,
                even_if_safe=True,
            )

    def save_after_job(self, project: Project, record: JobRecord) -> None:
        """The record is written under the lock, or a timed save could pass for the job's last."""
        message = f"job {record.id} {record.status}"
        if not self._gate.has_queue():
            with suppress(RuntimeBusyError), self._alone("save", owner=record.id):
                store_job(project.state, record)
                return self._save_unasked({project.name: message})
        with project.lock:  # Other work still needs Drive, so there is no flush yet.
            if self._gate.has_queue(project.name):  # Its kernel is free until this job has saved.
                self._installs.record(project)
                project.save_variables(ignore)
            store_job(project.state, record)
            if self._storage.keeps:
                self.save_one(project, "final", message, ignore)
        return None

    def save_before_work(
        self, listener: Listener, project: str, client: str, is_durable: bool
    ) -> tuple[str, ...]:
        """A failure is a warning, as that of a timed save is. The work can run all the same."""
        target, step = self._projects.ready(project), f"a save of project {project!r}"
        try:
            with self._gate.closed_to(project, "save", step, client), target.lock.held_for(step):
                self._installs.record(target)
                target.save_variables(listener)
                target.record_last_cells(only_captured=True)
                target.gather()
                if target.has_changes():
                    self.save_one(target, "timed", "", listener)
            if is_durable and target.unflushed:
                listener(Progress("checkpoint", "Waiting for Drive to take the upload"))
                self.flush()
        except (CheckpointError, RuntimeBusyError, StoreError, StoreOfflineError) as error:
            text = f"A retry may lack the earlier work of {project!r}, which is not yet safe:"
            self._warnings.set("not_saved_first", text, error, project=project)
        else:
            self._warnings.clear("not_saved_first", project)
        return target.kernel.cells_with_retries

    def flush(self) -> None:
        """Make durable what a client has written to the store through us."""
        with self._gate.for_a_client(), self._alone("save"):
            self._save_unasked({})

    def rest(self, still_seconds: float) -> bool:
        """Save and flush, unless a workspace was written within `still_seconds`.

        A flush unmounts Drive and only a client can mount it, so later writes could not be saved.
        """
        with self._alone("save"):
            projects, since = self._projects.opened(), time.time() - still_seconds
            busy = (project.written_since(since, or_touched=True) for project in projects)
            if self._storage.writes_back and any(busy):
                for project in projects:
                    self._capture(project, ignore)  # The next timed save takes it along.
                return False
            self._save_unasked({})
        return True

    def seal(self, listener: Listener, message: str) -> tuple[ProjectSave, ...]:
        """The last save. Once it has succeeded, and only then, the runtime may be released."""
        with suppress(SealedError), self._gate.for_a_client(), self._alone("stop"):
            saves = self._save_durably(lambda p: self._catch_up(p, message, listener), listener)
            self._close(saves, forewarned=None)
        return self._last_saves

    def seal_unwatched(self, reason: str, idle_since: float | None) -> None:
        """The last save, with no client. So the checkpoint itself names what it may lack."""
        gate, forewarned = self._gate, dict[str, list[str]]()

        def save(project: Project) -> ProjectSave:
            if names := _still_written(project, gate.idle_since()):
                forewarned[project.name] = names
                project.leave_note("tails", self._secrets.mask(_tails_may_lack(names)))
            return self._catch_up(project, reason, ignore)

        with suppress(SealedError), self._alone("stop"):
            if idle_since not in (None, gate.idle_since()):
                raise RuntimeBusyError("The runtime has been used meanwhile.")
            try:
                self._close(self._save_durably(save, ignore), forewarned)
            finally:
                for name in forewarned:  # It is for the last checkpoint alone.
                    self._projects.get(name).drop_note("tails")

    def restore(
        self, listener: Listener, project: str, snapshot: str, overwrite: bool
    ) -> Preparation:
        target = self._projects.get(project)
        with self._gate.for_a_client(), self._gate.closed("restore"), target.lock:
            self._storage.require()
            found = target.repository.find(snapshot)
            undo = None
            if overwrite and target.generation:
                snapshot = found.snapshot  # The save below becomes "latest".
                self._capture(target, listener)
                present = self.save_one(target, "manual", f"before restoring {snapshot}", listener)
                _refuse_stale(present)
                undo = present.checkpoint.snapshot
            return replace(self._projects.restore(target, snapshot, overwrite, listener), undo=undo)

    def save_one(
        self, project: Project, kind: Kind, message: str, listener: Listener
    ) -> ProjectSave:
        """The caller holds the project's lock."""
        self._installs.wait_for_libraries()
        self._storage.require()  # First, since a save that cannot begin is no activity.
        with self._keeper.busy(), timed(_log, f"A {kind} save of {project.name!r}"):
            project.gather()
            image = self._installs.image
            # Writing the image's record must not by itself cause a checkpoint.
            if not image.is_recorded(project.state) and project.has_changes():
                with logged(OSError):
                    image.record(project.state)
            save = project.save(kind, message, listener, self._room.for_save(project))
        self._warnings.clear("save_failed", project.name)
        self._warnings.clear("not_saved_first", project.name)
        return save

    @contextmanager
    def _alone(self, action: str, owner: str | None = None) -> Iterator[None]:
        """Keep out all work and all timed saves, so that Drive can be unmounted."""
        with self._gate.closed(action, owner), ExitStack() as held:
            for project in sorted(self._projects.opened(), key=lambda project: project.name):
                held.enter_context(project.lock.held_for(f"the runtime's {action}"))
            yield

    def _save_unasked(self, messages: Mapping[str, str]) -> None:
        """`messages` label the checkpoints, by project."""

        def save(project: Project) -> ProjectSave:
            return self.save_one(project, "final", messages.get(project.name, "at rest"), ignore)

        self._save_durably(save, ignore)
        for project in self._projects.opened():  # No client sees this save's receipt, so warn.
            last = project.last_variables or Variables()
            lost = {name: why for name, why in last.skipped.items() if name not in last.unloaded}
            if skipped := lost | last.doubtful:
                self._warnings.set(
                    "variables_skipped",
                    f"The checkpoints of {project.name!r} cannot take these variables: "
                    f"{'; '.join(f'{name} ({why})' for name, why in skipped.items())}.",
                    project=project.name,
                )

    def _listing(self, project: Project) -> FileTree | None:
        return project.listing() if self._storage.needs_mount else None

    def _capture(self, project: Project, listener: Listener) -> None:
        self._installs.record(project)
        project.record_last_cells()
        self._warnings.clear("variables_skipped", project.name)
        with self._gate.letting_reads():
            try:
                project.save_variables(listener)
            finally:
                project.gather()

    def _catch_up(self, project: Project, message: str, listener: Listener) -> ProjectSave:
        """Save until nothing is left that a thread or process has written meanwhile."""
        for _ in range(_LAST_SAVE_ATTEMPTS):
            save = self.save_one(project, "final", message, listener)
            _refuse_stale(save)
            if not (late := _worth_staying_for(project.unsaved())):
                return save
        raise _kept_changing(late, save)

    def _close(
        self, saves: Sequence[ProjectSave], forewarned: Mapping[str, list[str]] | None
    ) -> None:
        if self._storage.keeps and not self._storage.needs_mount and is_mounted(self._mount):
            with self._keeper.busy(), self._gate.flushing():
                flush_drive(self._mount)  # A cell has mounted it, for files of its own.
        self._last_saves = tuple(self._confirm(save, forewarned) for save in saves)
        self._gate.seal()

    def _confirm(
        self, save: ProjectSave, forewarned: Mapping[str, list[str]] | None
    ) -> ProjectSave:
        """Raise if files were written during the flush, which is long. No checkpoint has them."""
        project = save.checkpoint.project
        unsaved = self._projects.get(project).unsaved()
        late = _worth_staying_for(unsaved)
        if forewarned is not None:
            late += sorted(unsaved.appended.keys() - {*forewarned.get(project, ()), *late})
        if late:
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
        storage = self._storage
        if not storage.keeps:
            return ()
        projects = self._projects.opened()
        self._reserve.make_room(reserve.ALL)
        failure = None
        for project in projects:
            try:
                self._capture(project, listener)
            except CheckpointError as error:  # The files are saved all the same.
                failure = error
        # Mounting takes a client, so do without it when all is already safe.
        may_skip = not even_if_safe and storage.state() != "mounted"
        if may_skip and not any(p.unflushed or p.has_changes() for p in projects):
            if failure:
                raise failure
            return tuple(
                ProjectSave(p.head, 0, p.last_variables, listing=self._listing(p))
                for p in projects
                if p.head
            )
        mount = storage.mount_id()
        storage.require()
        with self._keeper.busy():
            saves = [save_project(project) for project in projects]
            if failure and not even_if_safe:  # After a flush, no second try could be saved.
                raise failure
            if storage.writes_back:
                listener(Progress("checkpoint", "Waiting for Drive to take the upload"))
                with self._gate.flushing(), timed(_log, "The flush of Drive"):
                    storage.flush()
        if storage.mount_id() != mount:
            raise StoreOfflineError("Drive was mounted anew during the save, and may lack it.")
        for project in projects:
            project.note_flush()
        if failure:
            raise CheckpointError(failure, "The files were saved.")
        return tuple(
            replace(save, checkpoint=project.stamp(save.checkpoint), listing=self._listing(project))
            for project, save in zip(projects, saves, strict=True)
        )


def _still_written(project: Project, idle_since: float | None) -> list[str]:
    """The files written lately while no work ran, or by a process that still has them open."""
    now, idle = time.time(), time.monotonic() - (idle_since or time.monotonic())
    recent = project.written_since(now - _STILL_WRITTEN_SECONDS)
    held = open_for_writing() if recent else set()
    while_idle = set(project.written_since(now - idle)) if recent else set()
    return [path for path in recent if path in while_idle or str(project.folder / path) in held]


def _tails_may_lack(paths: Sequence[str]) -> str:
    return (
        "Something still wrote to these files when the runtime released itself, so they may lack "
        f"their very end: {format_names(paths, _NAMED)}."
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
