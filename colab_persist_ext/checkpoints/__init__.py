"""Deduplicated, verified checkpoints of a folder. The manual has the format.

A `Workspace` saves one folder into a `Repository`, which is one project's part of a `Store`.
"""

from .exclusions import Exclusions
from .folder_store import FolderStore
from .pacer import Pacer
from .records import (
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
from .repository import Repository
from .store import MissingObjectError, Store
from .workspace import Workspace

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
