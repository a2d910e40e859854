"""Releases a runtime that nobody needs or that is at a limit, but never with unsaved work."""

import logging
import math
import os
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from colab_persist_ext.advice import remedy
from colab_persist_ext.base.logs import timed
from colab_persist_ext.errors import ProviderError, RuntimeBusyError
from colab_persist_ext.protocol.records import SelfRelease
from colab_persist_ext.protocol.terms import Terms
from colab_persist_ext.vm.supervisor.gate import Gate
from colab_persist_ext.vm.supervisor.jobs.jobs import Jobs
from colab_persist_ext.vm.supervisor.jobs.stop_after import StopAfter
from colab_persist_ext.vm.supervisor.news import News
from colab_persist_ext.vm.supervisor.saving.saver import Saver
from colab_persist_ext.vm.supervisor.warnings import Warnings

_REST_SECONDS = 300  # Save this soon: Colab has reclaimed machines after 7 idle minutes.
_ABANDONED_STOP_SECONDS = 30  # How long a client has to release a runtime that it has sealed.
_log = logging.getLogger(__name__)


@dataclass
class Watchdog:
    """The thread that runs `tick` owns its fields."""

    _terms: Terms
    _gate: Gate
    _warnings: Warnings
    _saver: Saver
    _jobs: Jobs
    _stop_after: StopAfter
    _news: News
    _rested_since: float | None = None
    _rest_put_off_until = 0.0
    _paused_until = 0.0

    def release_in(self) -> float | None:
        wait = self._terms.seconds_left
        if (since := self._gate.idle_since()) is not None:
            wait = min(wait, since + self._terms.policy.idle_seconds - time.monotonic())
        return max(wait, 0) if wait < math.inf else None

    def tick(self) -> None:
        if time.monotonic() < self._paused_until:
            return
        try:
            with suppress(RuntimeBusyError):  # Work arrived first, and goes first.
                self._act()
                self._warnings.clear("stays_up")
        except Exception as error:
            text = "The runtime cannot save and release itself, so it stays up:"
            self._warnings.set("stays_up", text, error)
            self._paused_until = time.monotonic() + min(self._terms.policy.checkpoint_seconds, 60)

    def _act(self) -> None:
        gate, policy = self._gate, self._terms.policy
        since = gate.idle_since()
        idle = 0 if since is None else time.monotonic() - since
        if gate.sealed_at is not None:
            if time.monotonic() > gate.sealed_at + _ABANDONED_STOP_SECONDS:
                self._unassign()
        elif self._terms.seconds_left <= 0:
            self._news.note_limit()
            self._end_work()
            self._release(SelfRelease.AT_LIMIT)
        elif idle >= policy.idle_seconds:
            self._release(SelfRelease.IDLE, since)
        elif since is not None and (cause := self._stop_after.due_cause()):
            self._release(cause, since)
        elif since is not None and since != self._rested_since:
            self._rest_if_due(since)

    def _rest_if_due(self, since: float) -> None:
        wait = min(_REST_SECONDS, self._terms.policy.idle_seconds / 3)
        if time.monotonic() < max(since + wait, self._rest_put_off_until):
            return
        if self._saver.rest(still_seconds=wait / 2):
            self._rested_since = since
        else:
            self._rest_put_off_until = time.monotonic() + wait / 2

    def _end_work(self) -> None:
        # Transfers are left alone: they are how files get rescued when a save keeps failing.
        with ThreadPoolExecutor() as pool:
            for activity in self._gate.activities():
                if activity.kind != "transfer":
                    pool.submit(self._jobs.stop, activity.id, "interrupted")

    def _release(self, reason: SelfRelease, idle_since: float | None = None) -> None:
        with timed(_log, f"Releasing itself ({reason})"):
            with self._news.before_release():
                self._saver.seal_unwatched(reason.value, idle_since)
            self._unassign()

    def _unassign(self) -> None:
        address = os.environ.get("TBE_RUNTIME_ADDR")
        if not address:
            text = "it was given no address to release itself at."
            raise ProviderError(text, remedy("Run {}.", "stop"))
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        opener.open(f"http://{address}/unassign", data=b"", timeout=30).close()
        # An acceptance is no proof. Ask again if we live on.
        self._paused_until = time.monotonic() + _ABANDONED_STOP_SECONDS
