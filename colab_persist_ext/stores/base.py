"""What each kind of store can do. Other code asks these attributes, never a store's name."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from colab_persist_ext.checkpoints import Checkpoint, Store
from colab_persist_ext.checkpoints.backends.bucket_address import BucketKeys
from colab_persist_ext.errors import InvalidRequestError, StoreError
from colab_persist_ext.protocol.records import StoreState
from colab_persist_ext.protocol.wire import StoreOfflineError
from colab_persist_ext.stores.drive_quota import QuotaWatch

if TYPE_CHECKING:
    from colab_persist_ext.checkpoints.backends.drive_api import DriveAccess


@dataclass(frozen=True)
class Reach:
    """How this process can get at a store: by a token or keys, or on a runtime by a mount too."""

    drive_access: Callable[[], "DriveAccess"]
    mount: Path | None = None
    bucket_keys: Callable[[], BucketKeys | None] = lambda: None


class Storage:
    """The defaults are those of a store whose writes are safe as soon as a save returns."""

    kind: ClassVar[str]
    durability: ClassVar[str]  # The `durability` of a checkpoint that is safely there.
    keeps = True
    writes_back = False  # A save is safe only after `flush`.
    needs_mount = False  # So each runtime needs consent, and no client can read it.
    needs_token = False  # A client must keep renewing it.
    needs_keys = False  # A client hands them to each runtime once.
    twin: ClassVar[str | None] = None  # The store that a user could take for this one.
    offline = ""

    def __init__(self, location: str, reach: Reach) -> None:
        self.location = location
        self.reach = reach
        self.quota = QuotaWatch()  # Only a store that writes back has anything to tell it.

    @property
    def store(self) -> Store:
        raise StoreError("An ephemeral runtime has no store. Use a runtime of your own.")

    @property
    def dataset_root(self) -> str:
        return ""

    @classmethod
    def stamp(cls, checkpoint: Checkpoint) -> Checkpoint:
        return replace(checkpoint, durability=cls.durability)

    def check(self) -> None:
        """Prove what can be proven before a runtime is rented."""

    def state(self) -> StoreState:
        return "mounted"

    def require(self) -> None:
        if self.keeps and self.state() != "mounted":
            raise StoreOfflineError(self.offline)

    @property
    def is_out_of_reach(self) -> bool:
        """Whether the last try to bring it back has failed."""
        return False

    def require_for_work(self) -> None:
        """Refuse work until a client has brought the store back, unless it has tried in vain."""
        if not self.is_out_of_reach:
            self.require()

    def twin_holds(self, project: str) -> bool:
        return False

    def wrong_twin(self, project: str) -> InvalidRequestError:
        return InvalidRequestError(
            f"Project {project!r} has its checkpoints in the {self.twin} store, and the two Drive "
            f"stores do not share them. Set store to {self.twin!r}, or use another project name."
        )

    def mount_id(self) -> str:
        """Identifies the present mount. Saves that were not flushed are lost if it changes."""
        return ""

    def purge(self, key: str) -> None:
        """Delete a pack that nobody will want back."""
        self.store.delete(key)

    def settle(self) -> None:
        """Runs after every save."""

    def flush(self) -> None:
        """Make all saves so far durable."""


class NoStorage(Storage):
    """The store of an ephemeral runtime, which saves nothing."""

    kind = "none"
    keeps = False

    def state(self) -> StoreState:
        return "unmounted"
