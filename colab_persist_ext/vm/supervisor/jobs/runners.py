"""Runs a script in a process, or a cell in the kernel. Sweeps and notebooks are made of these."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import psutil

from colab_persist_ext.advice import Advice
from colab_persist_ext.base.logs import logged
from colab_persist_ext.base.processes import end_marked
from colab_persist_ext.errors import CellError, ColabPersistError, KernelCrashedError
from colab_persist_ext.protocol.job_files import JobLog
from colab_persist_ext.protocol.layout import archive
from colab_persist_ext.protocol.records import (
    CellRequest,
    JobRequest,
    StopCause,
    TrialRecord,
)
from colab_persist_ext.vm.loops.imports import HAS_RETRIES
from colab_persist_ext.vm.supervisor.cells import Cells
from colab_persist_ext.vm.supervisor.projects.project import Project

JOB_MARKER = "COLAB_JOB_ID"
GRACE_SECONDS = 10


@dataclass
class Run:
    """A job as its runner sees it. Anyone may ask it to stop; the runner does the stopping."""

    request: JobRequest
    project: Project
    log: JobLog
    on_start: Callable[[], None]  # A sweep also calls it whenever a trial's status changes.
    environment: dict[str, str] = field(default_factory=dict)
    trials: tuple[TrialRecord, ...] = ()
    stopped: StopCause | None = None
    grace: float = GRACE_SECONDS
    began_at: float | None = None
    wake: threading.Event = field(default_factory=threading.Event)

    def check_timeout(self) -> None:
        timeout = self.request.timeout
        if timeout and self.began_at and time.monotonic() > self.began_at + timeout:
            self.stop("timed_out")

    def stop(self, cause: StopCause, grace: float = GRACE_SECONDS) -> None:
        if self.stopped is None:
            self.stopped, self.grace = cause, grace
            self.wake.set()


def run_script(run: Run, program: Sequence[str] = ()) -> tuple[int | None, str]:
    """Returns the exit code, and anything else to say. `program` stands in for the script."""
    request, root = run.request, run.project.folder
    startup = archive() / "colab_persist_ext/vm/loops/startup"
    paths = [startup, root, root / "src", archive(), os.environ.get("PYTHONPATH", "")]
    environment = {
        **os.environ,
        **run.project.environment(),
        **run.environment,
        **request.secrets,
        JOB_MARKER: request.id,
        "COLAB_RUN_ID": request.id,
        HAS_RETRIES: "1" if request.has_retries else "",
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(str(path) for path in paths if path)),
        "PYTHONUNBUFFERED": "1",
        "MPLBACKEND": "agg",  # The kernel's inline backend has nowhere to draw.
    }
    process = subprocess.Popen(
        [sys.executable, *(program or [str(root / request.command[0])]), *request.command[1:]],
        cwd=root,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    family = [psutil.Process(process.pid)]

    def copy_output() -> None:
        assert process.stdout is not None
        with process.stdout:
            while data := os.read(process.stdout.fileno(), 1 << 16):
                run.log.write(data)
                if run.log.is_full:
                    run.stop("interrupted")

    def await_exit() -> None:
        process.wait()
        run.wake.set()

    copier = threading.Thread(target=copy_output, daemon=True)
    copier.start()
    threading.Thread(target=await_exit, daemon=True).start()
    run.on_start()
    if not run.wake.wait(request.timeout):
        run.stop("timed_out")
    if process.returncode is None:
        with suppress(psutil.Error):
            family += family[0].children(recursive=True)
        with logged(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGINT)
            process.wait(run.grace)
    # Also after a clean exit: a child left behind could write during the last checkpoint.
    with logged(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    end_marked(JOB_MARKER, request.id, family)
    copier.join(GRACE_SECONDS)
    return process.wait(), ""


def run_cell(
    run: Run,
    cell: CellRequest,
    cells: Cells,
    keep: Callable[[str, dict[str, Any]], None] | None = None,
) -> tuple[int | None, str]:
    """Returns 0 or 1 as a script would, and the error if there was one. `keep` gets each output."""
    if (kernel := run.project.kernel.running) is None:
        return None, "The project's kernel died before the cell began."
    offset = 0

    def watch() -> None:
        nonlocal offset
        if run.began_at is None and cells.has_begun(cell.id):
            run.on_start()
        for offset, kind, content in cells.entries(cell.id, offset):  # noqa: B007, B020
            run.log.write_output(kind, content)
            if keep:
                keep(kind, content)

    def watch_or_stop() -> None:
        watch()
        run.check_timeout()
        if run.stopped:
            cells.terminate(cell.id, run.stopped, run.grace)
            if not cells.has_begun(cell.id):
                raise CellError("It was stopped before it began.")

    try:
        kernel.run_cell(cell, watch_or_stop)
        if (outcome := cells.outcome_of(cell.id)) is None:
            raise KernelCrashedError("the kernel did not take it")
    except KernelCrashedError as error:
        return None, f"The cell did not finish: {error}."
    except ColabPersistError as error:
        return None, str(error)
    finally:
        watch()
    for warning in outcome.warnings:
        run.log.write(f"{Advice(warning).cause}\n".encode())
    if outcome.status == "ok":
        return 0, ""
    if outcome.failure:
        return 1, outcome.failure.message
    return 1, Advice(f"{outcome.ename}: {outcome.evalue}", *outcome.remedies)
