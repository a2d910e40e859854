"""A cell that stops halfway, and counts its runs in a folder that outlives its runtime."""

from tests.support.waiting import until

IGNORE_INTERRUPTS = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)"


class HeldCell:
    def __init__(self, folder, before, after):
        self._folder = folder
        self.code = f"""
import os, time
{before}
os.mkdir({str(folder)!r} + f"/run-{{time.time_ns()}}")
while not os.path.exists({str(folder / "go")!r}):
    time.sleep(0.02)
{after}
os.mkdir({str(folder)!r} + f"/end-{{time.time_ns()}}")
"""

    @property
    def runs(self):
        return len(list(self._folder.glob("run-*")))

    def wait_until_held(self):
        until(lambda: self.runs, timeout=120)

    def finish(self):
        (self._folder / "go").touch()
        until(lambda: list(self._folder.glob("end-*")))
