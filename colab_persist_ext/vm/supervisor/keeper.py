"""Colab counts only kernel activity, so a spare kernel waits for as long as we really work."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from colab_persist_ext.errors import ColabPersistError
from colab_persist_ext.vm import wire
from colab_persist_ext.vm.kernels import KernelAddress
from colab_persist_ext.vm.layout import write_atomically

_RETRY_SECONDS = 5


class Keeper:
    def __init__(self, record: Path) -> None:
        self._record = record
        self._changed = threading.Condition()
        self._holders = 0

    def enlist(self, kernel: KernelAddress) -> None:
        write_atomically(self._record, wire.dumps(kernel))
        with self._changed:
            self._changed.notify_all()

    def is_alive(self) -> bool:
        kernel = self._kernel()
        return kernel is not None and kernel.is_alive()

    @contextmanager
    def busy(self) -> Iterator[None]:
        self._count(+1)
        try:
            yield
        finally:
            self._count(-1)

    def wait_for_rest(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._holders)

    def run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._holders)
                kernel = self._kernel()
                if kernel is None or not kernel.is_alive():
                    self._changed.wait(_RETRY_SECONDS)
                    continue
            with suppress(ColabPersistError):
                kernel.call("control", "hold")

    def _kernel(self) -> KernelAddress | None:
        if not self._record.exists():
            return None
        return wire.decode(KernelAddress, json.loads(self._record.read_bytes()))

    def _count(self, change: int) -> None:
        with self._changed:
            self._holders += change
            self._changed.notify_all()
