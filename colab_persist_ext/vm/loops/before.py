"""Has a retry of a cell start from the variables of before that cell.

A retry runs the cell from its top, and its loop then takes up the saved position. Variables from
the middle of the first try would be wrong there, and would hold a second copy of the model.
"""

import gc
import hashlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from colab_persist_ext.base.drafts import write_atomically
from colab_persist_ext.base.logs import logged
from colab_persist_ext.protocol.layout import Layout
from colab_persist_ext.protocol.records import CellRequest
from colab_persist_ext.vm.captures import CaptureFiles
from colab_persist_ext.vm.loops import folders
from colab_persist_ext.vm.values import LOCALS, user_variables

_START, _HELD = "start.json", "held"


class VariablesBefore:
    """For a notebook's job, "before" is before its first cell."""

    def __init__(self, shell: Any, layout: Layout, project: str) -> None:
        self._shell, self._capture_files = shell, CaptureFiles(layout, project)
        self._loops, self._variables = layout.loops(project), layout.variables(project)
        self._copy = layout.project(project) / "variables-before"
        self._folder: Path | None = None  # Of the current run.
        self._code, self._names = "", set[str]()
        self._has_retries = False

    def are_held(self) -> bool:
        """Whether the saved variables are those of before the run, and are to stay so."""
        return self._folder is not None and (self._folder / _HELD).exists()

    def begin(self, cell: CellRequest, capture: Callable[[bool], None]) -> None:
        """`capture` brings the saved variables up to date, and is told if this changed them."""
        folder = folders.running(self._loops, cell.job or cell.id)
        if folder == self._folder:
            return
        self._folder, self._has_retries = folder, False
        self._code = hashlib.sha256(cell.code.encode(errors="replace")).hexdigest()
        shutil.rmtree(self._copy, ignore_errors=True)
        made = self._made_by_an_earlier_try() if cell.has_retries else None
        if made is not None:
            for name in (*made, LOCALS):
                self._shell.user_ns.pop(name, None)
            gc.collect()
        self._names = set(self._shell.user_ns)
        if cell.has_retries:
            capture(made is not None)
            with logged(OSError), self._capture_files.holding_state():
                if self._variables.exists():
                    shutil.copytree(self._variables, self._copy, copy_function=os.link)
                self._has_retries = True
            if made is not None:
                self.note_position()

    def note_position(self) -> None:
        """A loop of the current run has saved a position."""
        if self._folder is None:
            return
        made = sorted(user_variables(self._shell).keys() - self._names)
        with logged(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            write_atomically(self._folder / _START, json.dumps({"code": self._code, "made": made}))
            if self._has_retries and not self.are_held():
                with self._capture_files.holding_state():
                    shutil.rmtree(self._variables, ignore_errors=True)
                    if self._copy.exists():
                        self._copy.rename(self._variables)
                    (self._folder / _HELD).touch()

    def _made_by_an_earlier_try(self) -> list[str] | None:
        """The variables that a cut-off run of this code had created, if there is such a run."""
        for run in folders.cut_off_runs(self._loops):
            with logged(OSError, ValueError, LookupError):
                if folders.positions_in(run) and (run / _START).exists():
                    start = json.loads((run / _START).read_bytes())
                    if start["code"] == self._code:
                        return list(start["made"])
        return None
