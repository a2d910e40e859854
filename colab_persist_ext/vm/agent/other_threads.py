"""Tells whether a thread of the user's has run while variables were being saved."""

import threading
from collections.abc import Callable

from colab_persist_ext.vm.agent.main_thread import cpu_seconds


class OtherThreads:
    """Those that exist when this is made are the kernel's own."""

    def __init__(self) -> None:
        self._kernels = set(threading.enumerate())

    def watch(self) -> Callable[[], bool]:
        """The result says whether one has run since."""
        before = self._clocks()
        return lambda: None in before.values() or self._clocks() != before

    def _clocks(self) -> dict[threading.Thread, float | None]:
        return {
            thread: cpu_seconds(thread)
            for thread in threading.enumerate()
            if thread not in self._kernels and not thread.name.startswith("colab-persist-")
        }
