"""How much of a project changes between saves, which is what its next ones will need in room."""

import time
from pathlib import Path

from colab_persist_ext.base.logs import logged
from colab_persist_ext.checkpoints import Kind, Saved

_MEMORY_SECONDS = 6 * 3600
_SAVES_IN_A_ROUND = 3


class Churn:
    """`folders` hold the captured values, as files that are named by their content.

    A save calls `note_save` under its project's lock, and the room's lock owns the values seen.
    """

    def __init__(self, *folders: Path) -> None:
        self.by_timed_saves = 0  # The bytes that all timed saves have rewritten.
        self.kept_for_files = 0  # The room that the last timed save kept for changing files.
        self.new_values = 0  # The bytes that were new in the last capture, and may change again.
        self._folders = folders
        self._rewrites: list[tuple[float, int]] = []
        self._values: dict[Path, tuple[int, int]] = {}  # The size and the time of each file.

    @property
    def saved_at(self) -> float:
        return self._rewrites[-1][0] if self._rewrites else 0

    @property
    def usual(self) -> int:
        """The bytes that a save rewrites at present."""
        return max((size for _, size in self._rewrites[-_SAVES_IN_A_ROUND:]), default=0)

    @property
    def most(self) -> int:
        """The most that a save has rewritten of late."""
        since = time.monotonic() - _MEMORY_SECONDS
        return max([self.usual, *(size for at, size in self._rewrites if at > since)])

    @property
    def all_values(self) -> int:
        return sum(size for size, _ in self._values.values())

    def note_save(self, kind: Kind, saved: Saved) -> None:
        self._rewrites.append((time.monotonic(), saved.bytes_rewritten))
        if kind == "timed":
            self.by_timed_saves += saved.bytes_rewritten
            self.kept_for_files = saved.kept_for_files

    def look_at_values(self) -> None:
        with logged(OSError):  # A capture is being replaced, so what was seen before stands.
            paths = (path for folder in self._folders for path in folder.rglob("*"))
            found = {file: file.stat() for file in paths if file.is_file()}
            values = {file: (status.st_size, status.st_mtime_ns) for file, status in found.items()}
            if values != self._values:
                self.new_values = sum(values[new][0] for new in values.keys() - self._values.keys())
                self._values = values
