"""Fetches the shards that a reader needs next, while it works on the current one."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from queue import SimpleQueue
from typing import Self

from colab_persist_ext.datasets.cache_folder import NoRoomYetError
from colab_persist_ext.datasets.locks import FileLock
from colab_persist_ext.datasets.manifest import Shard
from colab_persist_ext.errors import ColabPersistError

# A read from a hung mount cannot be cancelled, and must not hold up the reader's exit.
_STOP_SECONDS = 5


class Prefetcher:
    def __init__(self, fetch: Callable[[Shard, threading.Event], FileLock]) -> None:
        self._fetch = fetch
        self._windows: SimpleQueue[Sequence[Shard]] = SimpleQueue()
        self._stopped = threading.Event()
        self._reservations: dict[Shard, FileLock] = {}
        self._failed: set[Shard] = set()
        self._thread = threading.Thread(target=self._run, name="shard-prefetch", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopped.set()
        self._windows.put(())
        if threading.current_thread() is not self._thread:  # the garbage collector runs anywhere
            self._thread.join(_STOP_SECONDS)

    def look_ahead(self, window: Sequence[Shard]) -> None:
        """Replace the list of shards to have ready, nearest first."""
        self._windows.put(window)

    def _run(self) -> None:
        try:
            while not self._stopped.is_set():
                self._prepare(self._windows.get())
        finally:
            self._prepare(())

    def _prepare(self, window: Sequence[Shard]) -> None:
        for shard in self._reservations.keys() - window:
            self._reservations.pop(shard).close()
        for shard in window:
            if not self._windows.empty():
                return
            if shard in self._reservations or shard in self._failed:
                continue
            try:
                self._reservations[shard] = self._fetch(shard, self._stopped)
            except (NoRoomYetError, CancelledError):
                return
            except (ColabPersistError, OSError):
                # The reader tries again when it gets there, and sees the error in its place.
                self._failed.add(shard)
