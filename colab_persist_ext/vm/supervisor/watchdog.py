"""Releases a runtime that nobody needs or that is at a limit, but never with unsaved work."""

import os
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from colab_persist_ext.errors import RuntimeBusyError
from colab_persist_ext.protocol.records import AT_LIMIT, IDLE, JOB_DONE
from colab_persist_ext.vm.supervisor.context import Context
from colab_persist_ext.vm.supervisor.jobs.jobs import Jobs
from colab_persist_ext.vm.supervisor.saving.saver import Saver

_TICK_SECONDS = 0.5
_REST_SECONDS = 300  # Colab has reclaimed idle machines after 7 minutes.
_LIMIT_GRACE_SECONDS = 30
_ABANDONED_STOP_SECONDS = 30


class Watchdog:
    def __init__(self, context: Context, saver: Saver, jobs: Jobs) -> None:
        self._context = context
        self._saver = saver
        self._jobs = jobs
        self._rested_since: float | None = None
        self._rest_put_off_until = 0.0

    def release_in(self) -> float | None:
        waits = [self._limit() - self._context.uptime]
        if (since := self._context.gate.idle_since()) is not None:
            waits.append(since + self._context.policy.idle_seconds - time.monotonic())
        return max(min(waits), 0) if min(waits) < float("inf") else None

    def run(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            try:
                self._act()
                self._context.warnings.pop("release", None)
            except RuntimeBusyError:
                continue  # Work arrived first, and goes first.
            except Exception as error:
                text = f"The runtime cannot save and release itself, so it stays up: {error}"
                self._context.warnings["release"] = text
                time.sleep(min(self._context.policy.checkpoint_seconds, 60))

    def _act(self) -> None:
        gate, policy = self._context.gate, self._context.policy
        since = gate.idle_since()
        idle = 0 if since is None else time.monotonic() - since
        if gate.sealed_at is not None:
            if time.monotonic() > gate.sealed_at + _ABANDONED_STOP_SECONDS:
                self._unassign()
        elif self._context.uptime >= self._limit():
            self._end_work()
            self._release(AT_LIMIT)
        elif idle >= policy.idle_seconds:
            self._release(IDLE, since)
        elif since is not None and self._jobs.want_release():
            self._release(JOB_DONE, since)
        elif since is not None and since != self._rested_since:
            self._rest_if_due(since)

    def _rest_if_due(self, since: float) -> None:
        wait = min(_REST_SECONDS, self._context.policy.idle_seconds / 3)
        if time.monotonic() < max(since + wait, self._rest_put_off_until):
            return
        if self._saver.rest(still_seconds=wait / 2):
            self._rested_since = since
        else:
            self._rest_put_off_until = time.monotonic() + wait / 2

    def _limit(self) -> float:
        policy = self._context.policy
        limits = [policy.max_seconds or float("inf")]
        if policy.max_units and policy.hourly_rate:
            limits.append(policy.max_units / policy.hourly_rate * 3600)
        return min(limits)

    def _end_work(self) -> None:
        # Transfers are left alone: they are how files get rescued when a save keeps failing.
        with ThreadPoolExecutor() as pool:
            for activity in self._context.gate.activities():
                if activity.kind != "transfer":
                    pool.submit(self._jobs.stop, activity.id, "interrupted", _LIMIT_GRACE_SECONDS)

    def _release(self, reason: str, idle_since: float | None = None) -> None:
        self._saver.seal_unwatched(reason, idle_since)
        self._unassign()

    def _unassign(self) -> None:
        address = os.environ.get("TBE_RUNTIME_ADDR")
        if not address:
            raise OSError("it was given no address to release itself at. Run %colab_stop.")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        opener.open(f"http://{address}/unassign", data=b"", timeout=30).close()
        time.sleep(_ABANDONED_STOP_SECONDS)  # An acceptance is no proof. Ask again if we live on.
