"""Runs code on the cell's thread, holds that thread still, and notices when others have run.

No signal is used, since one would cut a sleep or a read short in C code that does not retry.
Python's pending calls wait until the thread runs Python anyway.
"""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from colab_persist_ext.vm.capture_thread import alarm_paused

_add_pending_call = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.py_object)(
    ("Py_AddPendingCall", ctypes.pythonapi)
)


class MainThread:
    """After each `request_call`, the main thread runs `callback` with its current frame."""

    def __init__(self, callback: Callable[[FrameType], None]) -> None:
        self._callback, self._pid = callback, os.getpid()
        # While another thread holds this, the main thread waits in its pending call.
        self._hold = threading.Lock()
        self._cpu_seconds: float | None = None
        self.is_call_pending = self._is_in_call = False
        self.has_escaped = False
        """Whether an exception has taken the main thread out of `held`."""

    def request_call(self) -> None:
        # With a trace function, Python 3.11 spins for ever if a call arrives during another.
        if self._is_in_call:
            return
        self.is_call_pending, self._cpu_seconds = True, None
        # The pending call is `bool(self)`, since a ctypes callback would swallow an interrupt.
        truth_test = ctypes.cast(ctypes.pythonapi.PyObject_IsTrue, ctypes.c_void_p)
        if _add_pending_call(truth_test, self):
            self.is_call_pending = False

    def __bool__(self) -> bool:
        """The pending call. False tells Python that it went well."""
        if os.getpid() != self._pid:  # A forked worker inherits the call, and maybe a held lock.
            return False
        try:
            self._is_in_call = True
            try:
                with alarm_paused(), self._hold:
                    self.is_call_pending = False
            finally:
                self.has_escaped, self.is_call_pending = self.is_call_pending, False
            self._callback(sys._getframe(1))
        finally:
            self._is_in_call = False
        return False

    @contextmanager
    def held(self) -> Iterator[FrameType | None]:
        """Keep the main thread from running Python code, and yield its frame if it is asleep.

        It is asleep if it has a pending call, and has used no CPU time since the last `held`.
        """
        thread = threading.main_thread()
        before, self._cpu_seconds = self._cpu_seconds, _cpu_time(thread)
        with self._hold:
            self.has_escaped = False
            is_asleep = self.is_call_pending and before is not None and before == self._cpu_seconds
            yield sys._current_frames().get(thread.ident or 0) if is_asleep else None


class OtherThreads:
    """Watches the user's threads. Those that exist when this is made are the kernel's own."""

    def __init__(self) -> None:
        self._kernel_threads = set(threading.enumerate())

    def watch(self) -> Callable[[], bool]:
        """Returns a function that says whether a thread of the user's has run since this call."""
        before = self._clocks()
        return lambda: None in before.values() or self._clocks() != before

    def _clocks(self) -> dict[threading.Thread, float | None]:
        return {
            thread: _cpu_time(thread)
            for thread in threading.enumerate()
            if thread not in self._kernel_threads and not thread.name.startswith("colab-persist-")
        }


def _cpu_time(thread: threading.Thread) -> float | None:
    """A thread's CPU seconds, or `None` if it has ended or the system does not say."""
    try:
        if sys.platform == "linux":
            # Linux's id for the thread's clock. `pthread_getcpuclockid` may crash if it has ended.
            return time.clock_gettime(~(thread.native_id or 0) << 3 | 6)
    except OSError:
        pass
    return None
