"""Reaches the thread that runs the cell, with no signal.

A signal would cut a sleep or a read short in any C code that does not try again. Python's pending
calls wait until the thread runs Python anyway.
"""

import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_add_pending_call = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.py_object)(
    ("Py_AddPendingCall", ctypes.pythonapi)
)


class MainThread:
    """After each `request_call`, the main thread runs `callback` with its current frame."""

    def __init__(self, callback: Callable[[FrameType], None]) -> None:
        self._callback, self._pid = callback, os.getpid()
        self._hold = threading.Lock()  # Held by whoever needs the main thread to stand still.
        self._cpu_seconds: float | None = None
        self.is_call_pending = False
        self.has_escaped = False
        """Whether an exception has taken the main thread out of `held`."""

    def request_call(self) -> None:
        self.is_call_pending, self._cpu_seconds = True, None
        # A ctypes callback would swallow an exception, such as an interrupt. This passes it on.
        truth_test = ctypes.cast(ctypes.pythonapi.PyObject_IsTrue, ctypes.c_void_p)
        if _add_pending_call(truth_test, self):
            self.is_call_pending = False

    def __bool__(self) -> bool:
        """The pending call. False tells Python that it went well."""
        if os.getpid() == self._pid:  # A forked worker inherits the call, and maybe a held lock.
            try:
                with alarm_paused(), self._hold:
                    self.is_call_pending = False
            finally:
                self.has_escaped, self.is_call_pending = self.is_call_pending, False
            self._callback(sys._getframe(1))
        return False

    @contextmanager
    def held(self) -> Iterator[FrameType | None]:
        """Its frame, if it has slept in one call since the last try. It cannot go on meanwhile."""
        thread = threading.main_thread()
        before, self._cpu_seconds = self._cpu_seconds, _cpu_time(thread)
        with self._hold:
            self.has_escaped = False
            is_asleep = self.is_call_pending and before is not None and before == self._cpu_seconds
            yield sys._current_frames().get(thread.ident or 0) if is_asleep else None


class OtherThreads:
    """Those that exist when this is made are the kernel's own."""

    def __init__(self) -> None:
        self._kernel_threads = set(threading.enumerate())

    def watch(self) -> Callable[[], bool]:
        """The result says whether one has run since."""
        before = self._clocks()
        return lambda: None in before.values() or self._clocks() != before

    def _clocks(self) -> dict[threading.Thread, float | None]:
        return {
            thread: _cpu_time(thread)
            for thread in threading.enumerate()
            if thread not in self._kernel_threads and not thread.name.startswith("colab-persist-")
        }


@contextmanager
def alarm_paused() -> Iterator[None]:
    """The cell's own time limit is not to count the time that we take from it."""
    remaining, interval = signal.setitimer(signal.ITIMER_REAL, 0)
    try:
        yield
    finally:
        if remaining and not signal.getitimer(signal.ITIMER_REAL)[0]:
            signal.setitimer(signal.ITIMER_REAL, remaining, interval)


def _cpu_time(thread: threading.Thread) -> float | None:
    """`None` if it has ended, or if the system does not say."""
    try:
        if sys.platform == "linux":
            # The number of its clock. `pthread_getcpuclockid` may crash on a thread that has ended.
            return time.clock_gettime(~(thread.native_id or 0) << 3 | 6)
    except OSError:
        pass
    return None
