"""Brings projects onto this runtime: files, packages and job records."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from colab_persist_ext.errors import CheckpointError, ColabPersistError, InvalidRequestError
from colab_persist_ext.events import Listener, Progress
from colab_persist_ext.protocol.records import Activity, Preparation, Variables
from colab_persist_ext.protocol.wire import UnpreparedError
from colab_persist_ext.vm.job_files import stored_jobs
from colab_persist_ext.vm.kernels import KernelAddress
from colab_persist_ext.vm.supervisor.context import Context
from colab_persist_ext.vm.supervisor.projects.installs import Installs
from colab_persist_ext.vm.supervisor.projects.project import Project
from colab_persist_ext.vm.supervisor.projects.variables import Step

_STARTING_OVER = (
    "No checkpoint of this project reached Drive whole, so its workspace starts empty. "
    "%colab_checkpoints names the torn ones, and %colab_save makes one that Drive confirms."
)


class Projects:
    def __init__(self, context: Context, installs: Installs) -> None:
        self._context = context
        self._installs = installs
        self._life = os.urandom(4).hex()
        self._lock = threading.Lock()
        known = (context.layout.home / "projects").glob("*/generation")
        self._projects = {file.parent.name: Project(file.parent.name, context) for file in known}

    def get(self, name: str) -> Project:
        with self._lock:
            if name not in self._projects:
                self._projects[name] = Project(name, self._context)
            return self._projects[name]

    def opened(self) -> list[Project]:
        with self._lock:
            return [project for project in self._projects.values() if project.generation]

    def ready(self, name: str, generation: str | None = None) -> Project:
        """The project, if work may start in it now, and it is as the client last saw it."""
        project = self.get(name)
        if not project.generation or generation not in (None, self._generation(project)):
            raise UnpreparedError(f"Project {name!r} is not prepared on this runtime.")
        if self._context.storage:
            self._context.storage.require()
        return project

    def remembers(self, generation: str) -> bool:
        """Whether this supervisor, rather than one before it, gave out `generation`."""
        return generation.startswith(self._life)

    def register_kernel(
        self, project: str, kernel: KernelAddress, is_blank: bool
    ) -> dict[str, Any]:
        """A kernel counts as the project's only with its variables, or it would save none."""
        target = self.get(project)
        if awaits := is_blank and target.variables.are_stored:
            target.new_kernel = kernel
        else:
            target.register_kernel(kernel)
        return {"surroundings": target.surroundings(), "awaits_variables": awaits}

    def load_variables(self, project: str, client: str, listener: Listener) -> Variables | None:
        target = self.get(project)
        activity = Activity(f"restore-{os.urandom(3).hex()}", "transfer", project, client)
        with self._context.gate.working(activity), self._context.store_lock:
            if target.kernel:
                return None
            if not (target.new_kernel and target.new_kernel.is_alive()):
                raise UnpreparedError(f"Project {project!r} has no kernel.")
            target.last_variables = target.variables.load(target.new_kernel, False, listener)
            return target.last_variables

    def dismiss_kernel(
        self, project: str, client: str, fresh: bool, listener: Listener
    ) -> Variables | None:
        """Before a restart. Returns what was saved of the kernel's variables, if any had to be."""
        gate = self._context.gate
        activity = Activity(f"restart-{os.urandom(3).hex()}", "transfer", project, client)
        with gate.working(activity), self._context.store_lock:
            target = self.ready(project)
            gate.refuse_if_busy("restart", activity.id, project)
            target.last_variables = None
            if fresh:
                target.variables.discard()
            elif not target.variables.is_stuck:
                target.capture_variables(listener)
            target.variables.pardon()
            if kernel := target.kernel:
                target.dismiss_kernel()
                if target.variables.is_stuck:
                    kernel.kill()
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
        self, project: str, client: str, listener: Listener, was_durable: bool = True
    ) -> Preparation:
        """On a project's first use, restore its newest checkpoint.

        `was_durable` says whether the client knows of one that the store has confirmed.
        """
        target = self.get(project)
        if not target.generation:
            activity = Activity(f"restore-{os.urandom(3).hex()}", "transfer", project, client)
            with self._context.gate.working(activity), self._context.store_lock:
                if self._context.storage is None:
                    target.open()
                elif not target.generation:
                    try:
                        return self.restore(target, "latest", False, listener)
                    except CheckpointError:
                        if was_durable or not _has_only_torn_checkpoints(target):
                            raise
                    target.open()
                    return replace(self._describe(target), warnings=(_STARTING_OVER,))
        return self._describe(target)

    def restore(
        self, project: Project, snapshot: str, overwrite: bool, listener: Listener
    ) -> Preparation:
        """The caller holds the store lock, and keeps other work out of the project."""
        project.storage.require()
        if project.generation and not overwrite and _holds_files(project):
            raise InvalidRequestError(
                f"The workspace of {project.name!r} is not empty. Roll it back with "
                "%colab_restore --replace, which saves it first, or restore elsewhere with --to."
            )
        with self._context.keeper.busy(), ThreadPoolExecutor(1) as pool:
            early = pool.submit(self._installs.reinstall_from_store, project, snapshot)
            restored = project.workspace.restore(snapshot, replace=overwrite, listener=listener)
            if restored and not early.done():
                listener(Progress("restore", "Installing packages"))
            installed, failures = self._installs.finish(project, early.result())
        if restored is None:
            project.storage.refuse_foreign(project.name)
        project.open()
        if restored is None:
            return self._describe(project)
        if restored.checkpoint.snapshot not in project.unflushed:
            project.anchor = restored.checkpoint.snapshot
        warnings = [f"Passed over checkpoint {reason}" for reason in restored.passed_over]
        if len(heads := project.repository.listing().heads) > 1:
            warnings.append(
                f"Two computers saved {project.name!r} apart, and both histories are kept: "
                f"{', '.join(heads)}. %colab_restore ID --replace moves to another."
            )
        variables = _reload_variables(project, listener)
        return replace(
            self._describe(project),
            restored=project.stamp(restored.checkpoint),
            variables=variables,
            packages=installed,
            jobs=stored_jobs(project.state),
            warnings=(*warnings, *failures, *project.take_notes()),
        )

    def _describe(self, project: Project) -> Preparation:
        return Preparation(self._generation(project), str(project.root), bool(project.kernel))

    def _generation(self, project: Project) -> str:
        return self._life + project.generation


def _reload_variables(project: Project, listener: Listener) -> Variables | None:
    """Into the kernel that a rollback finds running. If that fails, the kernel must go."""
    if not (kernel := project.kernel) or not project.variables.are_stored:
        return None
    try:
        project.last_variables = project.variables.load(kernel, True, listener)
    except ColabPersistError as error:
        project.dismiss_kernel()
        kernel.kill()
        return Variables(skipped={"for now": str(error).rstrip(".")})
    return project.last_variables


def _holds_files(project: Project) -> bool:
    return any(path.is_symlink() or not path.is_dir() for path in project.root.rglob("*"))


def _has_only_torn_checkpoints(project: Project) -> bool:
    """As when a runtime is reclaimed before its first flush. The rest of them will never come."""
    return project.storage.writes_back and not project.repository.listing().checkpoints
