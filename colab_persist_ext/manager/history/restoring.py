"""Lists a project's checkpoints, and brings one back to a workspace or to this computer."""

from dataclasses import dataclass, replace
from pathlib import Path

from colab_persist_ext.advice import remedy
from colab_persist_ext.base.logs import logged
from colab_persist_ext.checkpoints import Repository, Restored, Store
from colab_persist_ext.checkpoints.restoring.file_systems import FileSystem
from colab_persist_ext.checkpoints.restoring.fitting import FittedRepository
from colab_persist_ext.checkpoints.restoring.staging import require_vacant
from colab_persist_ext.errors import NoRuntimeError, RuntimeLostError
from colab_persist_ext.events import Listener, Progress, StageEnded, notice
from colab_persist_ext.manager import receipts
from colab_persist_ext.manager.connection.runtime import Runtime
from colab_persist_ext.manager.connection.stores import Stores
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.ledger.rows import Allocation
from colab_persist_ext.manager.lifecycle.runtimes import Runtimes, Target
from colab_persist_ext.manager.lifecycle.workspaces import Workspaces
from colab_persist_ext.manager.results import WorkspaceResult
from colab_persist_ext.manager.transfers.reading import Reading, needs_runtime
from colab_persist_ext.protocol import calls
from colab_persist_ext.protocol.records import History, Preparation
from colab_persist_ext.stores import storage_type
from colab_persist_ext.stores.history import list_history, passed_over


@dataclass
class Restoring:
    _ledger: Ledger
    _stores: Stores
    _runtimes: Runtimes
    _workspaces: Workspaces
    _reading: Reading

    def history(
        self, name: str, project: str, verify: bool, prune: bool, listener: Listener
    ) -> History:
        store, history = self._reading.store_of(name, project), None

        def ask(runtime: Runtime) -> History:
            request = calls.ListCheckpoints(project, self._ledger.client, verify, prune)
            return runtime.control.call(request, listener)

        direct = self._stores.direct(store)
        # A runtime must know of a prune, and of damage, or its next save would build on them.
        if direct is None or verify or prune:
            with logged(NoRuntimeError, RuntimeLostError):
                history = self._runtimes.with_runtime(Target(name), ask, listener)
        if history is None and direct is not None:
            stamp = storage_type(store).stamp
            history = list_history(Repository(direct, project), stamp, verify, prune, listener)
        listener(StageEnded("verify"))
        if history is not None:
            self._ledger.remember_all(store, project, history.checkpoints)
            return history
        if verify or prune:
            raise needs_runtime("check or thin checkpoints")
        return self._as_last_seen(store, project)

    def _as_last_seen(self, store: str, project: str) -> History:
        """The confirmed checkpoints, after any later one that the last runtime was seen to make."""
        known = self._ledger.checkpoints(store, project)
        times, newest = [each.created_at for each in known], known[0].sequence if known else -1
        had_it = (a for a in self._ledger.select(Allocation, store=store) if project in a.projects)
        if last := next(had_it, None):
            later = (c for c in last.last_saves if c.project == project and c.sequence > newest)
            known, times = (*later, *known), [*times, last.alive_at]
        return History(project, known, last_known=True, seen_at=max(times, default=0) or None)

    def restore(
        self, target: Target, project: str, snapshot: str, overwrite: bool, listener: Listener
    ) -> WorkspaceResult:
        would_start = target.start and self._ledger.running(target.runtime) is None
        if would_start and (
            direct := self._stores.direct(self._reading.store_of(target.runtime, project))
        ):
            Repository(direct, project).find(snapshot)
        self._reading.require_project(target.runtime, project, listener)

        def restore(runtime: Runtime) -> Preparation:
            self._workspaces.claim(runtime, project)
            listener(Progress("restore", "Looking for the checkpoint"))
            fresh = runtime.control.call(calls.Restore(project, snapshot, overwrite), listener)
            return self._workspaces.adopt(runtime, project, fresh, listener, kernel=False)

        done = self._runtimes.with_runtime(target, restore, listener)
        if done.undo:
            step = remedy(
                "{} undoes this.",
                "restore",
                snapshot=done.undo,
                project=project,
                runtime=target.runtime,
                replace=True,
            )
            listener(notice("undo", step))
        return WorkspaceResult(project, done.path, done.restored, done.warnings, done.undo)

    def export(
        self, name: str, project: str, snapshot: str, folder: Path, listener: Listener
    ) -> WorkspaceResult:
        require_vacant(folder)
        store = self._reading.store_of(name, project)

        def restore_from(source: Store) -> tuple[Restored, tuple[str, ...]]:
            repository = FittedRepository(source, project, folder, FileSystem.at(folder))
            done = repository.restore(snapshot, folder, listener)
            return done, repository.warnings(done.checkpoint.snapshot)

        action = "restore to this computer"
        done, warnings = self._reading.store(store, project, action, restore_from, listener)
        if not storage_type(store).needs_mount:
            done = replace(done, checkpoint=storage_type(store).stamp(done.checkpoint))
        warnings += passed_over(done)
        for event in receipts.restored(
            Preparation("", "", False, warnings=warnings), done.checkpoint
        ):
            listener(event)
        return WorkspaceResult(project, str(folder), done.checkpoint, warnings)
