"""Writes one save's objects to the store, and counts them."""

import io
import threading
from collections.abc import Callable
from functools import cached_property

from colab_persist_ext.base.logs import logged
from colab_persist_ext.checkpoints.format.layout import pack_key
from colab_persist_ext.checkpoints.format.manifest import CheckpointManifest
from colab_persist_ext.checkpoints.format.pack_writer import Pack
from colab_persist_ext.checkpoints.repository import Repository
from colab_persist_ext.checkpoints.saving.cache import Cache
from colab_persist_ext.errors import StoreError
from colab_persist_ext.events import format_bytes


class Uploader:
    """Uploads packs, and leaves `reserve` bytes of the store free if its free space is known.

    When room is short it calls `make_room`. With no reserve it then uploads anyway, since the
    store's figure may be wrong.
    """

    def __init__(
        self, repository: Repository, cache: Cache, reserve: int, make_room: Callable[[int], int]
    ) -> None:
        self._store = repository.store
        self._project = repository.project
        self._cache = cache
        self._reserve = reserve
        self._make_room = make_room
        self._lock = threading.Lock()
        # Counted here, since the store's own figure lags behind uploads under way.
        self._claimed = 0
        self.packs: dict[str, int] = {}

    def expect(self, size: int) -> None:
        """Make room for `size` more bytes. Raises if they would eat into the reserve."""
        if not size or self._free_at_first is None:
            return
        if (missing := self._claimed + size + self._reserve - self._free_at_first) > 0:
            self._claimed -= (made := self._make_room(missing))
            if self._reserve and made < missing:
                raise StoreError(
                    f"The timed save stopped to leave room for a last one: the store has "
                    f"{format_bytes(self._free_at_first - self._claimed)} free, and "
                    f"{format_bytes(self._reserve)} is kept for that. Prune old checkpoints or "
                    f"free some space (on Drive, empty the bin too)."
                )

    def upload(self, pack: Pack) -> None:
        self._claim(pack.size)
        self._store.write(pack_key(self._project, pack.name), pack.file)
        self.packs[pack.name] = pack.size
        self._cache.note_upload(pack.chunks)

    def commit(self, manifest: CheckpointManifest) -> tuple[int, int]:
        """Make the checkpoint exist. Returns the bytes and the objects that it took."""
        self._store.write(manifest.name.key(self._project), io.BytesIO(manifest.encoded))
        return sum(self.packs.values()) + len(manifest.encoded), len(self.packs) + 1

    @cached_property
    def _free_at_first(self) -> int | None:
        with logged(StoreError):  # If the store is away, the write will say so.
            return self._store.free_space()
        return None

    def _claim(self, size: int) -> None:
        with self._lock:
            self.expect(size)
            self._claimed += size
