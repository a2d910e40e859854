"""Colab counts only kernel activity, so a spare kernel is busy for as long as we really work."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from colab_persist_ext.base.drafts import write_atomically
from colab_persist_ext.base.locks import Lock
from colab_persist_ext.base.logs import logged
from colab_persist_ext.errors import ColabPersistError
from colab_persist_ext.protocol import calls, wire
from colab_persist_ext.protocol.records import KernelAddress
from colab_persist_ext.vm.kernels import Kernel

_RETRY_SECONDS = 5


class Keeper:
    def __init__(self, record: Path) -> None:
        self._record = record
        self._lock = Lock()  # Owns the next.
        self._holders = 0  # How many jobs, saves and restores are running.

    def enlist(self, kernel: KernelAddress) -> None:
        write_atomically(self._record, wire.dumps(kernel))
        with self._lock:
            self._lock.notify_all()

    def is_alive(self) -> bool:
        kernel = Kernel.recorded_in(self._record)
        return kernel is not None and kernel.is_alive()

    @contextmanager
    def busy(self) -> Iterator[None]:
        self._count(+1)
        try:
            yield
        finally:
            self._count(-1)

    def wait_for_rest(self) -> None:
        """The kernel calls this, and so looks busy to Colab until it returns."""
        with self._lock:
            self._lock.wait_for(lambda: not self._holders)

    def run(self) -> None:
        while True:
            with self._lock:
                self._lock.wait_for(lambda: self._holders)
                kernel = Kernel.recorded_in(self._record)
                if kernel is None or not kernel.is_alive():
                    self._lock.wait_for(self.is_alive, _RETRY_SECONDS)
                    continue
            with logged(ColabPersistError):
                kernel.call(calls.Hold())

    def _count(self, change: int) -> None:
        with self._lock:
            self._holders += change
            self._lock.notify_all()
