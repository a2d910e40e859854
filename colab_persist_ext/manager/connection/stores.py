"""The stores that this computer can reach without a runtime: a folder, and Drive's API."""

import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from colab_persist_ext.checkpoints import Checkpoint, FolderStore, Store
from colab_persist_ext.errors import StoreError
from colab_persist_ext.manager.context import ClientContext
from colab_persist_ext.protocol.records import DURABILITY, StoreKind
from colab_persist_ext.vm.history import wrong_store

if TYPE_CHECKING:
    from colab_persist_ext.checkpoints.drive_api import DriveAccess, DriveApiStore

_OTHER = {"drive": "drive-api", "drive-api": "drive"}


def kind_of(store: str | None) -> StoreKind:
    match store:
        case None:
            return "none"
        case "drive":
            return "drive"
        case "drive-api":
            return "drive-api"
    return "folder"


def stamped(store: str, checkpoint: Checkpoint) -> Checkpoint:
    return replace(checkpoint, durability=DURABILITY[kind_of(store)])


class Stores:
    def __init__(self, context: ClientContext) -> None:
        self._context = context
        self._lock = threading.Lock()
        self._access: DriveAccess | None = None
        self._renew_at = 0.0

    def direct(self, store: str) -> Store | None:
        """`None` for the mount, which only a runtime can read."""
        if store == "drive":
            return None
        return self._drive_api() if store == "drive-api" else FolderStore(Path(store))

    def check(self, store: str | None) -> None:
        """Prove what can be proven about a store before a runtime is rented for it."""
        if store == "drive-api":
            self._drive_api().check()
        elif store and kind_of(store) == "folder":
            try:
                Path(store).mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise StoreError(
                    f"Cannot use {store}: {error.strerror}. Set another store."
                ) from None

    def refuse_foreign(self, store: str | None, project: str) -> None:
        known = self._context.ledger.checkpoints
        if store in _OTHER and known(_OTHER[store], project) and not known(store, project):
            raise wrong_store(project, _OTHER[store])

    def drive_access(self) -> "DriveAccess":
        """A token that is good only for our own files, with over half of its life left."""
        from colab_persist_ext.checkpoints.drive_api import DriveAccess
        from colab_persist_ext.providers.colab.credentials import DRIVE_FILE_SCOPE, GoogleAccount

        context, settings = self._context, self._context.settings
        with self._lock:
            if self._access is None or time.time() > self._renew_at:
                account = GoogleAccount(context.home, context.credentials)
                token = account.narrowed_token([DRIVE_FILE_SCOPE])
                expiry = token.expires_at or time.time() + 3600
                self._access = DriveAccess(settings.drive_url, token.value, expiry, None)
                self._renew_at = time.time() + (expiry - time.time()) / 4
            return replace(self._access, quota_project=settings.quota_project)

    def _drive_api(self) -> "DriveApiStore":
        from colab_persist_ext.checkpoints.drive_api import DriveApiStore

        return DriveApiStore(self.drive_access)
