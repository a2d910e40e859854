"""Puts a dataset where the runtimes of a bucket or of the drive-api store can read it."""

import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from colab_persist_ext.datasets.batch import Advance, run_batch
from colab_persist_ext.datasets.hashing import existing_folder, hash_shard
from colab_persist_ext.datasets.manifest import ManifestLike, Shard, check_label, load_manifest
from colab_persist_ext.datasets.sources import BUCKET_PREFIX, DRIVE_API_PREFIX, mismatch
from colab_persist_ext.events import Listener, Progress, Receipt, format_bytes, format_count, ignore

if TYPE_CHECKING:
    from colab_persist_ext.checkpoints import Store
    from colab_persist_ext.checkpoints.backends.drive_api import DriveAccess

_THREADS = 4


class Shelf(Protocol):
    """One dataset's folder in a store."""

    place: str

    def holds(self, shards: Collection[Shard]) -> set[str]:
        """The hashes of those that are there."""

    def require_room(self, size: int) -> None: ...

    def add(self, shard: Shard, root: Path, advance: Advance) -> None: ...


def upload_dataset(
    manifest_path: ManifestLike,
    directory: str | os.PathLike[str],
    access: "Callable[[], DriveAccess] | Store",
    name: str | None = None,
    listener: Listener = ignore,
) -> str:
    """Upload the shards that the store lacks, and return the `dataset_root` that reads them.

    `access` gives a token for Drive's API, or is a bucket. All shards are checked against the
    manifest before the first is sent. `name` defaults to the manifest's.
    """
    from colab_persist_ext.datasets.bucket import BucketShelf
    from colab_persist_ext.datasets.drive import DriveShelf  # requests is slow to import

    manifest = load_manifest(manifest_path)
    name = check_label("name", manifest.name if name is None else name)
    root = existing_folder(directory)
    shelf: Shelf = DriveShelf(name, access) if callable(access) else BucketShelf(name, access)
    by_hash = {shard.sha256: shard for shard in manifest.shards}
    there = shelf.holds(by_hash.values())
    missing = [shard for sha256, shard in by_hash.items() if sha256 not in there]
    shelf.require_room(total := sum(shard.size for shard in missing))

    def verify(shard: Shard, advance: Advance) -> None:
        if hash_shard(root, shard.path, advance) != shard:
            raise mismatch(shard, f"the file in {root} has another size or hash")

    def send(shard: Shard, advance: Advance) -> None:
        shelf.add(shard, root, advance)

    counts = (0, len(missing), 0, total)
    run_batch(verify, missing, Progress("verify", f"Checking {name}", *counts), listener, _THREADS)
    run_batch(send, missing, Progress("transfer", f"Uploading {name}", *counts), listener, _THREADS)
    sent = f"Uploaded {format_count(len(missing), 'shard')} ({format_bytes(total)})"
    listener(Receipt("transfer", f"{sent}; {len(there):,} already {shelf.place}"))
    return (DRIVE_API_PREFIX if callable(access) else BUCKET_PREFIX) + name
