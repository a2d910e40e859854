"""Deduplicated, verified checkpoints of a folder. The manual has the format.

A `Workspace` saves one folder into a `Repository`, which is one project's part of a `Store`.
"""

from colab_persist_ext.checkpoints.backends.folder_store import FolderStore
from colab_persist_ext.checkpoints.backends.store import MissingObjectError, Store
from colab_persist_ext.checkpoints.records import (
    Checkpoint,
    Headroom,
    Kind,
    Listing,
    Pruned,
    Restored,
    Saved,
    SaveOptions,
    Unsaved,
    Verification,
)
from colab_persist_ext.checkpoints.repository import Repository
from colab_persist_ext.checkpoints.saving.exclusions import Exclusions
from colab_persist_ext.checkpoints.saving.pacer import Pacer
from colab_persist_ext.checkpoints.workspace import Workspace

__all__ = [
    "Checkpoint",
    "Exclusions",
    "FolderStore",
    "Headroom",
    "Kind",
    "Listing",
    "MissingObjectError",
    "Pacer",
    "Pruned",
    "Repository",
    "Restored",
    "SaveOptions",
    "Saved",
    "Store",
    "Unsaved",
    "Verification",
    "Workspace",
]
