"""Checkpoints of a folder on this computer, in a folder store. No runtime or sign-in is needed."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from filelock import FileLock

from colab_persist_ext.advice import remedy
from colab_persist_ext.base.logs import logged
from colab_persist_ext.checkpoints import (
    Checkpoint,
    FolderStore,
    Repository,
    SaveOptions,
    Workspace,
)
from colab_persist_ext.checkpoints.restoring.file_systems import FileSystem
from colab_persist_ext.checkpoints.restoring.fitting import FittedRepository
from colab_persist_ext.errors import CheckpointError, ColabPersistError, InvalidRequestError
from colab_persist_ext.events import Listener, notice, warning
from colab_persist_ext.manager import receipts
from colab_persist_ext.manager.arguments import check_store
from colab_persist_ext.manager.results import WorkspaceResult
from colab_persist_ext.manager.settings import Settings
from colab_persist_ext.manager.transfers.private_files import PrivateFiles
from colab_persist_ext.protocol.records import History, Preparation, ProjectSave
from colab_persist_ext.stores import NAMED, storage_type
from colab_persist_ext.stores.history import list_history, passed_over


class FolderProject:
    """One project in a store that is a folder, such as a synced `MyDrive/colab-persist`."""

    def __init__(self, settings: Settings, store: str, project: str | None) -> None:
        if store and storage_type(store).needs_keys:
            raise InvalidRequestError(
                remedy("{} takes a folder's path.", store=None),
                "To use a bucket, name it in the store setting.",
            )
        if not store or store in NAMED:
            raise InvalidRequestError(
                remedy(f"{{}} takes a folder's path, such as ./{store or 'store'}.", store=None)
            )
        check_store(store)
        settings._require("home")
        self._settings = settings
        self._store = Path(store).expanduser().resolve()
        self._name = settings._project(project)
        self._objects = FolderStore(self._store)
        self._repository = Repository(self._objects, self._name)

    def save(self, folder: Path, message: str, listener: Listener) -> Checkpoint:
        self._settings._require("exclude", "max_workspace_gib")
        is_new_store = not self._store.exists()
        with self._workspace(self._repository, folder) as workspace:
            workspace.options = self._save_options(workspace.root)
            saved = workspace.save("manual", message, listener)
        self._objects.sync()
        checkpoint = self._stamp(saved.checkpoint)
        for event in receipts.saved([ProjectSave(checkpoint)]):
            listener(event)
        if not saved.created:
            listener(notice("unchanged", "Nothing has changed since that checkpoint."))
        elif is_new_store:
            listener(warning("new_store", f"There was no store at {self._store}, so one was made."))
        elif checkpoint.parent and self._has_state(checkpoint.parent):
            text = (
                f"It holds files only. The variables and packages are still in {checkpoint.parent}."
            )
            listener(warning("files_only", text))
        if saved.created and checkpoint.parent:
            with logged(ColabPersistError):  # It may have been pruned.
                for text in self._fitted(folder).warnings(checkpoint.parent):
                    listener(warning("misfits", text))
        return checkpoint

    def restore(self, snapshot: str, folder: Path, listener: Listener) -> WorkspaceResult:
        """A later `save` of the same folder continues the history, and stores only the changes."""
        self._require_store()
        fitted = self._fitted(folder)
        with self._workspace(fitted, folder) as workspace:
            restored = workspace.restore(snapshot, listener=listener)
        if restored is None:
            raise CheckpointError(
                f"{self._store} has no checkpoint of project {self._name!r}.",
                remedy("Check the store, and name the project with {}.", project=None),
            )
        checkpoint = self._stamp(restored.checkpoint)
        warnings = passed_over(restored) + fitted.warnings(checkpoint.snapshot)
        for event in receipts.restored(Preparation("", "", False, warnings=warnings), checkpoint):
            listener(event)
        return WorkspaceResult(self._name, str(workspace.root), checkpoint, warnings)

    def history(self, verify: bool, prune: bool, listener: Listener) -> History:
        self._require_store()
        return list_history(self._repository, self._stamp, verify, prune, listener)

    def _fitted(self, folder: Path) -> FittedRepository:
        root = folder.expanduser().resolve()
        return FittedRepository(self._repository.store, self._name, root, FileSystem.at(root))

    @contextmanager
    def _workspace(self, repository: Repository, folder: Path) -> Iterator[Workspace]:
        settings, root = self._settings, folder.expanduser().resolve()
        pair = hashlib.sha256(os.fsencode(f"{self._store}\0{root}")).hexdigest()[:16]
        cache = settings.home_path / "folders" / pair
        try:
            settings.home_path.mkdir(mode=0o700, parents=True, exist_ok=True)
            cache.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InvalidRequestError(
                f"Cannot write to {settings.home_path}: {error.strerror}. Set another home."
            ) from None
        with FileLock(cache / f"{self._name}.lock"):
            yield Workspace(repository, root, None, cache)

    def _save_options(self, root: Path) -> SaveOptions:
        settings, private = self._settings, PrivateFiles(self._settings)
        private.refuse(root)
        return SaveOptions(
            exclude=tuple(settings.exclude),
            max_bytes=int(settings.max_workspace_gib * 2**30),
            is_private=partial(private.includes, root),
        )

    def _has_state(self, snapshot: str) -> bool:
        with logged(ColabPersistError):  # It may have been pruned.
            return self._repository.has_state(snapshot)
        return False

    def _require_store(self) -> None:
        if not self._store.is_dir():
            raise InvalidRequestError(
                f"{self._store} is not a folder.",
                remedy("Give {} the one that holds the projects.", store=None),
            )

    def _stamp(self, checkpoint: Checkpoint) -> Checkpoint:
        return storage_type(str(self._store)).stamp(checkpoint)
