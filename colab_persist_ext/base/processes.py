"""Telling whether a process still lives, and ending whole families of them."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import psutil


@dataclass(frozen=True)
class ProcessId:
    """A pid with its start time, which tells it from a later process under the same pid."""

    pid: int
    started: float

    @classmethod
    def of(cls, pid: int) -> Self:
        return cls(pid, _started(psutil.Process(pid)))

    def is_alive(self) -> bool:
        try:
            process = psutil.Process(self.pid)
            return abs(_started(process) - self.started) < 1.5 and _is_running(process)
        except psutil.Error:
            return False


def marked(variable: str, value: str, roots: Iterable[psutil.Process] = ()) -> set[psutil.Process]:
    """The processes with `variable=value` in their environment, `roots`, and all descendants.

    The variable finds daemons that left their parent; descent finds those that dropped it.
    """
    found = set(roots)
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(variable) == value:
                found.add(process)
    for process in list(found):
        with suppress(psutil.Error):
            found.update(process.children(recursive=True))
    return {process for process in found if process.pid != os.getpid() and _is_running(process)}


def end_marked(variable: str, value: str, roots: Iterable[psutil.Process] = ()) -> None:
    """Kill the `marked` processes, and those that they start meanwhile."""
    deadline = time.monotonic() + 10
    family = marked(variable, value, roots)
    while family and time.monotonic() < deadline:
        for process in family:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.01)
        family = marked(variable, value, family)


def open_for_writing() -> set[str]:
    paths: set[str] = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            paths.update(f.path for f in process.open_files() if getattr(f, "mode", "w") != "r")
    return paths


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _started(process: psutil.Process) -> float:
    # Linux derives start times from the boot time, which moves whenever the clock is set.
    return process.create_time() - (psutil.boot_time() if psutil.LINUX else 0)
