"""The part of the manager that needs no runtime. It loads in half the time of the whole."""

import os
from pathlib import Path

from colab_persist_ext.checkpoints import Checkpoint
from colab_persist_ext.events import Listener, ignore
from colab_persist_ext.manager.arguments import StrPath
from colab_persist_ext.manager.history.folders import FolderProject
from colab_persist_ext.manager.results import WorkspaceResult
from colab_persist_ext.manager.settings import Settings


class FolderManager(Settings):
    """Saves and restores folders of this computer, in a store that is a folder."""

    def save_folder(
        self,
        folder: StrPath,
        store: StrPath,
        message: str = "",
        *,
        project: str | None = None,
        listener: Listener = ignore,
    ) -> Checkpoint:
        """Make a checkpoint of a local folder, in a store that is a folder. It needs no runtime."""
        return FolderProject(self, os.fspath(store), project).save(Path(folder), message, listener)

    def restore_folder(
        self,
        folder: StrPath,
        store: StrPath,
        snapshot: str = "latest",
        *,
        project: str | None = None,
        listener: Listener = ignore,
    ) -> WorkspaceResult:
        """Restore a checkpoint from such a store into a new or empty folder."""
        return FolderProject(self, os.fspath(store), project).restore(
            snapshot, Path(folder), listener
        )
