"""The calls that set this computer up for all later clients."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from colab_persist_ext.base.drafts import write_atomically
from colab_persist_ext.base.logs import logged
from colab_persist_ext.checkpoints.backends.bucket_address import BucketKeys
from colab_persist_ext.errors import InvalidRequestError, StoreError
from colab_persist_ext.manager.connection import bucket_keys
from colab_persist_ext.manager.facade.wiring import Wiring, narrated
from colab_persist_ext.manager.settings import suggest
from colab_persist_ext.stores import Reach, storage_type


@narrated
class SetupCalls(Wiring):
    def save_settings(self, *, keys: Mapping[str, str] | None = None, **settings: Any) -> None:
        """Use these settings, and write them to `config.json`. `None` takes one out of the file.

        A `store` is tried first, and if anything is wrong, nothing changes. A bucket's keys are
        stored privately: `keys`, named as the AWS variables are, or else those in use now.
        """
        names = set(self.trait_names(config=True)) - {"home"}
        if unknown := min(settings.keys() - names, default=None):
            raise InvalidRequestError(f"Cannot save {unknown!r}. {suggest(unknown, names)}")
        before = {name: getattr(self, name) for name in settings}
        try:
            for name, value in settings.items():
                setattr(self, name, self.trait_defaults(name) if value is None else value)
            self._require("home", *settings)
            proven = self._try_store(keys or {}) if "store" in settings else None
            saved = {name: getattr(self, name) for name in settings}
            if saved.get("store"):
                saved["store"] = self._store  # A relative path would lead elsewhere next time.
            self._write(saved | {k: None for k, v in settings.items() if v is None}, proven)
        except BaseException:
            for name, value in before.items():
                setattr(self, name, value)
            raise

    def bucket_endpoint(self, store: str) -> str | None:
        """Where the keys that this computer has for a bucket lead. `None` if it has none."""
        with logged(StoreError, InvalidRequestError):
            return self._parts.stores.bucket_keys(store).endpoint
        return None

    def _try_store(self, given: Mapping[str, str]) -> BucketKeys | None:
        location, keys = self._store, None
        if (kind := storage_type(location)).needs_keys:
            keys = bucket_keys.amended_keys(self.home_path, location, self._bucket_variables, given)
        kind(location, Reach(self._parts.stores.drive_access, bucket_keys=lambda: keys)).check()
        return keys

    def _write(self, changes: dict[str, Any], keys: BucketKeys | None) -> None:
        """Only this user can read the files, since a setting may be a secret too."""
        path: Path = self._parts.ledger.home / "config.json"
        try:
            if keys:
                bucket_keys.store_keys(self.home_path, self._store, keys)
            stored = (json.loads(path.read_bytes()) if path.exists() else {}) | changes
            kept = {k: v for k, v in stored.items() if v is not None or k not in changes}
            write_atomically(path.resolve(), json.dumps(kept, indent=2) + "\n")
        except OSError as error:
            raise InvalidRequestError(
                f"Cannot write to {path.parent}: {error.strerror}. Choose another `home`."
            ) from None
