"""Ephemeral jobs: code on a runtime of its own, with no Drive, released as soon as it ends."""

import threading
from dataclasses import dataclass, replace

from colab_persist_ext.base.logs import logged
from colab_persist_ext.errors import ColabPersistError, InvalidRequestError, RuntimeBusyError
from colab_persist_ext.events import Listener, ignore
from colab_persist_ext.manager.jobs.following import JobFollower
from colab_persist_ext.manager.jobs.starting import JobStarts, Script, replay_notice
from colab_persist_ext.manager.ledger import job_logs
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.ledger.rows import JobRow
from colab_persist_ext.manager.lifecycle.machines import Machines
from colab_persist_ext.manager.lifecycle.runtimes import Target
from colab_persist_ext.manager.settings import Settings
from colab_persist_ext.manager.transfers.work import Order, Work, new_id
from colab_persist_ext.protocol.records import ACTIVE
from colab_persist_ext.providers.hardware import Hardware

MAX_SECONDS = 900
MAX_CODE_BYTES = 256 << 10
MAX_OUTPUT_BYTES = 10 << 20


@dataclass
class Compute:
    _settings: Settings
    _ledger: Ledger
    _machines: Machines
    _starts: JobStarts
    _jobs: JobFollower

    def start(
        self,
        code: str,
        hardware: Hardware,
        timeout: float,
        request_id: str | None,
        listener: Listener,
    ) -> JobRow:
        """Returns at once. A thread sees the job through, and any later look does if it cannot."""
        _check(code, timeout)
        id = new_id()
        target = Target(f"job-{id}", "default", hardware, start=True, ephemeral=True)
        work = Work(self._settings, self._ledger, target, Order(), timeout=timeout, stop=True)
        for row in self._active():
            if not row.owner.is_alive():
                self._jobs.refresh(row)
        if earlier := self._starts.repeated(request_id):
            listener(replay_notice(earlier))
            return earlier
        self._machines.check(hardware)
        self._machines.verify_again(ignore)
        self._machines.refuse_while_unverified()  # Now, before the caller has been given a job.
        with self._ledger.transaction():
            if earlier := self._starts.repeated(request_id):
                return earlier
            if busy := self._active():
                raise RuntimeBusyError(
                    f"Job {busy[0].id} is still active, and these run one at a time. Wait for it, "
                    "or cancel it."
                )
            file = job_logs.folder(self._ledger, id) / "job.py"
            file.touch(mode=0o600)
            file.write_text(code, encoding="utf-8")
            script = Script(file, max_log_bytes=MAX_OUTPUT_BYTES)
            row = self._starts.describe(script, work, request_id)
            row = self._ledger.add(replace(row, id=id, kind="compute"))
        threading.Thread(target=self._see_through, args=(row, script, work), daemon=True).start()
        return row

    def _active(self) -> list[JobRow]:
        return self._ledger.select(JobRow, kind="compute", status=ACTIVE)

    def _see_through(self, row: JobRow, script: Script, work: Work) -> None:
        with logged(ColabPersistError):  # The ledger has it, and the job's status tells it.
            try:
                # Whoever cancels takes this lock to clean up, and so cannot miss an allocation.
                with self._ledger.job_lock(row.id):
                    if self._ledger.reread(row).is_active:
                        self._starts.submit(row, script, work, ignore)
            finally:
                self._jobs.follow(row, ignore, show=False)


def _check(code: str, timeout: float) -> None:
    if not 0 < timeout <= MAX_SECONDS:
        raise InvalidRequestError(
            f"The timeout must be above 0 and at most {MAX_SECONDS} s. Run longer work as a script."
        )
    if not 0 < len(code.encode(errors="replace")) <= MAX_CODE_BYTES or not code.strip():
        raise InvalidRequestError("The code must be 1 byte to 256 KiB. Run more as a script.")
    try:
        code.encode()
    except UnicodeError:
        raise InvalidRequestError("The code is not valid Unicode. Send it as UTF-8.") from None
