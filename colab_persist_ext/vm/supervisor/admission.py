"""Decides what may run: work, or a save that needs the runtime to itself, but never both."""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from colab_persist_ext.advice import Remedy, remedy
from colab_persist_ext.base.drafts import write_atomically
from colab_persist_ext.base.logs import logged
from colab_persist_ext.errors import ColabPersistError, RuntimeBusyError
from colab_persist_ext.protocol import calls, wire
from colab_persist_ext.protocol.records import Activity, KernelAddress
from colab_persist_ext.protocol.wire import SavingError, SealedError
from colab_persist_ext.vm.kernels import Kernel

_RETRY_SECONDS = 5


class Gate:
    def __init__(self, seal: Path) -> None:
        self._seal = seal  # A file, since a release may be under way when a supervisor is killed.
        self._changed = threading.Condition()
        self._activities: dict[str, Activity] = {}
        self._exclusive = False
        self._lets_reads = False
        self._clients_at_work = 0
        self.flushing_since: float | None = None
        self._last_work = time.monotonic()
        self._spells: deque[list[float]] = deque(maxlen=1000)  # When work began and ended.
        self.last_client: dict[str, float] = {}  # When each client last started work.
        self.sealed_at = time.monotonic() if seal.exists() else None

    def admit(self, activity: Activity, only_reads: bool = False) -> None:
        with self._changed:
            if activity.id not in self._activities:
                self._refuse_if_sealed()
                if self._exclusive and not (only_reads and self._lets_reads):
                    raise SavingError("The runtime is saving. Try again in a moment.")
                if not only_reads:  # Fetching a job's results is no new use of its runtime.
                    self.last_client[activity.client] = time.monotonic()
            if not self._activities:
                self._spells.append([time.time(), math.inf])
            self._activities[activity.id] = activity

    def finish(self, id: str) -> None:
        with self._changed:
            if self._activities.pop(id, None):
                if not self._activities:
                    self._spells[-1][1] = time.time()
                self.touch()
                self._changed.notify_all()

    @contextmanager
    def working(self, label: str, project: str, client: str) -> Iterator[str]:
        """Count something that a client waits for as work. Yields its id."""
        id = f"{label}-{os.urandom(3).hex()}"
        self.admit(Activity(id, "transfer", project, client))
        try:
            yield id
        finally:
            self.finish(id)

    def require_idle(self, action: str) -> None:
        self.refuse_if_busy(action)

    @property
    def is_saving(self) -> bool:
        return self._exclusive

    @contextmanager
    def for_a_client(self) -> Iterator[None]:
        """A save or restore that someone has asked for is no idle time, however long it takes."""
        with self._changed:
            self._clients_at_work += 1
        try:
            yield
        finally:
            with self._changed:
                self._clients_at_work -= 1
                self.touch()

    @contextmanager
    def exclusive(self, action: str, owner: str | None = None) -> Iterator[None]:
        """Keep all work out. `owner` is the one activity that may be running."""
        with self._changed:
            self.wait_for_save()
            self.refuse_if_busy(action, owner)
            self._exclusive = True
        try:
            yield
        finally:
            with self._changed:
                self._exclusive = False
                self._changed.notify_all()

    @contextmanager
    def letting_reads(self) -> Iterator[None]:
        """Inside `exclusive`, around a step that can stall, so that files can still be rescued."""
        with self._changed:
            owners, self._lets_reads = set(self._activities), True
        try:
            yield
        finally:
            with self._changed:
                self._lets_reads = False
                self._changed.wait_for(lambda: self._activities.keys() <= owners)

    @contextmanager
    def flushing(self) -> Iterator[None]:
        with self.letting_reads():
            self.flushing_since = time.monotonic()
            try:
                yield
            finally:
                self.flushing_since = None

    def wait_for_save(self) -> None:
        """Raises if it was the last one, so that no work is sent to a machine about to go."""
        with self._changed:
            self._changed.wait_for(lambda: not self._exclusive)
            self._refuse_if_sealed()

    def refuse_if_busy(
        self, action: str, owner: str | None = None, project: str | None = None
    ) -> None:
        running = (work for work in self.activities() if project in (None, work.project))
        if others := [work for work in running if work.id != owner]:
            step: str | Remedy = "Wait for it. If its client has died, it lapses within a minute."
            if others[0].kind != "transfer":
                step = remedy("Wait for it, or end it with {}.", "cancel", id=others[0].id)
            names = " and ".join(map(str, others))
            raise RuntimeBusyError(f"Cannot {action} while {names} is running.", step)

    def seal(self) -> None:
        """Admit nothing ever again. Call it inside `exclusive`, after the last save."""
        self.sealed_at = time.monotonic()
        with logged(OSError):  # A full disk must not keep a saved runtime up.
            self._seal.touch()

    def touch(self) -> None:
        self._last_work = time.monotonic()

    def activities(self) -> tuple[Activity, ...]:
        with self._changed:
            return tuple(self._activities.values())

    def work_since(self, moment: float) -> float:
        """In seconds."""
        with self._changed:
            spans = (min(end, time.time()) - max(start, moment) for start, end in self._spells)
            return sum(span for span in spans if span > 0)

    def idle_since(self) -> float | None:
        with self._changed:
            return None if self._activities or self._clients_at_work else self._last_work

    def _refuse_if_sealed(self) -> None:
        if self.sealed_at is not None:
            raise SealedError("The runtime has made its last save and is being released.")


class Keeper:
    """Colab counts only kernel activity, so a spare kernel waits for as long as we really work."""

    def __init__(self, record: Path) -> None:
        self._record = record
        self._changed = threading.Condition()
        self._holders = 0

    def enlist(self, kernel: KernelAddress) -> None:
        write_atomically(self._record, wire.dumps(kernel))
        with self._changed:
            self._changed.notify_all()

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
        with self._changed:
            self._changed.wait_for(lambda: not self._holders)

    def run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._holders)
                kernel = Kernel.recorded_in(self._record)
                if kernel is None or not kernel.is_alive():
                    self._changed.wait(_RETRY_SECONDS)
                    continue
            with logged(ColabPersistError):
                kernel.call(calls.Hold())

    def _count(self, change: int) -> None:
        with self._changed:
            self._holders += change
            self._changed.notify_all()
