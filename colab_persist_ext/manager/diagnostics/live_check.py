"""The whole cycle, step by step, on a CPU runtime and a project that hold nobody's work."""

import logging
import os
import secrets
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from colab_persist_ext.advice import Advice, remedy
from colab_persist_ext.errors import ColabPersistError
from colab_persist_ext.events import Event, Listener, Output, format_duration
from colab_persist_ext.manager.connection.runtime import Runtime
from colab_persist_ext.manager.diagnostics.doctor import attempt
from colab_persist_ext.manager.diagnostics.proxy_probes import ProxyProbes
from colab_persist_ext.manager.facade import Facade
from colab_persist_ext.manager.results import Check
from colab_persist_ext.protocol.files import BATCH_BYTES
from colab_persist_ext.stores import storage_type

STEP_SECONDS = 120
_LISTINGS = 5
_LINES = 200
_log = logging.getLogger(__name__)
_SECRET = """
from google.colab import errors, userdata
try:
    userdata.get("COLAB_PERSIST_NO_SUCH_SECRET")
except errors.Error as error:
    print(type(error).__name__)
"""
_REMOUNT = """
import os
from google.colab import drive
drive.flush_and_unmount()
print(os.path.isdir(os.path.join(os.environ["COLAB_WORKSPACE"], "../../drive/MyDrive")))
"""
_CELL = "import platform; echo = (marker, platform.python_version())"
_SCRIPT = "import pathlib, sys; pathlib.Path('marker').write_text(sys.argv[1]); print('written')"


class LiveCheck:
    def __init__(self, manager: Facade, listener: Listener) -> None:
        self._manager = manager
        self._listener = listener
        self._marker = secrets.token_hex(4)
        self._runtime = f"doctor-{self._marker}"
        self._store = storage_type(manager._store)
        self._project = f"doctor-{self._store.kind}"  # One project cannot move between stores.

    def run(self, unwatched_minutes: float | None = None) -> list[Check]:
        """Only a failed start skips the other checks. The runtime is released however this ends."""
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
                    if checks and checks[0].outcome != "ok":
                        checks.append(Check(name, "skipped", "The runtime did not start."))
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
        durable = self._store.durability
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
        stopped.check_release()
        return f"Cleanup {stopped.runtime_cleanup}."


def _timed(name: str, step: Callable[[], str]) -> Check:
    began = time.monotonic()
    try:
        check = attempt(name, step)
    except Exception as error:  # Such as from a reply of a shape that we have never seen.
        _log.exception("The check %r failed", name)
        check = Check(name, "failed", f"{type(error).__name__}: {error}. Please report this.")
    return replace(
        check, detail=Advice(check.detail, f"({format_duration(time.monotonic() - began)})")
    )


class Assumptions:
    """Each check says what it found, or raises. They run on a runtime that holds nobody's work."""

    def __init__(self, manager: Facade, runtime: str, project: str, scratch: Path) -> None:
        self._manager = manager
        self._where: dict[str, Any] = {"runtime": runtime, "project": project}
        self._scratch = scratch

    def checks(self) -> dict[str, Callable[[], str]]:
        checks: dict[str, Callable[[], str]] = {
            "Listing": self._listing,
            **ProxyProbes(lambda: self._runtime.server).checks(),
            "Reconnect": self._reconnect,
            "Large files": self._large_files,
            "Busy kernel": self._busy_kernel,
            "Self-release": self._self_release,
        }
        if not self._manager._provider_type.runs_here:
            checks |= {"Keep-alive": self._ping, "Account": self._account, "Secrets": self._secrets}
        if storage_type(self._manager._store).needs_mount:
            checks["Remount"] = self._remount
        return checks

    def unwatched_job(self, minutes: float) -> str:
        """With every connection closed. Only the provider's listing is read meanwhile."""
        job = self._sleep(minutes * 60)
        self._manager.close()
        began = time.monotonic()
        while (waited := (time.monotonic() - began) / 60) < minutes:
            time.sleep(min(minutes - waited, 1) * 60)
            if not (self._is_listed() or self._is_listed()):
                raise ColabPersistError(
                    f"The runtime was taken {waited:.0f} to {waited + 1:.0f} minutes into the job. "
                    "Keep a client following long jobs, and please report this."
                )
        expect("The job ended as", self._manager.job(job, follow=True).status, "completed")
        return f"A job kept its runtime for {minutes:g} minutes with no client."

    @property
    def _runtime(self) -> Runtime:
        parts = self._manager._parts
        if (allocation := parts.ledger.running(self._where["runtime"])) is None:
            raise ColabPersistError("The runtime is gone. Try again.")
        return parts.runtimes.connect(allocation)

    def _listing(self) -> str:
        listed = sum(self._is_listed() for _ in range(_LISTINGS))
        expect(f"Of {_LISTINGS} listings, those with the runtime were", listed, _LISTINGS)
        return f"{_LISTINGS} listings in a row had the runtime."

    def _reconnect(self) -> str:
        channel, dropped = self._runtime.kernel(self._where["project"]), threading.Event()

        def drop_once() -> None:
            if not dropped.is_set():
                dropped.set()
                channel.close()

        code = f"for n in range({_LINES}): print(n, flush=True); __import__('time').sleep(0.005)"
        lines = self._printed(code, drop_once).split()
        expect("Whether all output came once is", lines == list(map(str, range(_LINES))), True)
        return "A cell outlived its websocket, and all its output came once."

    def _large_files(self) -> str:
        sent, fetched = self._scratch / "large.partial", self._scratch / "fetched"
        sent.write_bytes(os.urandom(BATCH_BYTES))  # By its name, no checkpoint takes it.
        self._manager.put(sent, **self._where)
        self._manager.get(sent.name, fetched, **self._where)
        expect("Whether it came back whole is", fetched.read_bytes() == sent.read_bytes(), True)
        is_raw = self._runtime.server.abilities.has("raw_files")
        route = "/files" if is_raw else "the contents route"
        return f"16 MiB went there, and came back by {route}."

    def _busy_kernel(self) -> str:
        job, server = self._sleep(STEP_SECONDS), self._runtime.server
        deadline = time.monotonic() + STEP_SECONDS / 4
        try:
            while "busy" not in server.kernel_states().values():
                expect("Whether a kernel showed as busy is", time.monotonic() < deadline, True)
                time.sleep(0.2)
        finally:
            self._manager.cancel(job)
        return Advice(
            "Jupyter shows a busy kernel during a job.",
            remedy("{} tells if Colab counts that.", unwatched=None),
        )

    def _self_release(self) -> str:
        found = self._printed("print('TBE_RUNTIME_ADDR' in __import__('os').environ)")
        expect("Whether the runtime has an address for that is", found, "True\n")
        return "The runtime has the address at which it can release itself."

    def _ping(self) -> str:
        endpoint = self._runtime.allocation.endpoint or ""
        if self._manager._parts.machines.provider.keep_alive(endpoint):
            return "The tunnel's ping was not refused."
        return "The tunnel's ping is refused or not offered, so only a kernel shows work."

    def _account(self) -> str:
        known = self._manager._parts.machines.provider.owner() is not None
        expect("Whether the sign-in names its account is", known, True)
        return "The sign-in tells its account from others."

    def _secrets(self) -> str:
        expect("userdata.get gave", self._printed(_SECRET), "SecretNotFoundError\n")
        return "google.colab takes our answers in place of its page's."

    def _remount(self) -> str:
        job = self._manager.detach_cell(_REMOUNT, timeout=STEP_SECONDS, **self._where)
        log = self._manager.job(job.id, follow=True).log_tail
        expect("Whether Drive came back is", log.split()[-1:], ["True"])
        return "After a flush, Drive mounts again with no new consent."

    def _is_listed(self) -> bool:
        return any(found.name == self._where["runtime"] for found in self._manager.sessions())

    def _sleep(self, seconds: float) -> str:
        script = self._scratch / "sleep.py"
        script.write_text(f"import time; time.sleep({seconds})")
        return self._manager.run_script(script, start=False, follow=False, **self._where).id

    def _printed(self, code: str, on_output: Callable[[], None] = lambda: None) -> str:
        pieces = []

        def listen(event: Event) -> None:
            if isinstance(event, Output) and event.kind == "stream":
                pieces.append(event.content["text"])
                on_output()

        self._manager.run_cell(
            code, start=False, timeout=STEP_SECONDS, listener=listen, **self._where
        )
        return "".join(pieces)


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise ColabPersistError(f"{what} {found!r}, not {wanted!r}. Please report this.")
