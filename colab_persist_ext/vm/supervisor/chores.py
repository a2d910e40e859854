"""What the supervisor does by the clock. Each chore has a thread, so a slow one delays no other."""

import logging
import threading
import time
from collections.abc import Callable

from colab_persist_ext.base.locks import Lock

Chore = Callable[[], None]
_log = logging.getLogger(__name__)


class Chores:
    def __init__(self) -> None:
        self._lock = Lock()  # Owns the next two.
        self._intervals: dict[Chore, float] = {}
        self._has_started = False

    def every(self, seconds: float, chore: Chore) -> None:
        with self._lock:
            self._intervals[chore] = seconds
            if self._has_started:
                _start(chore, seconds)

    def start(self) -> None:
        with self._lock:
            self._has_started = True
            for chore, seconds in self._intervals.items():
                _start(chore, seconds)


def _start(chore: Chore, seconds: float) -> None:
    def repeat() -> None:
        while True:
            time.sleep(seconds)
            try:
                chore()
            except Exception:
                _log.exception("A chore failed")

    threading.Thread(target=repeat, daemon=True).start()
