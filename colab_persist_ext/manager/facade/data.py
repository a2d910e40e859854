"""The manager's calls about files, checkpoints and projects."""

import os
from pathlib import Path

from colab_persist_ext import datasets
from colab_persist_ext.advice import remedy
from colab_persist_ext.checkpoints import Checkpoint
from colab_persist_ext.errors import InvalidRequestError
from colab_persist_ext.events import Listener, ignore
from colab_persist_ext.manager.arguments import (
    Overwrite,
    StrPath,
    check_name,
    local_path,
    names_folder,
    workspace_path,
)
from colab_persist_ext.manager.connection.runtime import Runtime
from colab_persist_ext.manager.facade.wiring import Wiring, narrated
from colab_persist_ext.manager.history.folders import FolderProject
from colab_persist_ext.manager.results import (
    FileListing,
    Imported,
    ProjectList,
    Removal,
    TransferResult,
    WorkspaceResult,
)
from colab_persist_ext.manager.transfers import files
from colab_persist_ext.manager.transfers.listing import list_files
from colab_persist_ext.manager.transfers.private_files import PrivateFiles
from colab_persist_ext.manager.transfers.reading import FileSource
from colab_persist_ext.manager.transfers.transfer import FileTransfer
from colab_persist_ext.protocol.records import History


@narrated
class DataCalls(Wiring):
    def prepare(
        self, *, project: str | None = None, runtime: str = "default", listener: Listener = ignore
    ) -> WorkspaceResult:
        """Create a project's workspace on a running runtime, or restore its newest checkpoint."""
        parts, name = self._for_work(listener), self._project(project)

        def prepare(running: Runtime) -> WorkspaceResult:
            running.prepared.pop(name, None)
            ready = parts.workspaces.prepare(running, name, listener)
            return WorkspaceResult(name, ready.path, ready.restored, ready.warnings)

        return parts.runtimes.with_runtime(self._target(runtime, name), prepare, listener)

    def checkpoints(
        self,
        *,
        project: str | None = None,
        runtime: str = "default",
        verify: bool = False,
        prune: bool = False,
        store: StrPath | None = None,
        listener: Listener = ignore,
    ) -> History:
        """List a project's checkpoints. `verify` reads them back, and `prune` thins them.

        With `store`, a folder's path, that store is read and no runtime is involved.
        """
        if store is not None:
            return FolderProject(self, os.fspath(store), project).history(verify, prune, listener)
        restoring = self._for_rescue(listener, "store").restoring
        name = check_name("runtime", runtime)
        return restoring.history(name, self._project(project), verify, prune, listener)

    def restore(
        self,
        snapshot: str = "latest",
        *,
        project: str | None = None,
        runtime: str = "default",
        to: StrPath | None = None,
        replace: bool = False,
        start: bool = True,
        store: StrPath | None = None,
        listener: Listener = ignore,
    ) -> WorkspaceResult:
        """Restore into an empty workspace, or a local folder. `replace` saves, then rolls back."""
        if replace and to is not None:
            raise InvalidRequestError(
                remedy("{} rolls back a workspace.", replace=True),
                remedy("Give {} an empty folder.", to=None),
            )
        if store is not None:
            if to is None:
                step = remedy("Name a folder with {}.", to=None)
                raise InvalidRequestError(remedy("{} restores to this computer.", store=None), step)
            return self.restore_folder(to, store, snapshot, project=project, listener=listener)
        parts = self._for_work(listener) if to is None else self._for_rescue(listener, "store")
        restoring, name = parts.restoring, self._project(project)
        target = self._target(runtime, name, start=start)
        if to is None:
            parts.replay.forget(name)
            deed = f"restored project {name!r} to checkpoint {snapshot}"
            with parts.visitors.affected_by(deed, runtime, name, listener):
                return restoring.restore(target, name, snapshot, replace, listener)
        return restoring.export(runtime, name, snapshot, local_path(to), listener)

    def projects(self, *, listener: Listener = ignore) -> ProjectList:
        """The projects in the store, or with no way to read it, those that the ledger knows."""
        return self._for_rescue(listener, "store").catalogue.projects(listener)

    def copy_project(
        self,
        source: str,
        name: str,
        *,
        at: str = "latest",
        from_store: StrPath | None = None,
        to_store: StrPath | None = None,
        listener: Listener = ignore,
    ) -> Checkpoint:
        """Start a new project from a checkpoint of another, with its session.

        Either may be in another store than the `store` setting names.
        """
        names = check_name("project", source), check_name("project", name)
        catalogue = self._for_work(listener).catalogue
        return catalogue.copy(*names, at, listener, from_store, to_store)

    def remove_project(self, name: str, *, listener: Listener = ignore) -> Removal:
        """Delete every checkpoint of a project that no runtime has. It does not ask."""
        return self._for_work(listener).catalogue.remove(check_name("project", name), listener)

    def import_projects(
        self, folder: StrPath, *, project: str | None = None, listener: Listener = ignore
    ) -> Imported:
        """Make checkpoints of the older colab-persist's archives. `project` renames one."""
        name = project and check_name("project", project)
        return self._for_work(listener).catalogue.import_archives(
            local_path(folder), name, listener
        )

    def put(
        self,
        local: StrPath,
        remote: str | None = None,
        *,
        project: str | None = None,
        runtime: str = "default",
        overwrite: Overwrite = "older",
        listener: Listener = ignore,
    ) -> TransferResult:
        """Copy a file or folder into a running runtime's workspace. A glob goes into `remote`."""
        parts, private = self._for_work(listener), PrivateFiles(self)
        target, copies = self._target(runtime, project), files.plan_put(local, remote, private)

        def copy(running: Runtime) -> TransferResult:
            assert target.project is not None
            parts.workspaces.prepare(running, target.project, listener)
            with FileTransfer(running, target.project, parts.ledger.client) as by:
                return files.total(
                    [
                        files.put(by, path, private, there, into, overwrite, listener)
                        for path, there, into in copies
                    ]
                )

        return parts.runtimes.with_runtime(target, copy, listener)

    def get(
        self,
        remote: str,
        local: StrPath | None = None,
        *,
        project: str | None = None,
        runtime: str = "default",
        overwrite: Overwrite = "older",
        at: str | None = None,
        listener: Listener = ignore,
    ) -> TransferResult:
        """Copy a file, a folder or what a glob matches out of the workspace.

        It reads checkpoint `at`, or with no runtime up, the newest one.
        """
        there = workspace_path(remote)

        def copy(source: FileSource) -> TransferResult:
            is_pattern = files.is_glob(there) and not source.scan(there).entries
            name = "" if is_pattern else there.rpartition("/")[2]
            path = local_path(name if local is None else local)
            return files.get(source, there, path, names_folder(local), overwrite, listener)

        reading, name = self._for_rescue(listener).reading, check_name("runtime", runtime)
        return reading.files(name, self._project(project), at, copy, listener)

    def files(
        self,
        path: str = "",
        *,
        project: str | None = None,
        runtime: str = "default",
        at: str | None = None,
        listener: Listener = ignore,
    ) -> FileListing:
        """List a folder, or what a glob matches, wherever `get` would read it."""
        parts, name = self._for_rescue(listener), check_name("runtime", runtime)
        return list_files(
            parts.ledger,
            parts.reading,
            name,
            self._project(project),
            workspace_path(path),
            at,
            listener,
        )

    def upload_dataset(
        self,
        manifest: StrPath,
        folder: StrPath,
        name: str | None = None,
        *,
        listener: Listener = ignore,
    ) -> str:
        """Upload shards to the bucket, or else by Drive's API. Returns their `dataset_root`."""
        stores, private = self._for_work(listener).stores, PrivateFiles(self)
        storage = stores.at(self._store)
        access = storage.store if storage.needs_keys else stores.drive_access
        loaded = datasets.load_manifest(Path(manifest))
        for shard in loaded.shards:
            private.refuse(Path(folder).expanduser() / shard.path)
        return datasets.upload_dataset(loaded, Path(folder), access, name, listener)
