"""The bucket's keys, which stay in the supervisor's memory and are never handed to a kernel."""

from colab_persist_ext.base.locks import Lock, Rank
from colab_persist_ext.checkpoints.backends.bucket_address import BucketKeys
from colab_persist_ext.errors import StoreError
from colab_persist_ext.events import Listener, Progress
from colab_persist_ext.protocol import wire
from colab_persist_ext.protocol.layout import Layout
from colab_persist_ext.vm.supervisor.lasting_secrets import LastingSecrets
from colab_persist_ext.vm.supervisor.libraries import install_bucket_client

_NAME = "bucket"


class Keyholder:
    def __init__(self, layout: Layout, location: str, secrets: LastingSecrets) -> None:
        self._layout, self._location, self._secrets = layout, location, secrets
        self._lock = Lock(Rank.PACKAGES, purpose="the bucket to be tried")  # For `accept`.

    def keys(self) -> BucketKeys | None:
        kept = self._secrets.kept.get(_NAME)
        return wire.decode(BucketKeys, kept) if kept else None

    def accept(self, listener: Listener, keys: BucketKeys) -> None:
        """Take keys that are seen to work from here. Others leave the present ones in place."""
        with self._lock:
            if keys == (present := self.keys()):
                return
            if present and present.endpoint != keys.endpoint:
                raise StoreError("This runtime saves to another endpoint, and stays with that.")
            listener(Progress("provision", "Reaching the bucket"))
            install_bucket_client(self._layout)
            from colab_persist_ext.checkpoints.backends.bucket_store import BucketStore

            BucketStore(self._location, lambda: keys).check()
            self._secrets.keep(_NAME, wire.encode(keys), keys.secrets)
