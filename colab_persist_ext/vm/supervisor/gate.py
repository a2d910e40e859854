"""Decides what may run: work, or a step that needs the runtime or a project to itself."""

import logging
import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path

from colab_persist_ext.advice import Remedy, remedy
from colab_persist_ext.base.locks import Lock, Rank
from colab_persist_ext.base.logs import logged
from colab_persist_ext.base.waits import wait_until
from colab_persist_ext.errors import RuntimeBusyError
from colab_persist_ext.protocol.records import Activity
from colab_persist_ext.protocol.wire import SavingError, SealedError

_log = logging.getLogger(__name__)


class Gate:
    """Each check and the admission or closing that follows from it are one step, under `_lock`.

    Work that finds the gate closed is refused, never made to wait: a cell that waited here would
    block its kernel, which the save may need. Its client calls `wait_until_open` and sends it anew.
    """

    def __init__(self, seal: Path) -> None:
        self._seal = seal  # A file, since a release may be under way when a supervisor is killed.
        self._whole_runtime = Lock(Rank.WHOLE_RUNTIME)
        self._lock = Lock(Rank.GATE)  # Owns all that follows.
        self._activities: dict[str, Activity] = {}
        self._closed_for: str | None = None  # The step that has the whole runtime.
        self._closed_projects: dict[str, str] = {}  # The step that has each project.
        self._queues: dict[str, str] = {}  # The client whose cells are queued in each project.
        self._lets_reads = False
        self._clients_waiting = 0
        self._last_work = time.monotonic()
        self._busy_spans: deque[list[float]] = deque(maxlen=1000)  # When work began and ended.
        self._last_starts: dict[str, float] = {}
        self.flushing_since: float | None = None
        self.sealed_at = time.monotonic() if seal.exists() else None

    def admit(self, activity: Activity, only_reads: bool = False) -> None:
        with self._lock:
            if activity.id not in self._activities:
                self._refuse_if_sealed()
                # Files can be fetched during a step that may stall, so that they can be rescued.
                may_read = only_reads and (self._lets_reads or not self._closed_for)
                if (step := self._obstacle(activity.project)) and not may_read:
                    raise SavingError(f"Work must wait for {step}. Try again in a moment.")
                # Neither fetching a job's results nor a queue's next cell is a new use.
                if not only_reads and self._queues.get(activity.project) != activity.client:
                    self._last_starts[activity.client] = time.monotonic()
            if not self._activities:
                self._busy_spans.append([time.time(), math.inf])
            self._activities[activity.id] = activity

    def finish(self, id: str) -> None:
        with self._lock:
            if self._activities.pop(id, None):
                if not self._activities:
                    self._busy_spans[-1][1] = time.time()
                self._last_work = time.monotonic()
                self._lock.notify_all()

    def note_queue(self, project: str, client: str | None) -> None:
        """The time between two queued cells is no idle time. `None` says that the queue is over."""
        with self._lock:
            if client:
                self._queues[project] = client
            else:
                del self._queues[project]
                self._last_work = time.monotonic()
                self._lock.notify_all()

    def has_queue(self, project: str | None = None) -> bool:
        with self._lock:
            return project in self._queues if project else bool(self._queues)

    def wait_for_queue(self, project: str) -> None:
        self._wait(lambda: "the cells that were queued first" if self.has_queue(project) else None)

    @contextmanager
    def working(self, label: str, project: str, client: str) -> Iterator[str]:
        """Count something that a client waits for as work. Yields its id."""
        id = f"{label}-{os.urandom(3).hex()}"
        self.admit(Activity(id, "transfer", project, client))
        try:
            yield id
        finally:
            self.finish(id)

    @contextmanager
    def for_a_client(self) -> Iterator[None]:
        """A save or restore that someone has asked for is no idle time, however long it takes."""
        with self._lock:
            self._clients_waiting += 1
        try:
            yield
        finally:
            with self._lock:
                self._clients_waiting -= 1
                self._last_work = time.monotonic()

    @contextmanager
    def closed(self, action: str, owner: str | None = None) -> Iterator[None]:
        """Keep all work out, or raise if some is running. `owner` is the one activity that may."""
        with self._whole_runtime.held_for(step := f"the runtime's {action}"):
            with self._lock:
                self._refuse_if_sealed()
                self.refuse_if_busy(action, owner)
                self._closed_for = step
            try:
                yield
            finally:
                with self._lock:
                    self._closed_for = None
                    self._lock.notify_all()

    @contextmanager
    def closed_to(self, project: str, action: str, step: str, client: str) -> Iterator[None]:
        """Like `closed`, for one project. Others work on, and `step` itself counts as work."""
        id = f"{action.split()[0]}-{os.urandom(3).hex()}"
        with self._lock:
            if not self._obstacle(project):
                self.refuse_if_busy(action, project=project)
            self.admit(Activity(id, "transfer", project, client))
            self._closed_projects[project] = step
        try:
            yield
        finally:
            with self._lock:
                del self._closed_projects[project]
                self.finish(id)

    @contextmanager
    def letting_reads(self) -> Iterator[None]:
        """Inside `closed`, around a step that can stall, so that files can still be rescued."""
        with self._lock:
            owners, self._lets_reads = set(self._activities), True
        try:
            yield
        finally:
            with self._lock:
                self._lets_reads = False
            self._wait(lambda: "a download to end" if self._activities.keys() - owners else None)

    @contextmanager
    def flushing(self) -> Iterator[None]:
        with self.letting_reads():
            with self._lock:
                self.flushing_since = time.monotonic()
            try:
                yield
            finally:
                with self._lock:
                    self.flushing_since = None

    def wait_until_open(self, project: str = "") -> None:
        """To `project`, or else to all. Raises after the last save, since it never opens again."""
        closed = self._closed_projects
        self._wait(lambda: self._obstacle(project or next(iter(closed.copy()), "")))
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
        """Admit nothing ever again. Call it inside `closed`, after the last save."""
        with self._lock:
            self.sealed_at = time.monotonic()
        _log.info("The last save is done, and no more work is admitted")
        with logged(OSError):  # A full disk must not keep a saved runtime up.
            self._seal.touch()

    @property
    def is_closed(self) -> bool:
        return self._closed_for is not None

    def activities(self) -> tuple[Activity, ...]:
        with self._lock:
            return tuple(self._activities.values())

    def last_starts(self) -> dict[str, float]:
        """When each client last started work."""
        with self._lock:
            return dict(self._last_starts)

    def seconds_of_work_since(self, moment: float) -> float:
        with self._lock:
            recent = takewhile(lambda span: span[1] > moment, reversed(self._busy_spans))
            return sum(max(min(end, time.time()) - max(start, moment), 0) for start, end in recent)

    def idle_since(self) -> float | None:
        with self._lock:
            is_needed = self._activities or self._clients_waiting or self._queues
            return None if is_needed else self._last_work

    def _obstacle(self, project: str) -> str | None:
        return self._closed_for or self._closed_projects.get(project)

    def _wait(self, obstacle: Callable[[], str | None]) -> None:
        def is_gone(seconds: float) -> bool:
            with self._lock:
                return self._lock.wait_for(lambda: not obstacle(), seconds)

        wait_until(is_gone, lambda: obstacle() or "the runtime")

    def _refuse_if_sealed(self) -> None:
        if self.sealed_at is not None:
            raise SealedError("The runtime has made its last save and is being released.")
