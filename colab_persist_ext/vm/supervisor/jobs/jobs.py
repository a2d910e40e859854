"""Jobs from admission to their last checkpoint, with or without a client watching."""

import signal
import threading
import time
from dataclasses import dataclass, field, replace
from typing import Any

from colab_persist_ext.errors import ColabPersistError, InvalidRequestError, RuntimeBusyError
from colab_persist_ext.events import format_bytes, ignore
from colab_persist_ext.processes import end_marked
from colab_persist_ext.protocol.records import Activity, JobRecord, JobRequest, JobStatus, StopCause
from colab_persist_ext.protocol.wire import UnpreparedError
from colab_persist_ext.vm.job_files import (
    FOLLOWER_SECONDS,
    NOT_SAVED,
    JobLog,
    read_log,
    store_job,
    stored_jobs,
)
from colab_persist_ext.vm.supervisor.cells import Cells
from colab_persist_ext.vm.supervisor.context import Context
from colab_persist_ext.vm.supervisor.jobs import runners
from colab_persist_ext.vm.supervisor.projects.projects import Projects
from colab_persist_ext.vm.supervisor.saving.saver import Saver
from colab_persist_ext.vm.supervisor.saving.timer import Timer


@dataclass
class _Job:
    record: JobRecord
    run: runners.Run | None = None
    stop_after: bool = False
    admitted_at: float = field(default_factory=time.monotonic)
    watched_at: float = field(default_factory=time.monotonic)
    ended_at: float | None = None
    done: threading.Event = field(default_factory=threading.Event)


class Jobs:
    def __init__(
        self, context: Context, projects: Projects, cells: Cells, saver: Saver, timer: Timer
    ) -> None:
        self._context = context
        self._projects = projects
        self._cells = cells
        self._saver = saver
        self._timer = timer
        self._jobs: dict[str, _Job] = {}
        self._lock = threading.Lock()
        for project in projects.opened():  # Left by a supervisor that died.
            for record in stored_jobs(project.state):
                if record.status == "interrupted":
                    end_marked(runners.JOB_MARKER, record.id)
                self._jobs[record.id] = _Job(record)

    def start(self, request: JobRequest, generation: str) -> JobRecord:
        with self._lock:
            if request.id in self._jobs:
                return self._jobs[request.id].record
            gate = self._context.gate
            gate.admit(Activity(request.id, "job", request.project, request.client))
            try:
                project = self._projects.ready(request.project, generation)
                if request.cell and project.kernel is None:
                    raise UnpreparedError(f"Project {request.project!r} has no kernel.")
                self._context.secrets.add(request.secrets.values())
                log = JobLog(
                    self._context.layout.jobs / request.id,
                    project.root / "outputs" / "run.log",
                    self._context.secrets,
                    request.max_log_bytes,
                )
            except Exception:
                gate.finish(request.id)
                raise
            job = _Job(JobRecord(request.id, request.project, "queued"), None, request.stop_after)
            job.run = runners.Run(request, project, log, lambda: self._mark_running(job))
            self._jobs[request.id] = job
        threading.Thread(target=self._see_through, args=(job, job.run), daemon=True).start()
        return job.record

    def look(self, id: str, offset: int) -> dict[str, Any] | None:
        """A job's record and the next page of its log, or `None` if it never got here."""
        if (job := self._jobs.get(id)) is None:
            return None
        job.watched_at = time.monotonic()
        record, log = job.record, self._context.layout.jobs / id
        size = log.stat().st_size if log.exists() else 0
        return {
            "record": replace(record, log_size=size),
            "text": read_log(log, offset) if size > offset else "",
            "moved_on": self._has_moved_on(job),
            "warnings": self._context.current_warnings(),
        }

    def stop(self, id: str, cause: StopCause, grace: float = runners.GRACE_SECONDS) -> None:
        """End a job or a foreground cell, and wait until it has ended."""
        if job := self._jobs.get(id):
            if job.run:
                job.run.stop(cause, grace)
                job.done.wait()
        elif self._cells.has_begun(id):
            self._cells.terminate(id, cause, grace)
        elif not self._projects.interrupt_variables(id):
            raise InvalidRequestError(f"There is no job {id!r}. %colab_job lists them.")

    def spare(self, id: str) -> None:
        """The client has decided that this job does not end the runtime after all."""
        if job := self._jobs.get(id):
            job.stop_after = False

    def want_release(self) -> bool:
        """Whether a job that was to stop the runtime has ended with no client left to do it."""
        for job in list(self._jobs.values()):
            if job.run and job.ended_at and self._still_stops(job):
                due = job.watched_at + FOLLOWER_SECONDS
                if self._context.storage is None:  # Its result is nowhere else, so it waits.
                    due = max(due, job.admitted_at + (job.run.request.timeout or 0))
                if time.monotonic() > due:
                    return True
        return False

    def _still_stops(self, job: _Job) -> bool:
        """Not if another client has worked here since it began, or any since it ended."""
        if not (job.stop_after and job.run) or self._has_moved_on(job):
            return False
        starts = dict(self._context.gate.last_client)
        del starts[job.run.request.client]
        return all(start < job.admitted_at for start in starts.values())

    def _has_moved_on(self, job: _Job) -> bool:
        starts = list(self._context.gate.last_client.values())
        return job.ended_at is not None and any(start > job.ended_at for start in starts)

    def _mark_running(self, job: _Job) -> None:
        assert job.run is not None
        job.record = replace(job.record, status="running")
        store_job(job.run.project.state, job.record)

    def _see_through(self, job: _Job, run: runners.Run) -> None:
        request, record = run.request, replace(job.record, status="unknown")
        try:
            with self._context.keeper.busy():
                with self._timer.pace_for_job(request.id, request.checkpoint_seconds):
                    record = self._execute(run)
                with self._context.store_lock:  # Else a timed save could pass for the job's last.
                    store_job(run.project.state, record)
                    record = self._checkpoint(run, record)
        finally:
            # In this order, so that whoever sees the job end can also stop the runtime.
            self._context.gate.finish(request.id)
            job.record, job.ended_at = record, time.monotonic()
            job.done.set()

    def _execute(self, run: runners.Run) -> JobRecord:
        request = run.request
        try:
            code, detail = (
                runners.run_cell(run, self._cells) if request.cell else runners.run_script(run)
            )
        except Exception as error:
            code, detail = None, f"It could not be run: {error}"
        run.log.close()
        status: JobStatus = run.stopped or ("completed" if code == 0 else "failed")
        if run.log.is_full:
            status = "failed"
            detail = f"Its output passed {format_bytes(run.log.size)}. Print less."
        elif status == "timed_out":
            detail = f"It ran past its timeout of {request.timeout:g} s."
        elif status == "interrupted":
            detail = "Its runtime reached max_seconds or max_units."
        elif status == "failed" and code == -signal.SIGKILL:
            detail = "It was killed, most often for lack of memory."
        detail = self._context.secrets.mask(detail)
        return JobRecord(
            request.id, request.project, status, code, detail, run.log.size, run.log.tail()
        )

    def _checkpoint(self, run: runners.Run, record: JobRecord) -> JobRecord:
        if self._context.storage is None:
            return record
        message = f"job {record.id} {record.status}"
        try:
            try:
                self._saver.save_at_rest(message, owner=record.id)
            except RuntimeBusyError:  # Other work still needs Drive, so there is no flush yet.
                self._saver.save_one(run.project, "final", message, ignore)
        except (ColabPersistError, OSError) as error:
            problem = f"{NOT_SAVED} {record.id} failed: {error}"
            self._context.warnings[run.project.name] = problem
            return replace(record, detail=f"{record.detail} {problem}".strip())
        return replace(record, checkpoint=run.project.head)
