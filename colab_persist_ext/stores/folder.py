"""A folder on the computer that the runtime itself is on."""

from functools import cached_property
from pathlib import Path

from colab_persist_ext.checkpoints import FolderStore
from colab_persist_ext.errors import StoreError
from colab_persist_ext.stores.base import Storage


class FolderStorage(Storage):
    kind = "folder"
    durability = "local_synced"

    @cached_property
    def store(self) -> FolderStore:
        return FolderStore(Path(self.location))

    @property
    def dataset_root(self) -> str:
        return str(Path(self.location, "datasets"))

    def check(self) -> None:
        try:
            Path(self.location).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StoreError(
                f"Cannot use {self.location}: {error.strerror}. Set another store."
            ) from None

    def settle(self) -> None:
        self.store.sync()
