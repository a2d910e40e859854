"""The whole cycle, step by step, on a CPU runtime and a project that hold nobody's work."""

import secrets
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from colab_persist_ext.errors import ColabPersistError, ReleaseUnverifiedError
from colab_persist_ext.events import Listener, format_duration
from colab_persist_ext.manager.assumptions import STEP_SECONDS, Assumptions, expect
from colab_persist_ext.manager.doctor import Check, attempt
from colab_persist_ext.manager.session import SessionManager
from colab_persist_ext.manager.stores import kind_of
from colab_persist_ext.vm.records import DURABILITY

_CELL = "import platform; echo = (marker, platform.python_version())"
_SCRIPT = "import pathlib, sys; pathlib.Path('marker').write_text(sys.argv[1]); print('written')"


class Trial:
    def __init__(self, manager: SessionManager, listener: Listener) -> None:
        self._manager = manager
        self._listener = listener
        self._marker = secrets.token_hex(4)
        self._runtime = f"doctor-{self._marker}"
        self._store = kind_of(manager._store)
        self._project = f"doctor-{self._store}"  # One project cannot move between stores.

    def run(self, unwatched_minutes: float | None = None) -> list[Check]:
        """The runtime is released however this ends."""
        checks: list[Check] = []
        with tempfile.TemporaryDirectory() as scratch:
            steps: dict[str, Callable[[], str]] = {
                "Start": self._start,
                "Cell": self._cell,
                "Job": lambda: self._job(Path(scratch, "doctor.py")),
                "Save": self._save,
                "Restore": lambda: self._restore(Path(scratch, "restored")),
            }
            assumptions = Assumptions(self._manager, self._runtime, self._project, Path(scratch))
            tried = assumptions.checks()
            if unwatched_minutes:
                tried["Unwatched job"] = lambda: assumptions.unwatched_job(unwatched_minutes)
            went_well = False
            try:
                for name, step in (steps | tried).items():
                    if any(check.outcome != "ok" for check in checks[: len(steps)]):
                        checks.append(Check(name, "skipped", "An earlier step failed."))
                    else:
                        checks.append(_timed(name, step))
                went_well = all(check.outcome == "ok" for check in checks)
            finally:
                checks.append(_timed("Release", lambda: self._release(save=went_well)))
        return checks

    def _start(self) -> str:
        hardware = self._manager.start("cpu", runtime=self._runtime, listener=self._listener)
        return f"A {hardware} runtime is up, with its store ready."

    def _cell(self) -> str:
        result = self._manager.run_cell(
            _CELL,
            project=self._project,
            runtime=self._runtime,
            start=False,
            inputs={"marker": self._marker},
            outputs=["echo"],
            timeout=STEP_SECONDS,
            listener=self._listener,
        )
        marker, python = result.variables["echo"]
        expect("The variable came back as", marker, self._marker)
        return f"A variable went to Python {python} and back."

    def _job(self, script: Path) -> str:
        script.write_text(_SCRIPT)
        job = self._manager.run_script(
            script,
            [self._marker],
            project=self._project,
            runtime=self._runtime,
            start=False,
            timeout=STEP_SECONDS,
            listener=self._listener,
        )
        expect("The job ended as", (job.status, job.detail), ("completed", ""))
        expect("Its log was", job.log_tail, "written\n")
        return "A script ran, and its log came back."

    def _save(self) -> str:
        saved = self._manager.save("doctor", runtime=self._runtime, listener=self._listener)
        durable = DURABILITY[self._store]
        expect("The durability was", [found.durability for found in saved], [durable])
        return f"The checkpoint is {durable}."

    def _restore(self, folder: Path) -> str:
        self._manager.restore(
            project=self._project,
            runtime=self._runtime,
            to=folder,
            start=False,
            listener=self._listener,
        )
        markers = [file.read_text() for file in folder.glob("marker")]
        expect("The restored files held", markers, [self._marker])
        return "The checkpoint was read back, and holds the job's file."

    def _release(self, save: bool) -> str:
        try:
            stopped = self._manager.stop(
                runtime=self._runtime, discard=not save, listener=self._listener
            )
        except ColabPersistError:
            if save:
                self._release(save=False)
            raise
        if stopped.runtime_cleanup in ("unverified", "pending"):
            raise ReleaseUnverifiedError(
                f"Cleanup {stopped.runtime_cleanup}: the runtime may still bill. Try "
                f"%colab_stop -r {self._runtime}."
            )
        return f"Cleanup {stopped.runtime_cleanup}."


def _timed(name: str, step: Callable[[], str]) -> Check:
    began = time.monotonic()
    check = attempt(name, step)
    return replace(check, detail=f"{check.detail} ({format_duration(time.monotonic() - began)})")
