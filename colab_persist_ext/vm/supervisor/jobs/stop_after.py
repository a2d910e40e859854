"""Decides whether work that asked to stop its runtime does. Nothing else does, here or on a client.

A client that sees the work end asks `judge`, and adds the one fact that only it knows. With no
client left, the watchdog asks `is_due`.
"""

import time
from dataclasses import dataclass, field

from colab_persist_ext.errors import RuntimeBusyError
from colab_persist_ext.events import format_duration
from colab_persist_ext.protocol.records import FOLLOWER_SECONDS, JobRequest
from colab_persist_ext.stores.base import Storage
from colab_persist_ext.vm.supervisor.admission import Gate


@dataclass
class Wish:
    """A job's, from its admission on."""

    request: JobRequest
    began_at: float
    watched_at: float
    ended_at: float | None = None
    is_refused: bool = False
    grace_until: float = 0

    def end(self, has_failed: bool) -> None:
        self.grace_until = time.monotonic() + self.request.grace * has_failed
        self.ended_at = time.monotonic()


@dataclass
class StopAfter:
    _gate: Gate
    _storage: Storage
    _wishes: dict[str, Wish] = field(default_factory=dict)

    def note(self, request: JobRequest) -> Wish:
        wish = Wish(request, time.monotonic(), time.monotonic())
        if request.stop_after:
            self._wishes[request.id] = wish
        return wish

    def leave(self, client: str) -> None:
        """A client's last word. It is the wish of a job that ends now."""
        now = time.monotonic()
        self._wishes[client] = Wish(JobRequest(client, client, ""), now, now, ended_at=now)

    def judge(self, job: str | None, others_alive: bool) -> str | None:
        """Why the runtime stays up, if it does. `job` is `None` for a cell."""
        wish = self._wishes.get(job or "")
        objection = self._objection(wish, others_alive)
        if wish and objection:
            wish.is_refused = True
        elif wish and (left := wish.grace_until - time.monotonic()) > 0:
            return f"The job failed, so it waits {format_duration(left)} for another try."
        return objection

    def is_due(self) -> bool:
        return any(map(self._is_due, list(self._wishes.values())))

    def _is_due(self, wish: Wish) -> bool:
        due = max(wish.grace_until, wish.watched_at + FOLLOWER_SECONDS)
        if not self._storage.keeps:  # Its result is nowhere else, so it waits.
            due = max(due, wish.began_at + (wish.request.timeout or 0))
        if wish.ended_at is None or wish.is_refused or time.monotonic() <= due:
            return False
        # With nobody to say which clients are alive, any that was about is taken to be.
        starts = self._gate.last_client.copy()
        starts.pop(wish.request.client, None)
        others = wish.request.is_shared or any(at > wish.began_at for at in starts.values())
        return self._objection(wish, others) is None

    def _objection(self, wish: Wish | None, others_alive: bool) -> str | None:
        last_start = max(self._gate.last_client.copy().values(), default=0)
        if wish and wish.ended_at and last_start > wish.ended_at:
            return "It has been used again."
        if others_alive:
            return "Another client is using it."
        try:
            self._gate.require_idle("stop")
        except RuntimeBusyError as error:
            return str(error)
        return None
