"""Brings projects onto this runtime: files, packages and job records."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from colab_persist_ext.errors import CheckpointError, InvalidRequestError
from colab_persist_ext.events import Listener, Progress
from colab_persist_ext.vm.job_files import stored_jobs
from colab_persist_ext.vm.kernels import KernelAddress
from colab_persist_ext.vm.records import Activity, Preparation
from colab_persist_ext.vm.supervisor.context import Context
from colab_persist_ext.vm.supervisor.installs import Installs
from colab_persist_ext.vm.supervisor.project import Project
from colab_persist_ext.vm.wire import UnpreparedError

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

    def register_kernel(self, project: str, kernel: KernelAddress) -> dict[str, Any]:
        target = self.get(project)
        target.register_kernel(kernel)
        wanted = self._context.policy.save_variables
        return {"surroundings": target.surroundings(), "save_variables": wanted}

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
        return replace(
            self._describe(project),
            restored=project.stamp(restored.checkpoint),
            variables=project.reload_variables(),
            packages=installed,
            jobs=stored_jobs(project.state),
            warnings=(*warnings, *failures),
        )

    def _describe(self, project: Project) -> Preparation:
        return Preparation(self._generation(project), str(project.root), bool(project.kernel))

    def _generation(self, project: Project) -> str:
        return self._life + project.generation


def _holds_files(project: Project) -> bool:
    return any(path.is_symlink() or not path.is_dir() for path in project.root.rglob("*"))


def _has_only_torn_checkpoints(project: Project) -> bool:
    """As when a runtime is reclaimed before its first flush. The rest of them will never come."""
    return project.storage.writes_back and not project.repository.listing().checkpoints
