"""The places where checkpoints are kept. A new one is a module here, and an entry in `NAMED`."""

from colab_persist_ext.checkpoints.backends.bucket_address import is_bucket
from colab_persist_ext.stores.base import NoStorage, Reach, Storage
from colab_persist_ext.stores.bucket import BucketStorage
from colab_persist_ext.stores.drive_api import ApiStorage
from colab_persist_ext.stores.drive_mount import MountStorage
from colab_persist_ext.stores.folder import FolderStorage

__all__ = ["NAMED", "Reach", "Storage", "storage_type"]

NAMED: dict[str, type[Storage]] = {store.kind: store for store in (MountStorage, ApiStorage)}


def storage_type(location: str | None) -> type[Storage]:
    """A location is one of `NAMED`, a bucket, a folder's path, or `None` to save nothing."""
    if location is None:
        return NoStorage
    return BucketStorage if is_bucket(location) else NAMED.get(location, FolderStorage)
