"""How much room Drive really has, and whether deleting gives any back.

The mount's figure may lag behind our writes, and what we delete may stay in Drive's bin. Neither
is documented, so both are learned by comparing the figure with what we have done.
"""

import time
from collections import deque
from dataclasses import dataclass

from colab_persist_ext.base.locks import Lock
from colab_persist_ext.checkpoints.upkeep.retention import GRACE_SECONDS

_PATIENCE_SECONDS = 1800  # Room that is not back by then counts as binned, until it does come.
_CREDIT_SECONDS = 2 * 3600  # Room that comes later is the user's doing, and may not come again.
_MEMORY_SECONDS = 6 * 3600


@dataclass
class _Deletion:
    at: float
    size: int
    missing: int  # How much of its room has not come back.


class QuotaWatch:
    def __init__(self) -> None:
        self.binned_share: float | None = None  # Of what was deleted, from 0 to 1, once known.
        self._lock = Lock()  # Owns all of its state. Several threads write packs.
        self._reported = 0
        self._writes: deque[tuple[float, int]] = deque()  # Those that may not have been uploaded.
        self._uncounted = 0  # How much of them the figure has not yet dropped by.
        self._largest_write = 0
        self._deletions: deque[_Deletion] = deque()
        self._expected = 0  # What is free by now, unless more room has come back.

    @property
    def awaited(self) -> int:
        """The bytes that were deleted so lately that they may well come back."""
        since = time.monotonic() - _PATIENCE_SECONDS
        with self._lock:
            return sum(deletion.missing for deletion in self._deletions if deletion.at > since)

    def note_write(self, size: int) -> None:
        with self._lock:
            self._writes.append((time.monotonic(), size))
            self._uncounted += size
            self._expected -= size
            self._largest_write = max(self._largest_write, size)

    def note_deletion(self, size: int) -> None:
        with self._lock:
            self._deletions.append(_Deletion(time.monotonic(), size, size))

    def note_flush(self) -> None:
        with self._lock:
            self._writes.clear()

    def free(self, reported: int) -> int:
        """Takes the mount's figure, and returns what will be free once all is uploaded."""
        now = time.monotonic()
        with self._lock:
            while self._writes and self._writes[0][0] < now - GRACE_SECONDS:
                self._writes.popleft()
            uncounted = self._uncounted - max(0, self._reported - reported)
            self._uncounted = max(0, min(uncounted, sum(size for _, size in self._writes)))
            self._reported, free = reported, reported - self._uncounted
            self._credit(free, now)
            self._judge(now)
        return max(0, free)

    def _credit(self, free: int, now: float) -> None:
        """Put any rise down to the deletions that still wait for their room, oldest first."""
        waiting = [d for d in self._deletions if d.missing and d.at > now - _CREDIT_SECONDS]
        for deletion in waiting:
            back = max(0, min(free - self._expected, deletion.missing))
            deletion.missing -= back
            self._expected += back
        if not any(deletion.missing for deletion in waiting):
            self._expected = free

    def _judge(self, now: float) -> None:
        while self._deletions and self._deletions[0].at < now - _MEMORY_SECONDS:
            self._deletions.popleft()
        due = [d for d in self._deletions if not d.missing or d.at < now - _PATIENCE_SECONDS]
        if (deleted := sum(d.size for d in due)) > self._largest_write / 2:  # Less may be noise.
            self.binned_share = sum(d.missing for d in due) / deleted
