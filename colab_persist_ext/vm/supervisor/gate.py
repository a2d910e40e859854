"""Decides what may run: work, or a save that needs the runtime to itself, but never both."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from colab_persist_ext.errors import RuntimeBusyError
from colab_persist_ext.vm.records import Activity
from colab_persist_ext.vm.wire import SavingError, SealedError


class Gate:
    def __init__(self, seal: Path) -> None:
        self._seal = seal  # A file, since a release may be under way when a supervisor is killed.
        self._changed = threading.Condition()
        self._activities: dict[str, Activity] = {}
        self._exclusive = False
        self.flushing_since: float | None = None
        self._last_work = time.monotonic()
        self.last_client: dict[str, float] = {}  # When each client last started work.
        self.sealed_at = time.monotonic() if seal.exists() else None

    def admit(self, activity: Activity, only_reads: bool = False) -> None:
        with self._changed:
            if activity.id not in self._activities:
                self._refuse_if_sealed()
                if self._exclusive and not (only_reads and self.flushing_since):
                    raise SavingError("The runtime is saving. Try again in a moment.")
            self._activities[activity.id] = activity
            self.last_client[activity.client] = time.monotonic()

    def finish(self, id: str) -> None:
        with self._changed:
            if self._activities.pop(id, None):
                self.touch()
                self._changed.notify_all()

    @contextmanager
    def working(self, activity: Activity) -> Iterator[None]:
        self.admit(activity)
        try:
            yield
        finally:
            self.finish(activity.id)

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
    def flushing(self) -> Iterator[None]:
        """Inside `exclusive`. A flush can stall for hours, so files may be fetched meanwhile."""
        with self._changed:
            owners = set(self._activities)
            self.flushing_since = time.monotonic()
        try:
            yield
        finally:
            with self._changed:
                self.flushing_since = None
                self._changed.wait_for(lambda: self._activities.keys() <= owners)

    def wait_for_save(self) -> None:
        """Raises if it was the last one, so that no work is sent to a machine about to go."""
        with self._changed:
            self._changed.wait_for(lambda: not self._exclusive)
            self._refuse_if_sealed()

    def refuse_if_busy(self, action: str, owner: str | None = None) -> None:
        if others := [work for work in self.activities() if work.id != owner]:
            remedy = "Wait for it"
            if others[0].kind != "transfer":
                remedy += f", or end it with %colab_job {others[0].id} --cancel"
            raise RuntimeBusyError(
                f"Cannot {action} while {' and '.join(map(str, others))} is running. {remedy}."
            )

    def seal(self) -> None:
        """Admit nothing ever again. Call it inside `exclusive`, after the last save."""
        self.sealed_at = time.monotonic()
        with suppress(OSError):  # A full disk must not keep a saved runtime up.
            self._seal.touch()

    def touch(self) -> None:
        self._last_work = time.monotonic()

    def activities(self) -> tuple[Activity, ...]:
        with self._changed:
            return tuple(self._activities.values())

    def idle_since(self) -> float | None:
        with self._changed:
            return None if self._activities else self._last_work

    def _refuse_if_sealed(self) -> None:
        if self.sealed_at is not None:
            raise SealedError("The runtime has made its last save and is being released.")
