"""Ephemeral jobs: code on a runtime of its own, with no Drive, released as soon as it ends."""

import threading
from contextlib import suppress
from dataclasses import replace

from colab_persist_ext.errors import (
    ColabPersistError,
    InvalidRequestError,
    ReleaseUnverifiedError,
    RuntimeBusyError,
)
from colab_persist_ext.events import ignore
from colab_persist_ext.manager.context import ClientContext
from colab_persist_ext.manager.jobs.following import JobFollower
from colab_persist_ext.manager.jobs.starting import JobStarts, Script
from colab_persist_ext.manager.ledger import job_logs
from colab_persist_ext.manager.ledger.database import Allocation, JobRow
from colab_persist_ext.manager.lifecycle.machines import reconcile
from colab_persist_ext.manager.lifecycle.runtimes import Target
from colab_persist_ext.manager.release import cleanup_of
from colab_persist_ext.manager.transfers.work import Work, new_id
from colab_persist_ext.protocol.records import ACTIVE
from colab_persist_ext.providers.hardware import Hardware

MAX_SECONDS = 900
MAX_CODE_BYTES = 256 << 10
MAX_OUTPUT_BYTES = 10 << 20


class Compute:
    def __init__(self, context: ClientContext, starts: JobStarts, jobs: JobFollower) -> None:
        self._context = context
        self._starts = starts
        self._jobs = jobs

    def start(
        self, code: str, hardware: Hardware, timeout: float, request_id: str | None
    ) -> JobRow:
        """Returns at once. A thread sees the job through, and any later look does if it cannot."""
        _check(code, timeout)
        context, id = self._context, new_id()
        target = Target(f"job-{id}", "default", hardware, start=True, ephemeral=True)
        work = Work(context, target, timeout, stop=True)
        for row in self._active():
            if not row.owner.is_alive():
                self._jobs.refresh(row)
        if earlier := self._starts.repeated(request_id):
            return earlier
        context.provider.check(hardware)
        self._refuse_while_unverified()
        with context.ledger.transaction():
            if earlier := self._starts.repeated(request_id):
                return earlier
            if busy := self._active():
                raise RuntimeBusyError(
                    f"Job {busy[0].id} is still active, and these run one at a time. Wait for it, "
                    "or cancel it."
                )
            file = job_logs.folder(context, id) / "job.py"
            file.touch(mode=0o600)
            file.write_text(code, encoding="utf-8")
            script = Script(file, max_log_bytes=MAX_OUTPUT_BYTES)
            row = self._starts.describe(script, work, request_id)
            row = context.ledger.add(replace(row, id=id, kind="compute"))
        threading.Thread(target=self._see_through, args=(row, script, work), daemon=True).start()
        return row

    def _refuse_while_unverified(self) -> None:
        """The allocation would refuse too, but only after the caller had been given a job."""

        def unverified() -> list[Allocation]:
            return [row for row in self._context.allocations() if cleanup_of(row) == "unverified"]

        if unverified():
            reconcile(self._context, ignore)
        if stuck := unverified():
            raise ReleaseUnverifiedError(
                f"Runtime {stuck[0].name!r} has not been seen to be gone, so no other is started. "
                "Try again in a few minutes, or end it on Colab's site under Runtime > Manage "
                "sessions."
            )

    def _active(self) -> list[JobRow]:
        provider = self._context.provider_name
        return self._context.ledger.select(JobRow, kind="compute", status=ACTIVE, provider=provider)

    def _see_through(self, row: JobRow, script: Script, work: Work) -> None:
        with suppress(ColabPersistError):  # The ledger has it, and the job's status tells it.
            try:
                # Whoever cancels takes this lock to clean up, and so cannot miss an allocation.
                with self._context.lock(f"job.{row.id}"):
                    if self._context.ledger.reread(row).status == "queued":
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
