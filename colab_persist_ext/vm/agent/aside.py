"""Takes a capture on a thread of its own, while the cell's thread waits.

Pickling runs the variables' own code. There, it cannot catch an exception that was meant for the
cell, print into the cell's output, or be swayed by a mode that the cell has entered. If it hangs,
it is left behind.
"""

import ctypes
import gc
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from colab_persist_ext.events import format_duration
from colab_persist_ext.vm.reduction import Attend, UnfitError
from colab_persist_ext.vm.values import Snapshot

_LOOK_SECONDS = 0.1


class Aside:
    def __init__(self) -> None:
        self._streams = sys.stdout, sys.stderr
        self.hung: dict[str, str] = {}
        """The variables that are not to be waited for a second time, each with the reason."""

    def take(self, work: Callable[[Attend], Snapshot], seconds: float) -> Snapshot | BaseException:
        """Returns what `work` raises. So whatever this raises is from the cell's own signals."""
        with _collector_off(), _muted(self._streams[0]), _muted(self._streams[1]):
            while True:
                attempt = _Attempt(work, self.hung)
                try:
                    attempt.start()
                    while not attempt.ended.wait(_LOOK_SECONDS) and not attempt.overdue(seconds):
                        pass
                finally:
                    outcome = attempt.collect()
                if outcome is not None:
                    return outcome
                if name := attempt.stuck_at:
                    self.hung[name] = f"it hung for {format_duration(seconds)}"


class _Attempt(threading.Thread):
    def __init__(self, work: Callable[[Attend], Snapshot], hung: dict[str, str]) -> None:
        super().__init__(name="colab-persist-capture", daemon=True)
        self._work, self._hung = work, hung
        self._lock = threading.Lock()  # Owns the next two.
        self._outcome: Snapshot | BaseException | None = None
        self._is_abandoned = False
        self._in_hand: tuple[str, float] | None = None
        self.stuck_at: str | None = None
        self.ended = threading.Event()

    def run(self) -> None:
        outcome: Snapshot | BaseException
        try:
            outcome = self._work(self._attend)
        except BaseException as error:
            outcome = error
        with self._lock:
            if not self._is_abandoned:
                self._outcome = outcome
            elif isinstance(outcome, Snapshot):
                outcome.discard()
        self.ended.set()

    def overdue(self, seconds: float) -> bool:
        if (in_hand := self._in_hand) and time.monotonic() > in_hand[1] + seconds:
            self.stuck_at = in_hand[0]
        return bool(self.stuck_at)

    def collect(self) -> Snapshot | BaseException | None:
        """Its outcome. If it has none yet, it is given up."""
        with self._lock:
            self._is_abandoned = self._outcome is None
            if self._is_abandoned and self.stuck_at:  # This ends a hang in Python, though not in C.
                thread, error = ctypes.c_ulong(self.ident or 0), ctypes.py_object(KeyboardInterrupt)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, error)
            return self._outcome

    @contextmanager
    def _attend(self, name: str) -> Iterator[None]:
        if self._is_abandoned:
            raise KeyboardInterrupt
        if name in self._hung:
            raise UnfitError(self._hung[name])
        self._in_hand = name, time.monotonic()
        try:
            yield
        except KeyboardInterrupt:
            if self._is_abandoned:
                raise
            raise UnfitError("it raised KeyboardInterrupt") from None
        finally:
            self._in_hand = None


@contextmanager
def _collector_off() -> Iterator[None]:
    """It would run the cell's finalizers on the wrong thread, and lengthen the pause."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


@contextmanager
def _muted(stream: Any) -> Iterator[None]:
    """For captures alone. IPython swaps `write` too, around each cell, so ours cannot stay."""
    write = stream.write
    stream.write = lambda text: (
        len(text) if type(threading.current_thread()) is _Attempt else write(text)
    )
    try:
        yield
    finally:
        stream.write = write
