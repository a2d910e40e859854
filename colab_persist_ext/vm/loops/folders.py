"""Whose saved loops are whose. A run is one cell or one job, and has a folder while it lasts.

The supervisor removes that folder at the run's end, unless the run was cut off. Then a later run
may take it over. Callers hold the state's lock.
"""

import shutil
import time
from pathlib import Path

_KEPT = 5


def running(loops: Path, run: str) -> Path:
    return loops / f"running-{run}"


def cut_off_runs(loops: Path) -> list[Path]:
    """Newest first."""
    return sorted(loops.glob("cut-off-*"), reverse=True)


def end(loops: Path, run: str, was_cut_off: bool) -> None:
    if was_cut_off:
        running(loops, run).rename(loops / f"cut-off-{time.time_ns()}")
    for folder in (running(loops, run), *cut_off_runs(loops)[_KEPT:]):
        shutil.rmtree(folder, ignore_errors=True)


def cut_off_all(loops: Path) -> None:
    """In a restored checkpoint, no run goes on."""
    for folder in list(loops.glob("running-*")):
        end(loops, folder.name.removeprefix("running-"), was_cut_off=True)
