"""Whose saved loops are whose. A run is one cell or one job, and has a folder while it lasts.

The supervisor removes that folder at the run's end, unless the run was cut off. Then a later run
may take loops out of it. Callers hold the state's lock.

    running-RUN/SCOPE/LOOP/position.json           how far an outermost loop has come
    running-RUN/SCOPE/LOOP/state-ID/               the state that it had there
    running-RUN/SCOPE/LOOP/turn-N/LOOP/...         likewise, each loop inside its current turn
    cut-off-TIME-RUN/...

A scope is one thread of one process.
"""

import json
import shutil
import time
from pathlib import Path

from colab_persist_ext.base.logs import logged

POSITION = "position.json"
_KEPT_MINUTES = 5  # The trials of a sweep are cut off together, so runs are counted by the minute.


def running(loops: Path, run: str) -> Path:
    return loops / f"running-{run}"


def cut_off_runs(loops: Path) -> list[Path]:
    """Newest first."""
    return sorted(loops.glob("cut-off-*"), reverse=True)


def positions_in(run: Path) -> list[Path]:
    """The file of each outermost loop that the run has saved."""
    return list(run.glob(f"*/*/{POSITION}"))


def end(loops: Path, run: str, was_cut_off: bool) -> None:
    folder = running(loops, run)
    if was_cut_off and _holds_a_loop(folder):
        folder.rename(loops / f"cut-off-{time.time_ns()}-{run}")
    shutil.rmtree(folder, ignore_errors=True)
    minutes = set()
    for folder in cut_off_runs(loops):
        if is_used := _holds_a_loop(folder):
            minutes.add(int(folder.name.split("-")[2]) // (60 * 10**9))
        if not is_used or len(minutes) > _KEPT_MINUTES:
            shutil.rmtree(folder, ignore_errors=True)


def cut_off_all(loops: Path) -> None:
    """In a restored checkpoint, no run goes on."""
    for folder in list(loops.glob("running-*")):
        end(loops, folder.name.removeprefix("running-"), was_cut_off=True)


def standings(loops: Path) -> dict[str, str]:
    """Where each cut-off run was last saved, such as "step 120 of 500", by id and newest first."""
    found = {}
    for folder in cut_off_runs(loops):
        with logged(OSError, ValueError, LookupError, TypeError):
            if saved := [json.loads(file.read_bytes()) for file in positions_in(folder)]:
                newest = max(saved, key=lambda position: position["saved_at"])
                found[folder.name.split("-", 3)[3]] = newest["standing"]
    return found


def _holds_a_loop(run: Path) -> bool:
    """`run.json` is from the first format."""
    return bool(positions_in(run)) or any(run.glob("*/run.json"))
