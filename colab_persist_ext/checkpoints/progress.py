"""Counts the work done and tells a listener, at a rate that a screen can show."""

import time

from colab_persist_ext.errors import CheckpointError
from colab_persist_ext.events import Listener, Progress, Stage

_SECONDS_APART = 0.1
_BYTES_APART = 16 << 20


class Meter:
    """Reports progress. An exception from the listener passes through, and cancels the work."""

    def __init__(self, listener: Listener, stage: Stage) -> None:
        self._listener = listener
        self._stage = stage
        self._text = ""
        self._files = self._files_total = self.bytes = self._bytes_total = 0
        self._reported_at = 0.0
        self._reported_bytes = 0
        self._cancelled = False

    def begin(self, text: str, files: int = 0, size: int = 0) -> None:
        self._text, self._files_total, self._bytes_total = text, files, size
        self._files = self.bytes = 0
        self.report()

    def advance(self, files: int = 0, size: int = 0) -> None:
        self._files += files
        self.bytes += size
        if (
            self.bytes - self._reported_bytes >= _BYTES_APART
            or time.monotonic() - self._reported_at >= _SECONDS_APART
        ):
            self.report()

    def cancel(self) -> None:
        """Make the next report raise, from another thread."""
        self._cancelled = True

    def report(self) -> None:
        if self._cancelled:
            raise CheckpointError("The save was interrupted. Save again to carry on.")
        self._reported_at, self._reported_bytes = time.monotonic(), self.bytes
        done = min(self.bytes, self._bytes_total)  # Files grow while they are read.
        self._listener(
            Progress(
                self._stage, self._text, self._files, self._files_total, done, self._bytes_total
            )
        )
