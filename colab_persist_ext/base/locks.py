"""The one order in which the client and the supervisor take their locks.

A thread that holds a lock may take only one of a later rank, or of the same rank and a later name.
So no two threads can wait for each other. The slow locks come first, so none of the quick ones is
ever held while its thread waits for a save or for pip. Any other order is logged as a fault, which
fails the test that it happens in.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum, auto

from colab_persist_ext.base import logs
from colab_persist_ext.base.waits import wait_until


class Rank(IntEnum):
    # On the client, for as long as a step takes. The first five are files that all clients share.
    WORK = auto()  # Following one piece of work through all its tries.
    JOB = auto()  # Fetching a job's files, and stopping its runtime.
    KERNEL = auto()  # Starting or restarting one project's kernel.
    CLAIM = auto()  # Deciding who may write one project.
    RUNTIME_NAME = auto()  # Renting, setting up or releasing the runtime of one name.
    BOOT = auto()  # The first contact with a runtime, and passing on changed settings.
    MOUNT = auto()  # Mounting Drive.
    CONSENT = auto()  # Asking Colab whether a runtime may use Drive.
    CHANNEL = auto()  # Opening one kernel's websocket.
    DRIVE_TOKEN = auto()  # Renewing the token for Drive's API.
    # On the client, for a moment.
    SETTINGS = auto()  # A manager's settings, and the parts that were made for them.
    STREAMS = auto()  # Its open shells and ports.
    CONNECTIONS = auto()  # Its connections to runtimes.
    WATCHER = auto()  # The watcher's threads, and the secrets that it was told.
    LEDGER = auto()  # One statement or transaction.
    # On the runtime, for as long as a step takes.
    WHOLE_RUNTIME = auto()  # The gate, closed to all work for a durable save or a rollback.
    PROJECT = auto()  # Saving, restoring or thinning one project, or moving its variables.
    STATE_FOLDER = auto()  # A project's state folder, which its kernel and its scripts write too.
    PACKAGES = auto()  # Running pip or apt.
    ROOM = auto()  # Planning the room in the store, which all projects share.
    CONTENT = auto()  # Reading or moving the files that lie directly in /content.
    # On the runtime, for a moment.
    STREAM_TURN = auto()  # One exchange of a client's frames.
    SHELLS = auto()  # Which shells count as work.
    JOBS = auto()
    CELLS = auto()
    REPORT = auto()
    NEWS = auto()  # What the runtime has yet to tell the `notify` address.
    STOP_REQUESTS = auto()  # Which jobs have asked for a release.
    LEASES = auto()  # Which transfers count as work.
    GATE = auto()
    # On either side.
    FIELDS = auto()  # A few fields of one object. No other lock is taken meanwhile.


class _Held(threading.local):
    def __init__(self) -> None:
        self.locks: list[Lock] = []


_held = _Held()


class Lock:
    """A thread may take it again while it holds it. A long wait for it says what it is held for."""

    def __init__(self, rank: Rank = Rank.FIELDS, name: str = "", purpose: str = "") -> None:
        self._place = rank, name
        self._purpose = purpose or f"the lock {rank.name}"
        self._monitor = threading.Condition()

    def __enter__(self) -> None:
        if not self.is_mine:
            for earlier in _held.locks:
                if earlier._place >= self._place:
                    logs.fault(f"Took the lock {self._place} while holding {earlier._place}")
        depth = len(_held.locks)
        try:
            wait_until(self._take, lambda: self._purpose)
        except BaseException:  # A listener may raise just after the wait has succeeded.
            if len(_held.locks) > depth:
                self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        _held.locks.remove(self)
        self._release()

    @property
    def is_mine(self) -> bool:
        return self in _held.locks

    @contextmanager
    def held_for(self, purpose: str) -> Iterator[None]:
        """`purpose` is what others then wait for, such as "a save of project 'a'"."""
        with self:
            earlier, self._purpose = self._purpose, purpose
            try:
                yield
            finally:
                self._purpose = earlier

    @contextmanager
    def if_free(self) -> Iterator[bool]:
        """Yields whether it has the lock. It never waits, so it may be used out of order."""
        is_taken = self._take(0)
        try:
            yield is_taken
        finally:
            if is_taken:
                self.__exit__()

    def wait_for(self, condition: Callable[[], object], seconds: float | None = None) -> bool:
        """Let go of the lock until `condition` holds. Whoever changes that calls `notify_all`."""
        return bool(self._monitor.wait_for(condition, seconds))

    def notify_all(self) -> None:
        self._monitor.notify_all()

    def _take(self, seconds: float) -> bool:
        if is_taken := self._acquire(seconds):
            _held.locks.append(self)
        return is_taken

    def _acquire(self, seconds: float) -> bool:
        return self._monitor.acquire(timeout=seconds)

    def _release(self) -> None:
        self._monitor.release()
