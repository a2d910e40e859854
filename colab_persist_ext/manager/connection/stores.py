"""The stores that this computer can reach without a runtime: a folder, a bucket, Drive's API."""

import time
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from colab_persist_ext.base import logs
from colab_persist_ext.base.locks import Lock, Rank
from colab_persist_ext.checkpoints import Store
from colab_persist_ext.checkpoints.backends.bucket_address import BucketKeys
from colab_persist_ext.checkpoints.backends.folder_store import FolderStore
from colab_persist_ext.errors import InvalidRequestError
from colab_persist_ext.manager.connection.bucket_keys import find_keys
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.settings import Settings
from colab_persist_ext.stores import storage_type
from colab_persist_ext.stores.base import Reach, Storage

if TYPE_CHECKING:
    from colab_persist_ext.checkpoints.backends.drive_api import DriveAccess


class Stores:
    def __init__(self, settings: Settings, ledger: Ledger) -> None:
        self._settings, self._ledger = settings, ledger
        self._lock = Lock(Rank.DRIVE_TOKEN, purpose="Google's sign-in")  # Owns the next two.
        self._access: DriveAccess | None = None
        self._renew_at = 0.0

    def at(self, store: str | None) -> Storage:
        location = store or ""
        reach = Reach(self.drive_access, bucket_keys=cache(lambda: self.bucket_keys(location)))
        return storage_type(store)(location, reach)

    def bucket_keys(self, store: str) -> BucketKeys:
        return find_keys(self._settings.home_path, store, self._settings._bucket_variables)

    def direct(self, store: str) -> Store | None:
        """`None` for a mount, which only a runtime can read."""
        return None if storage_type(store).needs_mount else self.at(store).store

    def synced(self, store: str) -> Store | None:
        """The mount's folder as Drive's own app has put it on this computer. It may lag."""
        if not (storage_type(store).needs_mount and self._settings.drive_folder):
            return None
        folder = Path(self._settings.drive_folder).expanduser()
        for root in (folder / "colab-persist", folder):
            if root.is_dir() and root.name == "colab-persist":
                return FolderStore(root)
        raise InvalidRequestError(
            f"There is no colab-persist folder in {folder}. Set drive_folder to your My Drive."
        )

    def refuse_foreign(self, store: str | None, project: str) -> None:
        known, twin = self._ledger.checkpoints, storage_type(store).twin
        if store and twin and known(twin, project) and not known(store, project):
            raise self.at(store).wrong_twin(project)

    def drive_access(self) -> "DriveAccess":
        """A token that is good only for our own files, with over half of its life left."""
        from colab_persist_ext.checkpoints.backends.drive_api import DriveAccess
        from colab_persist_ext.providers.colab.credentials import DRIVE_FILE_SCOPE, GoogleAccount

        settings, options = self._settings, self._settings._provider_options
        with self._lock:
            if self._access is None or time.time() > self._renew_at:
                account = GoogleAccount(options.home, options.credentials)
                token = account.narrowed_token([DRIVE_FILE_SCOPE])
                logs.hidden.add([token.value])
                expiry = token.expires_at or time.time() + 3600
                self._access = DriveAccess(settings.drive_url, token.value, expiry, None)
                self._renew_at = time.time() + (expiry - time.time()) / 4
            return replace(self._access, quota_project=settings.quota_project)
