"""Takes a capture on a thread of its own, while the cell's thread waits.

Pickling runs the variables' own code. On another thread that code cannot catch an exception meant
for the cell, print into the cell's output, or be affected by a mode that the cell has entered, such
as `torch.no_grad`. If it hangs, its thread is abandoned.
"""

import ctypes
import gc
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from colab_persist_ext.vm.guards import VariableGuard
from colab_persist_ext.vm.reduction import Guard
from colab_persist_ext.vm.values import Snapshot

T = TypeVar("T")
_LOOK_SECONDS = 0.1


class CaptureRunner:
    def __init__(self) -> None:
        self._streams = sys.stdout, sys.stderr
        self.hung: dict[str, str] = {}
        """The variables that are not to be waited for a second time, each with the reason."""

    def take(self, work: Callable[[Guard], T], seconds: float) -> T | BaseException:
        """Run `work`, and start again without any variable that takes over `seconds`.

        An error of `work` is returned, so whatever this raises comes from the cell's own signals.
        """
        with _collector_off(), _muted(self._streams[0]), _muted(self._streams[1]):
            while True:
                variables = VariableGuard(seconds, self.hung)
                attempt = _Attempt(work, variables)
                try:
                    attempt.start()
                    while not attempt.ended.wait(_LOOK_SECONDS) and not attempt.is_stuck():
                        pass
                finally:
                    outcome = attempt.collect()
                if outcome is not None:
                    return outcome
                if attempt.stuck_at:
                    variables.refuse_as_hung(attempt.stuck_at)


class _Attempt(threading.Thread, Generic[T]):
    def __init__(self, work: Callable[[Guard], T], variables: VariableGuard) -> None:
        super().__init__(name="colab-persist-capture", daemon=True)
        self._work, self._variables = work, variables
        self._lock = threading.Lock()  # Owns `_outcome` and `variables.is_cancelled`.
        self._outcome: T | BaseException | None = None
        self.stuck_at: str | None = None
        self.ended = threading.Event()

    def run(self) -> None:
        outcome: T | BaseException
        try:
            outcome = self._work(self._variables.guard)
        except BaseException as error:
            outcome = error
        with self._lock:
            if not self._variables.is_cancelled:
                self._outcome = outcome
            elif isinstance(outcome, Snapshot):
                outcome.discard()
        self.ended.set()

    def is_stuck(self) -> bool:
        self.stuck_at = self._variables.overdue()
        return bool(self.stuck_at)

    def collect(self) -> T | BaseException | None:
        """The attempt's outcome. If it has none yet, the attempt is abandoned."""
        with self._lock:
            self._variables.is_cancelled = self._outcome is None
            if self._outcome is None and self.stuck_at:  # This ends a hang in Python, but not in C.
                thread, error = ctypes.c_ulong(self.ident or 0), ctypes.py_object(KeyboardInterrupt)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, error)
            return self._outcome


@contextmanager
def alarm_paused() -> Iterator[None]:
    """Pause the cell's `signal.alarm`, so that its time limit does not count our pause."""
    remaining, interval = signal.setitimer(signal.ITIMER_REAL, 0)
    try:
        yield
    finally:
        if remaining and not signal.getitimer(signal.ITIMER_REAL)[0]:
            signal.setitimer(signal.ITIMER_REAL, remaining, interval)


@contextmanager
def _collector_off() -> Iterator[None]:
    """Pause the garbage collector, which would run the cell's finalizers on the wrong thread."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


@contextmanager
def _muted(stream: Any) -> Iterator[None]:
    """Drop what capture threads print. IPython also swaps `write`, so this cannot be permanent."""
    write = stream.write
    stream.write = lambda text: (
        len(text) if type(threading.current_thread()) is _Attempt else write(text)
    )
    try:
        yield
    finally:
        stream.write = write
