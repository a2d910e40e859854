"""Brings projects onto this runtime: files, packages and job records."""

import os
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace

from colab_persist_ext.advice import Advice, Remedy, remedy
from colab_persist_ext.base.locks import Lock
from colab_persist_ext.base.logs import logged
from colab_persist_ext.base.masking import Secrets
from colab_persist_ext.checkpoints.records import Restored
from colab_persist_ext.errors import (
    CheckpointError,
    ColabPersistError,
    InvalidRequestError,
    RuntimeBusyError,
)
from colab_persist_ext.events import Listener, Progress, format_names
from colab_persist_ext.protocol.job_files import read_stored_job, stored_jobs
from colab_persist_ext.protocol.layout import Layout
from colab_persist_ext.protocol.records import (
    History,
    JobRecord,
    KernelAddress,
    KernelTicket,
    Preparation,
    SetupCell,
    Variables,
)
from colab_persist_ext.protocol.terms import Terms
from colab_persist_ext.protocol.wire import SavingError, UnpreparedError
from colab_persist_ext.stores.base import Storage
from colab_persist_ext.stores.history import list_history, passed_over
from colab_persist_ext.vm.kernels import Kernel
from colab_persist_ext.vm.loops import folders
from colab_persist_ext.vm.supervisor.gate import Gate
from colab_persist_ext.vm.supervisor.keeper import Keeper
from colab_persist_ext.vm.supervisor.projects.elsewhere import content_lock
from colab_persist_ext.vm.supervisor.projects.installs import Installs
from colab_persist_ext.vm.supervisor.projects.project import Project
from colab_persist_ext.vm.supervisor.projects.tenancy import Tenancy
from colab_persist_ext.vm.supervisor.projects.variables import Step, losses_of
from colab_persist_ext.vm.supervisor.warnings import Warnings

_STARTING_OVER = Advice(
    "No checkpoint of this project reached Drive whole, so its workspace starts empty.",
    remedy("{} names the incomplete ones.", "checkpoints"),
    remedy("{} makes one that Drive confirms.", "save"),
    kind="starting_over",
)


@dataclass
class Projects:
    _layout: Layout
    _terms: Terms
    _storage: Storage
    _secrets: Secrets
    _gate: Gate
    _keeper: Keeper
    _installs: Installs
    _warnings: Warnings

    def __post_init__(self) -> None:
        self._tenancy = Tenancy(self._layout)
        self._life = os.urandom(4).hex()  # Tells this supervisor from one that was killed.
        self._lock = Lock()  # Owns the next.
        self._projects: dict[str, Project] = {}
        for folder in self._layout.home.glob("projects/*"):
            if self._layout.generation(folder.name).exists():
                self.get(folder.name)

    def get(self, name: str) -> Project:
        with self._lock:
            if name not in self._projects:
                needs = self._layout, self._terms, self._storage, self._secrets
                self._projects[name] = Project(name, *needs)
            return self._projects[name]

    def opened(self) -> list[Project]:
        with self._lock:
            return [project for project in self._projects.values() if project.generation]

    def ready(self, name: str, generation: str | None = None, has_client: bool = True) -> Project:
        """The project, if work may start in it now, and it is as the client last saw it."""
        project = self.get(name)
        if not project.generation or generation not in (None, self.generation_of(project)):
            raise UnpreparedError(f"Project {name!r} is not prepared on this runtime.")
        if has_client or self._storage.state() != "broken":  # Only a client could mend that.
            self._storage.require_for_work()
        return project

    def generation_of(self, project: Project) -> str:
        """What a client gives with its work, to show that it knows the project as it now is."""
        return self._life + project.generation

    def remembers(self, generation: str) -> bool:
        """Whether this supervisor, rather than one before it, gave out `generation`."""
        return generation.startswith(self._life)

    def register_kernel(self, project: str, kernel: KernelAddress, is_blank: bool) -> KernelTicket:
        """A new kernel takes no cell before it has the stored variables, or it would save none."""
        target = self.get(project)
        awaits = is_blank and (target.variables.are_stored or target.kernel.has_unsaved_cells)
        target.kernel.register(Kernel(**vars(kernel)), awaits)
        return KernelTicket(target.view(), awaits)

    def load_variables(self, listener: Listener, project: str, client: str) -> Variables | None:
        target = self.get(project)
        with (
            self._gate.working("restore", project, client),
            target.lock.held_for(_restoring(project)),
        ):
            if target.kernel.running:
                return None
            if not (kernel := target.kernel.newcomer):
                raise UnpreparedError(f"Project {project!r} has no kernel.")
            target.last_variables = loaded = target.variables.load(kernel, False, listener)
            return loaded and replace(
                loaded, newer_cells=target.kernel.take_unsaved_cells(loaded.saved_at)
            )

    def note_capture(self, project: str, variables: Variables | None, failure: str | None) -> None:
        target = self.get(project)
        if variables is None:
            text = f"Timed checkpoints of {project!r} keep older variables:"
            self._warnings.set("capture_failed", text, failure, project=project)
            return
        self._warnings.clear("capture_failed", project)
        if losses := losses_of(variables):
            text = f"Timed checkpoints of {project!r} lack some values."
            self._warnings.set("variables_skipped", text, losses, project=project)
        else:
            self._warnings.clear("variables_skipped", project)
        target.kernel.note_capture(variables.saved_at or 0)

    def note_environment(self, project: str, variables: dict[str, str]) -> None:
        self.get(project).kernel.note_environment(variables)

    def edit_setup(
        self, project: str, cell: SetupCell | None, remove: bool
    ) -> tuple[SetupCell, ...]:
        if cell and any(secret in cell.code for secret in self._secrets.searched()):
            raise InvalidRequestError("This setup cell holds a secret. Read it from os.environ.")
        target = self.ready(project)
        with target.lock if cell else nullcontext():
            return target.setup.edit(cell, remove)

    def run_setup(self, listener: Listener, project: str, client: str) -> tuple[str, ...]:
        target = self.get(project)
        if not (kernel := target.kernel.running or target.kernel.newcomer):
            raise UnpreparedError(f"Project {project!r} has no kernel.")
        with self._gate.working("setup", project, client), target.lock.held_for("setup cells"):
            return tuple(self._secrets.mask(target.setup.run(kernel, target.variables, listener)))

    def dismiss_kernel(
        self, listener: Listener, project: str, client: str, fresh: bool
    ) -> Variables | None:
        """Let go of a kernel that its client will restart. Returns the variables that it saved."""
        step = f"a restart of project {project!r}"
        with (
            self._gate.closed_to(project, "restart", step, client),
            self.get(project).lock.held_for(step),
        ):
            target = self.ready(project)
            target.last_variables = None
            if not (fresh or target.variables.is_stuck):
                target.save_variables(listener)
            target.variables.forget_failures()
            kernel = target.kernel.running
            target.dismiss_kernel()
            if kernel and target.variables.is_stuck:
                kernel.kill()
            if fresh:
                target.variables.discard()
                target.kernel.note_saved(is_whole=True)  # Nothing is left to be lost.
            return target.last_variables

    def interrupt_variables(self, id: str | None = None) -> tuple[str, ...]:
        """Interrupt the saving or loading of variables, or one such step. Returns their names."""
        steps = [step for step in self.steps() if id in (None, step.id)]
        for step in steps:
            step.interrupt()
        return tuple(map(str, steps))

    def steps(self) -> list[Step]:
        return [step for project in self.opened() if (step := project.variables.step)]

    def prepare(
        self,
        listener: Listener,
        project: str,
        client: str,
        was_durable: bool,
        in_content: bool = False,
        in_use: tuple[str, ...] = (),
        was_announced: bool = True,
    ) -> Preparation:
        """On a project's first use, restore its newest checkpoint.

        `was_durable` says whether the client knows of one that the store has confirmed.
        """
        target = self.get(project)
        must_move = in_content and self._layout.tenant != project
        if target.generation and was_announced and not must_move:
            return self._describe(target)
        step = _restoring(project)
        with (
            self._gate.closed_to(project, "move the project into /content", step, client)
            if must_move
            else self._gate.working("restore", project, client)
        ):
            if must_move:
                self._evict_tenant(project, in_use, client, listener)
                self._require_way_in(target, self.opened())
            with target.lock.held_for(step):
                if is_opening := not target.generation:
                    target.opening = self._open(target, was_durable, listener)
                if must_move:
                    self._move_in(target)
                now = self._describe(target)
        if target.opening is None or (was_announced and not is_opening):
            return now
        return replace(
            target.opening,
            generation=now.generation,
            path=now.path,
            has_kernel=now.has_kernel,
            is_in_content=now.is_in_content,
        )

    def history(
        self, listener: Listener, project: str, client: str, verify: bool, prune: bool
    ) -> History:
        self._storage.require()
        target = self.get(project)
        if not (verify or prune):
            return list_history(target.repository, target.stamp)
        with (
            self._gate.working("check", project, client),
            target.lock.held_for("a check of checkpoints"),
        ):
            return list_history(target.repository, target.stamp, verify, prune, listener)

    def stored_job(self, project: str, id: str) -> JobRecord | None:
        self._storage.require()
        return read_stored_job(self.get(project).repository, id)

    def restore(
        self, project: Project, snapshot: str, overwrite: bool, listener: Listener
    ) -> Preparation:
        """The caller holds the project's lock, and keeps other work out of the project."""
        self._storage.require()
        if project.generation:
            project.gather()
        if project.generation and not overwrite and _holds_files(project):
            raise InvalidRequestError(
                f"The workspace of {project.name!r} is not empty.",
                _roll_back("Roll it back with {}, which saves it first.", project, snapshot),
                remedy("Or restore elsewhere with {}.", to=None),
            )
        with self._keeper.busy(), ThreadPoolExecutor(1) as pool, project.holding_state():
            early = pool.submit(self._installs.reinstall_from_store, project, snapshot)
            restored = self._restore_files(project, snapshot, overwrite, listener)
            elsewhere, in_the_way = self._place_files(project, overwrite) if restored else ((), [])
            if restored and not early.done():
                listener(Progress("restore", "Installing packages"))
            installed, failures = self._installs.finish(project, early.result())
            if restored is None and self._storage.twin_holds(project.name):
                raise self._storage.wrong_twin(project.name)
            folders.cut_off_all(self._layout.loops(project.name))
            project.kernel.reload_log()
            project.opening = None
            project.open()
        if restored is None:
            return replace(self._describe(project), is_new=True)
        if restored.checkpoint.snapshot not in project.unflushed:
            project.anchor = restored.checkpoint.snapshot
        warnings = [*passed_over(restored), *self._installs.image.changes_since(project.state)]
        if in_the_way:
            text = (
                "Another project on this runtime has other files under /content at "
                f"{format_names(in_the_way)}. Checkpoint {restored.checkpoint.snapshot} keeps this "
                "project's, and a runtime of its own restores them."
            )
            warnings.append(Advice(text, kind="files_in_the_way"))
        if self._tenancy.has_asked(project) and project.folder == project.root:
            text = f"/content is taken, so the files of {project.name!r} are in {project.root}."
            warnings.append(Advice(text, kind="content_taken"))
        if len(heads := project.repository.listing().heads) > 1:
            other = next(head for head in heads if head != restored.checkpoint.snapshot)
            text = f"Two computers saved {project.name!r} apart, and both histories are kept: "
            step = _roll_back("{} moves to another.", project, other)
            warnings.append(Advice(f"{text}{', '.join(heads)}.", step, kind="forked_history"))
        variables = _reload_variables(project, listener)
        return replace(
            self._describe(project),
            restored=project.stamp(restored.checkpoint),
            variables=variables,
            packages=installed,
            files_elsewhere=elsewhere,
            jobs=stored_jobs(project.state),
            warnings=(*warnings, *failures, *project.take_notes()),
        )

    def _restore_files(
        self, project: Project, snapshot: str, overwrite: bool, listener: Listener
    ) -> Restored | None:
        overwrite |= project.claim_folder()
        if was_tenant := self._layout.tenant == project.name:
            with content_lock:
                self._tenancy.move_out(project)
        try:
            return project.workspace.restore(snapshot, replace=overwrite, listener=listener)
        except BaseException:
            if was_tenant:
                with content_lock:
                    self._tenancy.move_in(project)
            raise

    def _place_files(self, project: Project, overwrite: bool) -> tuple[tuple[str, ...], list[str]]:
        """Returns what came back under /content, and what could not."""
        tenancy = self._tenancy
        with content_lock:
            if tenancy.has_asked(project) and not tenancy.obstacle(project, self.opened()):
                tenancy.move_in(project)
            if self._layout.tenant:
                return (), sorted(path.name for path in project.state.glob("content/*"))
            return tenancy.put_back(project, overwrite)

    def _open(self, project: Project, was_durable: bool, listener: Listener) -> Preparation:
        if not self._storage.keeps:
            project.open()
            return self._describe(project)
        try:
            return self.restore(project, "latest", False, listener)
        except CheckpointError:
            # A reclaim before the first flush leaves only torn ones, for good.
            is_torn = self._storage.writes_back and not was_durable
            if not is_torn or project.repository.listing().checkpoints:
                raise
        project.open()
        return replace(self._describe(project), warnings=(_STARTING_OVER,))

    def _evict_tenant(
        self, newcomer: str, in_use: tuple[str, ...], client: str, listener: Listener
    ) -> None:
        """A project that nobody is using leaves /content, with its variables saved."""
        if (name := self._layout.tenant) is None or name in (newcomer, *in_use):
            return
        tenant, step = self.get(name), f"the move of project {name!r} out of /content"
        closed = self._gate.closed_to(name, "move", step, client)
        with logged(RuntimeBusyError, SavingError), closed, tenant.lock.held_for(step):
            if self._layout.tenant != name:
                return
            self._installs.record(tenant)
            tenant.save_variables(listener)
            if kernel := tenant.kernel.running:
                tenant.dismiss_kernel()
                kernel.kill()  # Its threads and processes would write among the newcomer's files.
            with content_lock:
                self._tenancy.move_out(tenant)

    def _move_in(self, project: Project) -> None:
        with content_lock:
            if self._tenancy.other_user(project, ()):  # It came while this one was restored.
                self._require_way_in(project, ())
            if not self._tenancy.obstacle(project, ()):
                self._tenancy.move_in(project)

    def _require_way_in(self, project: Project, opened: Collection[Project]) -> None:
        with content_lock:
            obstacle = self._tenancy.obstacle(project, opened)
        if obstacle and self._layout.tenant != project.name:
            raise InvalidRequestError(
                f"Project {project.name!r} cannot work in /content on this runtime, so nothing "
                f"was run. {obstacle}.",
                remedy("Give it a runtime of its own with {}.", runtime="NAME"),
            )

    def _describe(self, project: Project) -> Preparation:
        return Preparation(
            self.generation_of(project),
            str(project.folder),
            bool(project.kernel.running),
            has_setup=bool(project.setup.edit(None, False)),
            is_in_content=project.folder != project.root,
            standings=folders.standings(self._layout.loops(project.name)),
        )


def _reload_variables(project: Project, listener: Listener) -> Variables | None:
    """Load restored variables into a kernel that is running. If that fails, the kernel must go."""
    if not (kernel := project.kernel.running):
        return None
    try:
        project.last_variables = project.variables.load(kernel, True, listener)
    except ColabPersistError as error:
        project.dismiss_kernel()
        kernel.kill()
        return Variables(skipped={"for now": Advice(error).cause.rstrip(".")})
    return project.last_variables


def _restoring(project: str) -> str:
    return f"the restore of project {project!r}"


def _roll_back(sentence: str, project: Project, snapshot: str) -> Remedy:
    return remedy(sentence, "restore", snapshot=snapshot, project=project.name, replace=True)


def _holds_files(project: Project) -> bool:
    return any(path.is_symlink() or not path.is_dir() for path in project.root.rglob("*"))
