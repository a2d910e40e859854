"""What the supervisor knows of a project's kernel: its process, and its work that is unsaved."""

import json
import math
import os
import time
from dataclasses import replace
from pathlib import Path

from colab_persist_ext.base.drafts import write_atomically
from colab_persist_ext.base.locks import Lock
from colab_persist_ext.protocol import wire
from colab_persist_ext.protocol.layout import Layout
from colab_persist_ext.protocol.records import REPLAYABLE_CELLS, CellMark, CellOutcome
from colab_persist_ext.vm.kernels import Kernel

_KEPT_CELLS = 30


class ProjectKernel:
    """Cells, captures and uploads report here. It has its own lock, so none waits for a save."""

    def __init__(self, layout: Layout, project: str) -> None:
        self._record = layout.kernel_record(project)
        self._log_file = layout.state(project) / "latest-cells.json"
        self._retried_file = layout.state(project) / "cells-with-retries.txt"
        self._lock = Lock()  # Owns all that follows.
        self._kernel = Kernel.recorded_in(self._record)
        self._newcomer: Kernel | None = None
        self._unsaved_cells: list[CellMark] = []
        # The latest that must not run again: the kernel has their work, or the user gave it up.
        self.cells_with_retries: tuple[str, ...] = ()
        self._logged: tuple[list[CellMark], tuple[str, ...]] = [], ()  # What the files hold.
        self._read_log()
        self._last_cells: dict[str, tuple[str, CellOutcome]] = {}  # Each with its cell's id.
        self.has_run_unattended = False
        self._changed_modules: set[str] = set()
        self.last_upload = ""  # A token that changes with each upload.
        self.environment: dict[str, str] = {}  # It may hold secrets, so it is never written.
        self.has_changed = self._kernel is not None  # Whether a cell ran since the last full save.
        self.current_at = time.monotonic()  # When the saved variables were last up to date.
        self.captured_at = time.time()  # The moment that the last capture shows.

    @property
    def running(self) -> Kernel | None:
        """The kernel that has the project's variables, and takes its cells."""
        return _if_alive(self._kernel)

    @property
    def newcomer(self) -> Kernel | None:
        """A kernel that still waits for the variables."""
        return _if_alive(self._newcomer)

    @property
    def has_unsaved_cells(self) -> bool:
        return bool(self._unsaved_cells)

    @property
    def is_in_a_cell(self) -> bool:
        return any(mark.ended_at is None for mark in self._unsaved_cells[-1:])

    def register(self, kernel: Kernel, awaits_variables: bool) -> None:
        with self._lock:
            if awaits_variables:
                self._newcomer = kernel
            else:
                self._kernel = kernel
                write_atomically(self._record, wire.dumps(kernel))

    def dismiss(self) -> None:
        with self._lock:
            self._kernel, self.has_changed = None, False
            self._record.unlink(missing_ok=True)

    def note_cell_began(self, id: str, label: str, has_retries: bool, is_unattended: bool) -> None:
        with self._lock:
            self.has_run_unattended |= is_unattended
            if has_retries:
                self.cells_with_retries = (*self.cells_with_retries[-REPLAYABLE_CELLS:], id)
            mark = CellMark(id, label, time.time())
            self._unsaved_cells = [*self._unsaved_cells[1 - _KEPT_CELLS :], mark]
            self.has_changed, self.current_at = True, time.monotonic()

    def note_cell_ended(self, id: str) -> None:
        with self._lock:
            self._unsaved_cells = [
                replace(mark, ended_at=time.time()) if mark.id == id else mark
                for mark in self._unsaved_cells
            ]

    def note_capture(self, moment: float) -> None:
        """The saved variables now hold the work of the cells that had ended by `moment`."""
        with self._lock:
            self.captured_at, self.current_at = moment, time.monotonic()
            self._unsaved_cells = self._cells_after(moment)

    def note_saved(self, is_whole: bool) -> None:
        """The variables are saved. Unless `is_whole`, they lack the work of the unsaved cells."""
        with self._lock:
            self.has_changed, self._unsaved_cells = False, [] if is_whole else self._unsaved_cells

    def note_environment(self, variables: dict[str, str]) -> None:
        with self._lock:
            self.environment = variables

    def note_upload(self, files: list[Path]) -> None:
        with self._lock:
            self.last_upload = os.urandom(6).hex()
            self._changed_modules.update(str(file) for file in files if file.suffix == ".py")

    def note_outcome(self, client: str, id: str, outcome: CellOutcome) -> None:
        """Checkpoints get each client's last, which it may sleep through, and all later ones."""
        with self._lock:
            self._last_cells[id if outcome.was_unattended else client] = id, outcome

    def take_outcomes(self, only_captured: bool) -> list[tuple[str, CellOutcome]]:
        with self._lock:
            unsaved = {mark.id for mark in self._unsaved_cells if only_captured}
            keys = [key for key, (id, _) in self._last_cells.items() if id not in unsaved]
            return [self._last_cells.pop(key) for key in keys]

    def take_changed_modules(self) -> tuple[str, ...]:
        with self._lock:
            taken, self._changed_modules = self._changed_modules, set()
            return tuple(taken)

    def take_unsaved_cells(self, saved_at: float | None) -> tuple[CellMark, ...]:
        """Those whose work the variables of `saved_at` lack. The user hears of each only once."""
        with self._lock:
            taken, self._unsaved_cells = self._cells_after(saved_at or 0), []
            lost = {mark.id for mark in taken}
            self.cells_with_retries = tuple(id for id in self.cells_with_retries if id not in lost)
            return tuple(taken)

    def write_log(self) -> None:
        """Put the latest cells into the next checkpoint, so that a resume knows what it lacks."""
        with self._lock:
            unsaved, with_retries = now = self._unsaved_cells, self.cells_with_retries
            if unsaved != self._logged[0]:
                write_atomically(self._log_file, wire.dumps(unsaved))
            if with_retries != self._logged[1]:
                write_atomically(self._retried_file, " ".join(with_retries))
            self._logged = now

    def reload_log(self) -> None:
        with self._lock:
            before_rollback = self.cells_with_retries
            self._read_log()
            self.cells_with_retries = before_rollback or self.cells_with_retries

    def _cells_after(self, moment: float) -> list[CellMark]:
        return [mark for mark in self._unsaved_cells if (mark.ended_at or math.inf) > moment]

    def _read_log(self) -> None:
        stored = json.loads(self._log_file.read_bytes()) if self._log_file.exists() else []
        ids = self._retried_file.read_text() if self._retried_file.exists() else ""
        self._unsaved_cells = [wire.decode(CellMark, mark) for mark in stored]
        self.cells_with_retries = tuple(ids.split())
        self._logged = self._unsaved_cells, self.cells_with_retries


def _if_alive(kernel: Kernel | None) -> Kernel | None:
    return kernel if kernel and kernel.is_alive() else None
