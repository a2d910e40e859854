"""Drive through its API, with a token that a client lends."""

import time
from functools import cached_property
from typing import TYPE_CHECKING

from colab_persist_ext.base.logs import logged
from colab_persist_ext.errors import StoreError
from colab_persist_ext.protocol.records import StoreState
from colab_persist_ext.stores.base import Storage

if TYPE_CHECKING:
    from colab_persist_ext.checkpoints.backends.drive_api import DriveApiStore


class ApiStorage(Storage):
    kind = "drive-api"
    durability = "drive_upload_verified"
    needs_token = True
    twin = "drive"
    offline = "The Drive token has lapsed, so saves are paused. Any client's next call renews it."
    dataset_root = "drive-api:"

    @cached_property
    def store(self) -> "DriveApiStore":
        from colab_persist_ext.checkpoints.backends.drive_api import DriveApiStore

        return DriveApiStore(self.reach.drive_access)

    def check(self) -> None:
        self.store.check()

    def state(self) -> StoreState:
        with logged(StoreError):
            return "mounted" if self.reach.drive_access().expires_at > time.time() else "broken"
        return "unmounted"
