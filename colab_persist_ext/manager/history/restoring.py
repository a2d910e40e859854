"""Lists a project's checkpoints, and brings one back to a workspace or to this computer."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, NoReturn

from colab_persist_ext.checkpoints import MissingObjectError, Repository, Restored, Store
from colab_persist_ext.checkpoints.file_systems import FileSystem
from colab_persist_ext.checkpoints.fitting import FittedRepository
from colab_persist_ext.checkpoints.staging import require_vacant
from colab_persist_ext.errors import NoRuntimeError, RuntimeLostError, StoreError
from colab_persist_ext.events import Listener, Progress, Receipt
from colab_persist_ext.manager import receipts
from colab_persist_ext.manager.connection.runtime import Runtime
from colab_persist_ext.manager.connection.stores import Stores, stamped
from colab_persist_ext.manager.context import ClientContext
from colab_persist_ext.manager.lifecycle.runtimes import Runtimes, Target
from colab_persist_ext.manager.lifecycle.workspaces import Workspaces
from colab_persist_ext.manager.results import WorkspaceResult
from colab_persist_ext.manager.transfers.transfer import FileTransfer
from colab_persist_ext.protocol import wire
from colab_persist_ext.protocol.records import Blob, History, Preparation
from colab_persist_ext.vm.history import survey


class Restoring:
    def __init__(
        self, context: ClientContext, runtimes: Runtimes, workspaces: Workspaces, stores: Stores
    ) -> None:
        self._context = context
        self._runtimes = runtimes
        self._workspaces = workspaces
        self._stores = stores

    def history(
        self, name: str, project: str, verify: bool, prune: bool, listener: Listener
    ) -> History:
        store, history = self._store_of(name, project), None

        def ask(runtime: Runtime) -> History:
            options = {"client": self._context.client, "verify": verify, "prune": prune}
            reply = runtime.control.call("list_checkpoints", listener, project=project, **options)
            return wire.decode(History, reply)

        direct = self._stores.direct(store)
        # A runtime must know of a prune, and of damage, or its next save would build on them.
        if direct is None or verify or prune:
            with suppress(NoRuntimeError, RuntimeLostError):
                history = self._runtimes.with_runtime(Target(name), ask, listener)
        if history is None and direct is not None:
            repository = Repository(direct, project)
            history = survey(
                repository, lambda found: stamped(store, found), verify, prune, listener
            )
        listener(Receipt("verify", ""))
        if history is not None:
            self._context.ledger.remember_all(store, project, history.checkpoints)
            return history
        if verify or prune:
            raise _needs_runtime("check or thin checkpoints")
        return History(project, self._context.ledger.checkpoints(store, project), last_known=True)

    def restore(
        self, target: Target, project: str, snapshot: str, overwrite: bool, listener: Listener
    ) -> WorkspaceResult:
        would_start = target.start and self._context.running(target.runtime) is None
        if would_start and (direct := self._stores.direct(self._store_of(target.runtime, project))):
            Repository(direct, project).find(snapshot)

        def restore(runtime: Runtime) -> Preparation:
            self._workspaces.claim(runtime, project)
            listener(Progress("restore", "Looking for the checkpoint"))
            reply = runtime.control.call(
                "restore", listener, project=project, snapshot=snapshot, overwrite=overwrite
            )
            fresh = wire.decode(Preparation, reply)
            return self._workspaces.adopt(runtime, project, fresh, listener, kernel=False)

        done = self._runtimes.with_runtime(target, restore, listener)
        return WorkspaceResult(project, done.path, done.restored, done.warnings)

    def export(
        self, name: str, project: str, snapshot: str, folder: Path, listener: Listener
    ) -> WorkspaceResult:
        require_vacant(folder)
        store = self._store_of(name, project)

        def restore_from(source: Store) -> tuple[Restored, tuple[str, ...]]:
            repository = FittedRepository(source, project, folder, FileSystem.at(folder))
            done = repository.restore(snapshot, folder, listener)
            return done, repository.warnings(done.checkpoint.snapshot)

        def through(runtime: Runtime) -> tuple[Restored, tuple[str, ...]]:
            with FileTransfer(runtime, project, self._context.client) as transfer:
                return restore_from(_RelayedStore(transfer))

        if direct := self._stores.direct(store):
            done, warnings = restore_from(direct)
            done = replace(done, checkpoint=stamped(store, done.checkpoint))
        elif self._context.running(name):
            done, warnings = self._runtimes.with_runtime(Target(name), through, listener)
        else:
            raise _needs_runtime("restore to this computer")
        warnings += tuple(f"Passed over checkpoint {reason}" for reason in done.passed_over)
        for event in receipts.restored(
            Preparation("", "", False, warnings=warnings), done.checkpoint
        ):
            listener(event)
        return WorkspaceResult(project, str(folder), done.checkpoint, warnings)

    def _store_of(self, name: str, project: str) -> str:
        running = self._context.running(name)
        store = (running and running.store) or self._context.settings._store
        self._stores.refuse_foreign(store, project)
        return store


class _RelayedStore(Store):
    """The mount, read through its runtime. The chunks arrive packed, and are verified here."""

    def __init__(self, transfer: FileTransfer) -> None:
        self._transfer = transfer

    def list(self, folder: str) -> dict[str, int]:
        return dict(self._transfer.call("list_objects", folder=folder))

    def read(self, key: str, offset: int = 0, length: int | None = None) -> bytes:
        blob = self._transfer.call("read_object", key=key, offset=offset, length=length)
        if blob is None:
            raise MissingObjectError(f"The store has no {key}.")
        return self._transfer.fetch(wire.decode(Blob, blob))

    def write(self, key: str, source: BinaryIO) -> NoReturn:
        raise StoreError("Only its runtime writes to the mount.")

    def delete(self, key: str) -> NoReturn:
        raise StoreError("Only its runtime deletes from the mount.")

    def free_space(self) -> None:
        return None


def _needs_runtime(action: str) -> NoRuntimeError:
    return NoRuntimeError(
        f"Only a runtime can read the Drive mount. To {action}, start a cheap one with "
        "%colab_start --cpu. With Drive synced here, colab-persist restore --store FOLDER "
        "needs none."
    )
