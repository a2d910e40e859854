"""Shows Colab that a client is there while work runs, as Google's own editor extension does.

Nobody has confirmed that a busy kernel alone keeps a runtime. So we hold a socket on that kernel,
and send the tunnel's ping. An idle runtime gets neither: that would be faked activity.
"""

import math
import threading
import time
from collections.abc import Callable

from colab_persist_ext.base.locks import Lock
from colab_persist_ext.base.logs import logged
from colab_persist_ext.errors import ColabPersistError
from colab_persist_ext.jupyter.channel import KernelChannel
from colab_persist_ext.jupyter.server import JupyterServer
from colab_persist_ext.manager.connection.control import KEEPER_KERNEL, Control
from colab_persist_ext.protocol.records import STALE_SECONDS, Report

PING_SECONDS = 300
LOOK_SECONDS = 10


class Presence:
    """A thread follows the runtime's own report, from `begin` until that shows no work."""

    def __init__(
        self,
        server: JupyterServer,
        control: Control,
        kernel_of: Callable[[str], KernelChannel],
        ping: Callable[[], None],
    ) -> None:
        self._server, self._control = server, control
        self._kernel_of, self._ping = kernel_of, ping
        self._keeper = KernelChannel(server, KEEPER_KERNEL, lambda channel, message: None)
        self._lock = Lock()  # Owns the next two.
        self._is_following = self._has_news = False
        self._pinged_at = -math.inf  # Owned by the thread.

    def begin(self) -> None:
        with self._lock:
            self._has_news = True
            if not self._is_following:
                self._is_following = True
                threading.Thread(target=self._follow, daemon=True).start()

    def close(self) -> None:
        self._keeper.close()

    def _follow(self) -> None:
        with logged(ColabPersistError):  # The runtime is gone, or the manager is closed.
            while self._look() or not self._rest():
                self._control.pause(LOOK_SECONDS)

    def _look(self) -> bool:
        """Whether work may still be running. An outage proves nothing."""
        with self._lock:
            self._has_news = False
        with logged(ColabPersistError):
            report = self._control.report(patience=0)
            is_stale = self._server.clock > (report.written_at or math.inf) + STALE_SECONDS
            if is_stale or not (report.activities or report.steps):
                self.close()
                return False
            # By the wall clock, so that a laptop that wakes up acts at once.
            is_due = not 0 <= time.time() - self._pinged_at < PING_SECONDS - LOOK_SECONDS
            self._hold_sockets(report, is_due)
            if is_due:
                self._ping()
                self._pinged_at = time.time()
        return True

    def _rest(self) -> bool:
        """False if work has begun during the last look."""
        with self._lock:
            self._is_following = self._has_news
            return not self._is_following

    def _hold_sockets(self, report: Report, is_due: bool) -> None:
        """A cell keeps its project's kernel busy, and a job or a save the keeper."""
        for work in report.activities:
            if work.kind == "cell" and not (channel := self._kernel_of(work.project)).is_open:
                channel.connect()
        has_job = any(work.kind == "job" for work in report.activities)
        if report.lacks_keeper or not (has_job or report.steps):
            self.close()
        elif is_due or not self._keeper.is_open:
            self._keeper.connect(is_busy=True)
