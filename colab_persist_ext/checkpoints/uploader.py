"""Writes one save's objects to the store, and counts them."""

import io
import threading

from ..errors import StoreError
from ..events import format_bytes
from .cache import Cache
from .layout import pack_key
from .manifest import CheckpointManifest
from .pack_writer import Pack
from .repository import Repository


class Uploader:
    """Leaves `reserve` bytes of the store free, where its free space can be known."""

    def __init__(self, repository: Repository, cache: Cache, reserve: int) -> None:
        self._store = repository.store
        self._project = repository.project
        self._cache = cache
        self._reserve = reserve
        self._lock = threading.Lock()
        self._free: int | None = None
        self.packs: dict[str, int] = {}

    def upload(self, pack: Pack) -> None:
        if self._reserve:
            self._claim(pack.size)
        self._store.write(pack_key(self._project, pack.name), pack.file)
        self.packs[pack.name] = pack.size
        self._cache.note_upload(pack.chunks)

    def commit(self, manifest: CheckpointManifest) -> tuple[int, int]:
        """Make the checkpoint exist. Returns the bytes and the objects that it took."""
        self._store.write(manifest.name.key(self._project), io.BytesIO(manifest.encoded))
        return sum(self.packs.values()) + len(manifest.encoded), len(self.packs) + 1

    def _claim(self, size: int) -> None:
        # Counted down here, since the store's own figure lags behind uploads under way.
        with self._lock:
            free = self._store.free_space() if self._free is None else self._free
            if free is None:
                return
            if free - size < self._reserve:
                raise StoreError(
                    f"The timed save stopped to leave room for a last one: the store has "
                    f"{format_bytes(free)} free, and {format_bytes(self._reserve)} is kept for "
                    f"that. Prune old checkpoints or free some space (on Drive, empty the bin too)."
                )
            self._free = free - size
