"""Where a project's files are read from: its runtime, or else a checkpoint. Nothing is rented."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import BinaryIO, Protocol, TypeVar

from colab_persist_ext.advice import remedy
from colab_persist_ext.base.logs import logged
from colab_persist_ext.checkpoints.backends.store import MissingObjectError, Store
from colab_persist_ext.checkpoints.format.layout import DamageError
from colab_persist_ext.checkpoints.format.tree import FILES, Chunk, Entry
from colab_persist_ext.checkpoints.records import Checkpoint
from colab_persist_ext.checkpoints.repository import Repository
from colab_persist_ext.errors import (
    CheckpointError,
    ColabPersistError,
    NoRuntimeError,
    RuntimeLostError,
)
from colab_persist_ext.events import Listener, Progress
from colab_persist_ext.manager.connection.runtime import Runtime
from colab_persist_ext.manager.connection.stores import Stores
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.ledger.states import LIVE
from colab_persist_ext.manager.lifecycle.runtimes import Runtimes, Target, not_running
from colab_persist_ext.manager.lifecycle.workspaces import Workspaces, similar_project
from colab_persist_ext.manager.settings import Settings
from colab_persist_ext.manager.transfers.transfer import FileTransfer
from colab_persist_ext.protocol import calls
from colab_persist_ext.protocol.files import BATCH_BYTES, listing_of
from colab_persist_ext.protocol.records import PENDING, FileTree, Slice
from colab_persist_ext.providers.hardware import CPU, Hardware

T = TypeVar("T")


class UnknownProjectError(NoRuntimeError):
    """No runtime has the project, and neither has the store."""


class FileSource(Protocol):
    """`checkpoint` is `None` for a running runtime."""

    project: str
    checkpoint: Checkpoint | None

    def scan(self, path: str) -> FileTree: ...

    def read(self, path: str, slices: tuple[Slice, ...]) -> bytes: ...


@dataclass
class Reading:
    _settings: Settings
    _ledger: Ledger
    _stores: Stores
    _runtimes: Runtimes
    _workspaces: Workspaces

    def files(
        self,
        name: str,
        project: str,
        at: str | None,
        work: Callable[[FileSource], T],
        listener: Listener,
    ) -> T:
        """Do `work` on checkpoint `at`, or else on the newest files that there are."""

        def live(runtime: Runtime) -> T:
            self._workspaces.prepare(runtime, project, listener)
            with FileTransfer(runtime, project, self._ledger.client) as transfer:
                return work(LiveFiles(transfer))

        def stored(store: Store) -> T:
            if at is None and not Repository(store, project).inventory().manifests:
                is_usual = project == self._settings.project
                raise not_running(name) if is_usual else self._unknown(project)
            return work(StoredFiles(Repository(store, project), at or "latest"))

        if at is None and self._ledger.running(name):
            with logged(RuntimeLostError):
                self.require_project(name, project, listener)
                return self._runtimes.with_runtime(Target(name, project), live, listener)
        return self.store(self.store_of(name, project), project, "read its files", stored, listener)

    def require_project(self, name: str, project: str, listener: Listener) -> None:
        """Call before a look at a running runtime, which would create a project that it lacks."""

        def is_stored(store: Store) -> bool:
            return bool(Repository(store, project).inventory().manifests)

        running, live = self._ledger.running(name), self._ledger.allocations(LIVE)
        is_known = project == self._settings.project or any(project in a.projects for a in live)
        if is_known or not (running and running.store):
            return
        if not self.store(running.store, project, "look for the project", is_stored, listener):
            raise self._unknown(project)

    def _unknown(self, project: str) -> UnknownProjectError:
        return UnknownProjectError(
            f"Project {project!r} has no files: no runtime has it, and it has no checkpoint.",
            similar_project(self._ledger, project) or remedy("{} lists your projects.", "projects"),
        )

    def store(
        self,
        location: str,
        project: str,
        action: str,
        work: Callable[[Store], T],
        listener: Listener,
    ) -> T:
        """Do `work` on a store, through a runtime if this computer cannot reach it."""

        def through(runtime: Runtime) -> T:
            with FileTransfer(runtime, project, self._ledger.client) as transfer:
                return work(RelayedStore(transfer))

        if direct := self._stores.direct(location):
            return work(direct)
        for allocation in self._ledger.allocations(LIVE, store=location):
            with logged(RuntimeLostError):
                return self._runtimes.with_runtime(Target(allocation.name), through, listener)
        if synced := self._stores.synced(location):
            return work(synced)
        raise needs_runtime(action)

    def change(
        self, location: str, action: str, work: Callable[[Store], T], listener: Listener
    ) -> tuple[T, str]:
        """Like `store`, for work that writes. Also returns the durability of what it wrote."""

        def through(runtime: Runtime) -> tuple[T, str]:
            with FileTransfer(runtime, "", self._ledger.client) as transfer:
                result = work(RelayedStore(transfer))
            listener(Progress("checkpoint", "Waiting for Drive to take the change"))
            with logged(ColabPersistError):  # The runtime's next flush takes it along.
                runtime.control.call(calls.Flush())
                return result, storage.durability
            return result, PENDING

        storage = self._stores.at(location)
        if not storage.needs_mount:
            result = work(storage.store)
            storage.settle()
            return result, storage.durability
        for allocation in self._ledger.allocations(LIVE, store=location):
            with logged(RuntimeLostError):
                return self._runtimes.with_runtime(Target(allocation.name), through, listener)
        raise needs_runtime(action, may_be_synced=False)

    def store_of(self, name: str, project: str) -> str:
        running = self._ledger.running(name)
        store = (running and running.store) or self._settings._store
        self._stores.refuse_foreign(store, project)
        return store


class LiveFiles:
    checkpoint: Checkpoint | None = None

    def __init__(self, transfer: FileTransfer) -> None:
        self._transfer, self.project = transfer, transfer.project

    def scan(self, path: str) -> FileTree:
        return self._transfer.call(calls.ScanFiles, path)

    def read(self, path: str, slices: tuple[Slice, ...]) -> bytes:
        return self._transfer.fetch(self._transfer.call(calls.ReadFiles, path, slices))


class StoredFiles:
    """The files of a checkpoint. Only the parts of packs that are asked for are read."""

    def __init__(self, repository: Repository, snapshot: str) -> None:
        found, self._tree = repository.first_usable(
            snapshot, repository.inventory(), lambda manifest: repository.tree(manifest, FILES)
        )
        self._reader, self.project = repository.reader(), repository.project
        self.checkpoint: Checkpoint | None = found.checkpoint

    def scan(self, path: str) -> FileTree:
        return listing_of(self._tree, path)

    def read(self, path: str, slices: tuple[Slice, ...]) -> bytes:
        parts = [
            part
            for piece in slices
            if piece.length
            for part in _parts(self._tree[f"{path}/{piece.entry.path}".strip("/")], piece)
        ]
        try:
            loaded = self._reader.load(tuple(chunk for chunk, _ in parts))
        except DamageError as error:
            raise CheckpointError(
                f"The checkpoint is damaged: {error}. Use an earlier one."
            ) from None
        return b"".join(data[span] for data, (_, span) in zip(loaded, parts, strict=True))


def _parts(file: Entry, piece: Slice) -> Iterator[tuple[Chunk, slice]]:
    start = -piece.offset
    for chunk in file.chunks:
        if -chunk.size < start < piece.length:
            yield chunk, slice(max(-start, 0), piece.length - start)
        start += chunk.size


class RelayedStore(Store):
    """The Drive mount, reached through a runtime. Chunks arrive packed, and are verified here."""

    def __init__(self, transfer: FileTransfer) -> None:
        self._transfer = transfer

    def list(self, folder: str) -> dict[str, int]:
        return self._transfer.call(calls.ListObjects, folder)

    def read(self, key: str, offset: int = 0, length: int | None = None) -> bytes:
        blob = self._transfer.call(calls.ReadObject, key, offset, length)
        if blob is None:
            raise MissingObjectError(f"The store has no {key}.")
        return self._transfer.fetch(blob)

    def folders(self) -> set[str]:
        return set(self._transfer.call(calls.ListFolders))

    def write(self, key: str, source: BinaryIO) -> None:
        parts = map(self._transfer.upload, iter(lambda: source.read(BATCH_BYTES), b""))
        self._transfer.call(calls.WriteObject, key, tuple(parts))

    def copy(self, source: str, target: str) -> None:
        """Copy on the runtime, so that nothing passes through this computer."""
        self._transfer.call(calls.CopyObject, source, target)

    def delete(self, key: str) -> None:
        self._transfer.call(calls.DeleteObject, key)

    def free_space(self) -> None:
        return None


def needs_runtime(action: str, may_be_synced: bool = True) -> NoRuntimeError:
    return NoRuntimeError(
        "Only a runtime can read the Drive mount.",
        remedy(f"To {action}, start a cheap one with {{}}.", "start", hardware=Hardware(CPU)),
        may_be_synced
        and remedy(
            "With Drive synced here, {} needs none.", "SessionManager", drive_folder="FOLDER"
        ),
    )
