"""A bucket that speaks S3's API. It needs no consent, and no client once it has its keys."""

from functools import cached_property
from typing import TYPE_CHECKING

from colab_persist_ext.checkpoints.backends.bucket_address import BucketKeys
from colab_persist_ext.protocol.records import StoreState
from colab_persist_ext.protocol.wire import StoreOfflineError
from colab_persist_ext.stores.base import Storage

if TYPE_CHECKING:
    from colab_persist_ext.checkpoints.backends.bucket_store import BucketStore


class BucketStorage(Storage):
    kind = "bucket"
    durability = "bucket_verified"
    needs_keys = True
    offline = "The runtime lacks the bucket's keys, so saves are paused. Any client sends them."
    dataset_root = "bucket:"

    @cached_property
    def store(self) -> "BucketStore":
        self._keys()  # A runtime gets its S3 client together with them.
        from colab_persist_ext.checkpoints.backends.bucket_store import BucketStore

        return BucketStore(self.location, self._keys)

    def check(self) -> None:
        self.store.check()

    def state(self) -> StoreState:
        return "mounted" if self.reach.bucket_keys() else "unmounted"

    def _keys(self) -> BucketKeys:
        if (keys := self.reach.bucket_keys()) is None:
            raise StoreOfflineError(self.offline)
        return keys
