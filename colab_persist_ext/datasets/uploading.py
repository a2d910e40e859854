"""Puts a dataset where the drive-api store's runtimes can read it."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from colab_persist_ext.datasets.hashing import existing_folder
from colab_persist_ext.datasets.manifest import ManifestLike, check_label, load_manifest
from colab_persist_ext.datasets.sources import DRIVE_API_PREFIX
from colab_persist_ext.events import Listener, ignore

if TYPE_CHECKING:
    from colab_persist_ext.checkpoints.backends.drive_api import DriveAccess


def upload_dataset(
    manifest_path: ManifestLike,
    directory: str | os.PathLike[str],
    access: Callable[[], "DriveAccess"],
    name: str | None = None,
    listener: Listener = ignore,
) -> str:
    """Upload the shards that Drive lacks, and return the `dataset_root` that reads them.

    All of them are checked against the manifest before the first is sent. `name` defaults to the
    manifest's.
    """
    from colab_persist_ext.datasets.drive import send_missing  # requests is slow to import

    manifest = load_manifest(manifest_path)
    name = check_label("name", manifest.name if name is None else name)
    send_missing(list(manifest.shards), existing_folder(directory), name, access, listener)
    return DRIVE_API_PREFIX + name
