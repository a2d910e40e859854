"""Room on the disk that is held back, so that a full disk still lets work be saved and rescued."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from colab_persist_ext.advice import Advice
from colab_persist_ext.base.locks import Lock
from colab_persist_ext.base.logs import logged

ALL = 512 << 20
FOR_A_CALL = 64 << 20
FOR_A_REPORT = 256 << 10
WARNING = Advice(
    "The runtime's disk is full. Cells, fetching and stopping work on a small reserve. Find what "
    "fills it with !du, and remove that with !rm.",
    kind="disk_full",
)


class Reserve:
    """A nameless file that shrinks a little at a time, since what filled the disk may go on."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = Lock()  # Owns `_held` and `_file`.
        self._size = min(ALL, self._free() // 4) if sys.platform == "linux" else 0
        self._held = 0
        self._file: int | None = None
        self.make_room(0)

    @property
    def is_in_use(self) -> bool:
        return self._held < self._size or self._free() < FOR_A_REPORT

    def make_room(self, needed: int) -> None:
        """Give up what it takes to have `needed` bytes free, or fill up if there is plenty."""
        with self._lock, logged(OSError):
            free = self._free()
            if free < needed and self._file is not None:
                self._held = max(self._held - (needed - free), 0)
                os.ftruncate(self._file, self._held)
            elif self._held < self._size and free + self._held > self._size + 2 * FOR_A_CALL:
                if self._file is None:
                    with tempfile.TemporaryFile(dir=self._folder) as file:
                        self._file = os.dup(file.fileno())
                os.posix_fallocate(self._file, 0, self._size)
                self._held = self._size

    def _free(self) -> int:
        return shutil.disk_usage(self._folder).free
