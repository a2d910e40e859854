import sys
import threading
import time


class Clock:
    """In place of the module `time`. Sleeping moves it, and runs the chores that fall due."""

    def __init__(self, chores):
        self._chores = chores
        self._skipped = 0.0
        self._due = {}
        self._owner = threading.current_thread()
        self._is_advancing = False

    def install(self, patch):
        for name, module in list(sys.modules.items()):
            is_ours = name.startswith("colab_persist_ext.") and ".checkpoints" not in name
            if is_ours and getattr(module, "time", None) is time:
                patch.setattr(module, "time", self)

    def __getattr__(self, name):
        return getattr(time, name)

    def time(self):
        return time.time() + self._skipped

    def monotonic(self):
        return time.monotonic() + self._skipped

    def sleep(self, seconds):
        if threading.current_thread() is self._owner and not self._is_advancing:
            self.advance(seconds)
        time.sleep(0.002)  # For a job's thread or process, which is real.

    def advance(self, seconds):
        """In at most 30 steps, so a chore runs less often than it would, but never sooner."""
        steps = min(int(seconds) + 1, 30)
        self._is_advancing = True
        try:
            for _ in range(steps):
                self._skipped += seconds / steps
                for chore, interval in self._chores():
                    if self.monotonic() >= self._due.get(chore, 0):
                        self._due[chore] = self.monotonic() + interval
                        chore()
        finally:
            self._is_advancing = False
