import sys
import threading
import time


class Clock:
    """In place of the module `time`. Sleeping moves it, and runs the chores that fall due."""

    def __init__(self, chores, settle):
        self._chores, self._settle = chores, settle
        self._skipped = 0.0
        self._due = {}
        self._owner = threading.current_thread()
        self._is_advancing = False
        self.sleepers = []  # For each job that waits for the clock, whether it may go on.
        self.most_steps = 30

    def install(self, patch):
        for name, module in list(sys.modules.items()):
            is_ours = name.startswith("colab_persist_ext.") and ".checkpoints" not in name
            if is_ours and getattr(module, "time", None) is time:
                patch(module, "time", self)

    def __getattr__(self, name):
        return getattr(time, name)

    @property
    def is_mine(self):
        """Whether the caller is the one who moves it."""
        return threading.current_thread() is self._owner and not self._is_advancing

    def time(self):
        return time.time() + self._skipped

    def monotonic(self):
        return time.monotonic() + self._skipped

    def sleep(self, seconds):
        if self.is_mine:
            self.advance(seconds)
        else:
            time.sleep(0.001)

    def advance(self, seconds, until=lambda: False):
        """In a few steps, so a chore runs less often than it would, but never sooner."""
        steps = min(int(seconds) + 1, self.most_steps)
        self._is_advancing = True
        try:
            for _ in range(steps):
                self._skipped += seconds / steps
                self._settle()
                for chore, interval in self._chores():
                    if self.monotonic() >= self._due.get(chore, 0):
                        self._due[chore] = self.monotonic() + interval
                        chore()
                if until():
                    return
        finally:
            self._is_advancing = False


class CodesClock:
    """What a simulated cell or script sleeps on. Its sleep can be interrupted."""

    def __init__(self, clock, is_stopped):
        self._clock, self._is_stopped = clock, is_stopped

    def sleep(self, seconds):
        clock = self._clock
        if clock.is_mine:
            clock.advance(seconds, self._is_stopped)
        else:
            due = clock.monotonic() + seconds

            def may_go_on():
                return clock.monotonic() >= due or self._is_stopped()

            clock.sleepers.append(may_go_on)
            while not may_go_on():
                time.sleep(0.002)
            clock.sleepers.remove(may_go_on)
        if self._is_stopped():
            raise KeyboardInterrupt

    advance = sleep
