"""Real folder stores that watch, fill up, or die."""

import io
import threading

from colab_persist_ext.checkpoints import FolderStore
from colab_persist_ext.errors import StoreError


class Killed(BaseException):
    """Stands in for the end of the process."""


class WatchedStore(FolderStore):
    """Records each operation, and calls `before(operation, key)` ahead of it."""

    def __init__(self, root, before=lambda operation, key: None):
        super().__init__(root)
        self.before = before
        self.operations = []

    def note(self, operation, key):
        self.operations.append((operation, key))
        self.before(operation, key)

    def keys(self, operation):
        return [key for done, key in self.operations if done == operation]

    def list(self, folder):
        self.note("list", folder)
        return super().list(folder)

    def read(self, key, offset=0, length=None):
        self.note("read", key)
        return super().read(key, offset, length)

    def write(self, key, source):
        self.note("write", key)
        super().write(key, source)

    def delete(self, key):
        self.note("delete", key)
        super().delete(key)


class DyingStore(WatchedStore):
    """Dies in operation number `at`. If that is a write, `share` of the object gets through."""

    def __init__(self, root, at, share=0.0):
        super().__init__(root)
        self.at, self.share = at, share
        self.lock = threading.RLock()

    def note(self, operation, key):
        with self.lock:
            super().note(operation, key)
            if len(self.operations) > self.at:
                raise Killed

    def write(self, key, source):
        with self.lock:
            if len(self.operations) == self.at and self.share:
                data = source.read()
                FolderStore.write(self, key, io.BytesIO(data[: int(len(data) * self.share)]))
            super().write(key, source)


class SmallStore(FolderStore):
    """Holds `capacity` bytes. A write that does not fit leaves a short object."""

    def __init__(self, root, capacity):
        super().__init__(root)
        self.capacity = capacity
        self.lock = threading.Lock()

    def free_space(self):
        return self.capacity - sum(self.list("demo").values())

    def write(self, key, source):
        with self.lock:
            data, room = source.read(), self.free_space()
            super().write(key, io.BytesIO(data[:room]))
        if len(data) > room:
            raise StoreError("The store is full.")
