"""Restores onto a disk that cannot hold everything that a runtime's can."""

from pathlib import Path

from colab_persist_ext.checkpoints.backends.store import Store
from colab_persist_ext.checkpoints.format.manifest import CheckpointManifest
from colab_persist_ext.checkpoints.format.tree import FILES, Tree
from colab_persist_ext.checkpoints.repository import Repository
from colab_persist_ext.checkpoints.restoring.file_systems import (
    FileSystem,
    describe_misfits,
    is_within,
)


class FittedRepository(Repository):
    """Shows each checkpoint without the files that cannot go into `target`. Not for saving."""

    def __init__(self, store: Store, project: str, target: Path, disk: FileSystem) -> None:
        super().__init__(store, project)
        self._target = target
        self._disk, self._holds_anything = disk, disk == FileSystem()
        self._misfits: dict[str, dict[str, str]] = {}

    def tree(self, manifest: CheckpointManifest, tree: str) -> Tree:
        whole = super().tree(manifest, tree)
        if tree != FILES or self._holds_anything:
            return whole
        links = {path for path, entry in whole.items() if entry.kind == "link"}
        misfits = self._disk.misfits(self._target, whole, links)
        self._misfits[manifest.checkpoint.snapshot] = misfits
        return {path: entry for path, entry in whole.items() if not is_within(path, misfits)}

    def warnings(self, snapshot: str) -> tuple[str, ...]:
        """A warning that names the files left out of the checkpoint with this full id, if any."""
        if self._holds_anything:
            return ()
        if snapshot not in self._misfits:
            self.first_usable(snapshot, self.inventory(), lambda found: self.tree(found, FILES))
        if not (misfits := self._misfits[snapshot]):
            return ()
        return (
            f"{describe_misfits(misfits)} They are still in checkpoint {snapshot}, which restores "
            "whole on Linux or in WSL.",
        )
