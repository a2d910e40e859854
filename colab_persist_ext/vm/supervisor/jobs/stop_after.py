"""Decides whether a runtime goes once work that was started with `--stop` has ended.

A client that sees the work end asks `judge`, and says whether other clients are alive. With no
client left, the watchdog asks `due_cause`.
"""

import time
from dataclasses import dataclass

from colab_persist_ext.base.locks import Lock, Rank
from colab_persist_ext.errors import RuntimeBusyError
from colab_persist_ext.events import format_duration
from colab_persist_ext.protocol.records import FOLLOWER_SECONDS, JobRequest, SelfRelease
from colab_persist_ext.stores.base import Storage
from colab_persist_ext.vm.supervisor.gate import Gate


@dataclass
class StopRequest:
    """That a job asked for its runtime to be released when it ends. Made as it is admitted."""

    job: JobRequest
    began_at: float
    followed_at: float  # When a client last asked how the job stands.
    ended_at: float | None = None
    is_refused: bool = False
    grace_until: float = 0  # After a failure, the runtime waits this long for another try.
    cause: SelfRelease = SelfRelease.JOB_DONE


class StopAfter:
    def __init__(self, gate: Gate, storage: Storage) -> None:
        self._gate, self._storage = gate, storage
        self._lock = Lock(Rank.STOP_REQUESTS)  # Owns the requests, and their fields.
        self._requests: dict[str, StopRequest] = {}

    def note(self, job: JobRequest) -> StopRequest | None:
        if not job.stop_after:
            return None
        with self._lock:
            self._requests[job.id] = StopRequest(job, time.monotonic(), time.monotonic())
            return self._requests[job.id]

    def note_follower(self, request: StopRequest) -> None:
        with self._lock:
            request.followed_at = time.monotonic()

    def note_end(self, request: StopRequest, has_failed: bool) -> None:
        with self._lock:
            request.ended_at = time.monotonic()
            request.grace_until = request.ended_at + request.job.grace * has_failed

    def leave(self, client: str) -> None:
        """A client that leaves for good counts as a job with `--stop` that has just ended."""
        job, now = JobRequest(client, client, ""), time.monotonic()
        with self._lock:
            self._requests[client] = StopRequest(job, now, now, now, cause=SelfRelease.CLIENT_LEFT)

    def judge(self, job: str | None, others_alive: bool) -> str | None:
        """Why the runtime stays up, if it does. `job` is `None` for a cell."""
        with self._lock:
            request = self._requests.get(job or "")
            objection = self._objection(request, others_alive)
            if request and objection:
                request.is_refused = True
            elif request and (left := request.grace_until - time.monotonic()) > 0:
                return f"The job failed, so it waits {format_duration(left)} for another try."
            return objection

    def due_cause(self) -> SelfRelease | None:
        with self._lock:
            return next(
                (each.cause for each in self._requests.values() if self._is_due(each)), None
            )

    def _is_due(self, request: StopRequest) -> bool:
        job, due = request.job, max(request.grace_until, request.followed_at + FOLLOWER_SECONDS)
        if not self._storage.keeps:  # The job's result is nowhere else, so wait for its reader.
            due = max(due, request.began_at + (job.timeout or 0))
        if request.ended_at is None or request.is_refused or time.monotonic() <= due:
            return False
        # With nobody to say which clients are alive, any that has started work is taken to be.
        starts = (at for client, at in self._gate.last_starts().items() if client != job.client)
        others_alive = job.is_shared or any(at > request.began_at for at in starts)
        return self._objection(request, others_alive) is None

    def _objection(self, request: StopRequest | None, others_alive: bool) -> str | None:
        last_start = max(self._gate.last_starts().values(), default=0)
        if request and request.ended_at and last_start > request.ended_at:
            return "It has been used again."
        if others_alive:
            return "Another client is using it."
        try:
            self._gate.refuse_if_busy("stop")
        except RuntimeBusyError as error:
            return str(error)
        return None
