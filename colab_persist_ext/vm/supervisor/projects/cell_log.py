"""A project's latest cells, so that a resume can say whose work the variables lack."""

import json
import math
import time
from dataclasses import replace
from pathlib import Path

from colab_persist_ext.base.drafts import write_atomically
from colab_persist_ext.protocol import wire
from colab_persist_ext.protocol.records import CellMark

_KEPT = 30


class CellLog:
    """It goes into each checkpoint, and is written only then."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self.reload()

    def reload(self) -> None:
        stored = json.loads(self._file.read_bytes()) if self._file.exists() else []
        self._marks = self._written = [wire.decode(CellMark, mark) for mark in stored]

    def __bool__(self) -> bool:
        return bool(self._marks)

    @property
    def is_running(self) -> bool:
        return any(mark.ended_at is None for mark in self._marks[-1:])

    def begin(self, id: str, label: str) -> None:
        self._marks = [*self._marks[1 - _KEPT :], CellMark(id, label, time.time())]

    def end(self, id: str) -> None:
        self._marks = [replace(m, ended_at=time.time()) if m.id == id else m for m in self._marks]

    def forget_until(self, saved_at: float) -> None:
        """The variables now hold the work of the cells that had ended by then."""
        self._marks = [mark for mark in self._marks if (mark.ended_at or math.inf) > saved_at]

    def take_newer(self, saved_at: float | None) -> tuple[CellMark, ...]:
        """For a new kernel, which hears of each only once."""
        self.forget_until(saved_at or 0)
        newer, self._marks = tuple(self._marks), []
        return newer

    def write(self) -> None:
        if (marks := self._marks) != self._written:
            write_atomically(self._file, wire.dumps(marks))
            self._written = marks
