"""How much of a project changes between saves, which is what its next ones will need in room."""

import time
from contextlib import suppress
from pathlib import Path

from colab_persist_ext.checkpoints import Kind

_MEMORY_SECONDS = 6 * 3600
_SAVES_IN_A_ROUND = 3


class Churn:
    """`folders` hold the captured values, as files that are named by their content.

    It is used under the store's lock.
    """

    def __init__(self, *folders: Path) -> None:
        self.by_timed_saves = 0  # All that they have rewritten.
        self._folders = folders
        self._rewrites: list[tuple[float, int]] = []
        self._values: dict[Path, tuple[int, int]] = {}  # The size and the time of each file.
        self._new_values = 0

    @property
    def saved_at(self) -> float:
        return self._rewrites[-1][0] if self._rewrites else 0

    @property
    def usual(self) -> int:
        """The bytes that a save rewrites at present."""
        return max((size for _, size in self._rewrites[-_SAVES_IN_A_ROUND:]), default=0)

    @property
    def most(self) -> int:
        """The most that a save is likely to need. A new value may change until seen not to."""
        since = time.monotonic() - _MEMORY_SECONDS
        return max(self.usual, self._new_values, *(s for at, s in self._rewrites if at > since))

    @property
    def all_values(self) -> int:
        return sum(size for size, _ in self._values.values())

    def note_save(self, kind: Kind, bytes_rewritten: int) -> None:
        self.by_timed_saves += bytes_rewritten if kind == "timed" else 0
        self._rewrites.append((time.monotonic(), bytes_rewritten))

    def look_at_values(self) -> None:
        values = {}
        for folder in self._folders:
            with suppress(FileNotFoundError):  # A capture is being replaced.
                for file in filter(Path.is_file, folder.rglob("*")):
                    status = file.stat()
                    values[file] = status.st_size, status.st_mtime_ns
        if values != self._values:
            self._new_values = sum(values[file][0] for file in values.keys() - self._values.keys())
            self._values = values
