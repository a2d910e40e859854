"""Jobs from admission to their last checkpoint, with or without a client watching."""

import logging
import signal
import threading
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from colab_persist_ext.advice import Advice, remedy
from colab_persist_ext.base.locks import Lock, Rank
from colab_persist_ext.base.masking import Secrets
from colab_persist_ext.base.processes import end_marked
from colab_persist_ext.base.waits import wait_until
from colab_persist_ext.errors import ColabPersistError, InvalidRequestError
from colab_persist_ext.events import format_bytes
from colab_persist_ext.protocol.job_files import JobLog, read_log, store_job, stored_jobs
from colab_persist_ext.protocol.layout import DOWNLOADS
from colab_persist_ext.protocol.records import (
    ACTIVE,
    Activity,
    JobNews,
    JobRecord,
    JobRequest,
    JobStatus,
    StopCause,
    TrialRecord,
)
from colab_persist_ext.protocol.wire import UnpreparedError
from colab_persist_ext.stores.base import Storage
from colab_persist_ext.vm.supervisor.cells import Cells
from colab_persist_ext.vm.supervisor.gate import Gate
from colab_persist_ext.vm.supervisor.jobs import notebooks, runners, sweeps
from colab_persist_ext.vm.supervisor.jobs.queues import Queues
from colab_persist_ext.vm.supervisor.jobs.stop_after import StopAfter, StopRequest
from colab_persist_ext.vm.supervisor.keeper import Keeper
from colab_persist_ext.vm.supervisor.news import News
from colab_persist_ext.vm.supervisor.projects.project import Project
from colab_persist_ext.vm.supervisor.projects.projects import Projects
from colab_persist_ext.vm.supervisor.saving.saver import Saver
from colab_persist_ext.vm.supervisor.saving.timer import Timer
from colab_persist_ext.vm.supervisor.streams.exchanges import Exchanges
from colab_persist_ext.vm.supervisor.warnings import Warnings

_LIMIT_GRACE_SECONDS = 30
_COURSE_SECONDS = 5  # A follower asks each second, and need not get the curves each time.
_log = logging.getLogger(__name__)


@dataclass
class _Job:
    """Once it has been started, only its own thread changes it, `course_sent_at` aside."""

    record: JobRecord
    unsaved: tuple[JobRecord, float] | None = None  # Its record and end, if its own save failed.
    run: runners.Run | None = None
    stop_request: StopRequest | None = None
    course_sent_at: float = 0
    done: threading.Event = field(default_factory=threading.Event)


@dataclass
class Jobs:
    _logs: Path
    _storage: Storage
    _secrets: Secrets
    _gate: Gate
    _keeper: Keeper
    _warnings: Warnings
    _projects: Projects
    _cells: Cells
    _queues: Queues
    _saver: Saver
    _timer: Timer
    _stop_after: StopAfter
    _exchanges: Exchanges
    _news: News

    def __post_init__(self) -> None:
        self._lock = Lock(Rank.JOBS)  # Owns the next two.
        self._jobs: dict[str, _Job] = {}
        self._cell_logs: dict[str, tuple[JobLog, int]] = {}  # Each with its place in the journal.
        for project in self._projects.opened():  # Left by a supervisor that died.
            for record in stored_jobs(project.state):
                if record.status == "interrupted":
                    end_marked(runners.JOB_MARKER, record.id)
                    end_marked(sweeps.SWEEP_MARKER, record.id)
                    project.end_run(record.id, was_cut_off=True)
                    self._tell_of_orphan(project, record)
                self._jobs[record.id] = _Job(record)

    def start(self, request: JobRequest, generation: str) -> JobRecord:
        with self._lock:
            if request.id in self._jobs:
                return self._jobs[request.id].record
            gate = self._gate
            gate.admit(Activity(request.id, "job", request.project, request.client))
            try:
                project = self._projects.ready(request.project, generation)
                if request.cell and project.kernel.running is None:
                    raise UnpreparedError(f"Project {request.project!r} has no kernel.")
                if request.cell:
                    self._cells.require_inputs(request.cell)
                self._secrets.add(request.secrets.values())
                outputs = project.folder / "outputs"
                copies = outputs / "run.log", outputs / "logs" / f"{request.id}.log"
                log = JobLog(self._logs / request.id, copies, self._secrets, request.max_log_bytes)
            except Exception:
                gate.finish(request.id)
                raise
            job = _Job(JobRecord(request.id, request.project, "queued"))
            job.stop_request = self._stop_after.note(request)
            job.run = runners.Run(request, project, log, lambda: self._mark_running(job))
            self._jobs[request.id] = job
            is_cell = bool(request.cell and not request.notebook)
            is_awaited = request.has_retries and not is_cell  # A notebook gives all cells retries.
            self._news.note_start(request.id, request.project, is_cell, is_awaited)
            if request.cell and request.queue:
                self._queues.hand_over((request.cell, *request.queue))
        threading.Thread(target=self._see_through, args=(job, job.run), daemon=True).start()
        return job.record

    def look(self, id: str, offset: int) -> JobNews | None:
        """`None` if the job never got here."""
        if (job := self._jobs.get(id) or self._cell_as_job(id)) is None:
            return None
        if job.stop_request:
            self._stop_after.note_follower(job.stop_request)
        record, log = self._as_it_stands(job), self._logs / id
        is_due = record.status not in ACTIVE or time.time() > job.course_sent_at + _COURSE_SECONDS
        if (
            is_due
            and record.project
            and (course := self._projects.get(record.project).course_of(id))
        ):
            record, job.course_sent_at = replace(record, course=course), time.time()
        size = log.stat().st_size if log.exists() else 0
        text = read_log(log, offset) if size > offset else ""
        return JobNews(replace(record, log_size=size), text, self._warnings.current())

    def queued(self) -> tuple[str, ...]:
        return tuple(id for id, job in self._jobs.copy().items() if job.record.status == "queued")

    def finished_trials(self, project: str, key: str) -> tuple[TrialRecord, ...]:
        return sweeps.finished_trials(self._projects.get(project), key)

    def stop(self, id: str, cause: StopCause) -> None:
        """End a job, a foreground cell or a shell, and wait until it has ended."""
        grace = _LIMIT_GRACE_SECONDS if cause == "interrupted" else runners.GRACE_SECONDS
        if job := self._jobs.get(id):
            if job.run:
                job.run.stop(cause, grace)
                wait_until(job.done.wait, lambda: f"job {id} to end and save")
        elif self._cells.has_begun(id):
            self._cells.terminate(id, cause, grace)
        elif self._queues.as_job(id):
            self._cells.interrupt(id, cause)
        elif not (self._exchanges.end_shell(id) or self._projects.interrupt_variables(id)):
            raise InvalidRequestError(f"There is no job {id!r}.", remedy("{} lists them.", "jobs"))

    def _tell_of_orphan(self, project: Project, record: JobRecord) -> None:
        """A job that has no log here was cut off on an earlier runtime."""
        if "reclaimed" in record.troubles and (self._logs / record.id).exists():
            began_at = (project.state / "jobs" / f"{record.id}.json").stat().st_mtime
            self._news.note_start(record.id, project.name, is_cell=False, since=began_at)
            self._news.note_end(record)

    def _as_it_stands(self, job: _Job) -> JobRecord:
        """Any later save of its project makes up for a job's own save that failed."""
        if job.unsaved and job.done.is_set():
            record, ended_at = job.unsaved
            if (project := self._projects.get(record.project)).saved_at > ended_at:
                return replace(record, checkpoint=project.head)
        return job.record

    def _cell_as_job(self, id: str) -> _Job | None:
        # In this order, or a queued cell that begins just now would be found by neither.
        queued = self._queues.as_job(id)
        if (record := self._cells.as_job(id) or queued) is None:
            return None
        with self._lock:
            if id not in self._cell_logs:
                self._cell_logs[id] = JobLog(self._logs / id, (), self._secrets, None), 0
            log, offset = self._cell_logs[id]
            for end, kind, content in self._cells.entries(id, offset):
                log.write_output(kind, content)
                self._cell_logs[id] = log, end
        return _Job(replace(record, displays=self._cells.displays_of(id)))

    def _mark_running(self, job: _Job) -> None:
        assert job.run is not None
        job.run.began_at = job.run.began_at or time.monotonic()
        job.record = replace(job.record, status="running", trials=job.run.trials)
        store_job(job.run.project.state, job.record)

    def _see_through(self, job: _Job, run: runners.Run) -> None:
        request, record = run.request, replace(job.record, status="unknown")
        try:
            with self._keeper.busy():
                with self._timer.pace_for_job(request.id, request.checkpoint_seconds):
                    record = self._execute(run)
                _log.info("Job %s: %s after %.2f s", record.id, record.status, record.seconds or 0)
                record = self._checkpoint(job, run.project, record)
        finally:
            self._news.note_end(record)
            # In this order, so that whoever sees the job end can also stop the runtime.
            self._gate.finish(request.id)
            if job.stop_request:
                self._stop_after.note_end(
                    job.stop_request, record.status in ("failed", "timed_out")
                )
            job.record = record
            job.done.set()

    def _execute(self, run: runners.Run) -> JobRecord:
        request = run.request
        try:
            if request.sweep:
                code, detail = sweeps.SweepRun(
                    run, request.sweep, self._logs, self._secrets
                ).see_through()
            elif request.notebook:
                code, detail = notebooks.run_notebook(run, request.notebook, self._cells)
            elif request.cell:
                code, detail = runners.run_cell(run, request.cell, self._cells)
            else:
                code, detail = runners.run_script(run)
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
            detail = "Its runtime reached max_seconds or max_units, or the budget."
        elif status == "failed" and code == -signal.SIGKILL:
            detail = "It was killed, most often for lack of memory."
        was_killed = status == "failed" and code == -signal.SIGKILL and not run.log.is_full
        run.project.end_run(request.id, was_cut_off=status == "interrupted" or was_killed)
        advice = Advice(self._secrets.mask(detail))
        return JobRecord(
            request.id,
            request.project,
            status,
            code,
            advice.cause,
            run.log.size,
            run.log.tail(),
            seconds=run.began_at and time.monotonic() - run.began_at,
            trials=run.trials,
            has_downloads=(run.project.folder / DOWNLOADS / request.id).exists(),
            remedies=advice.remedies,
            displays=self._cells.displays_of(request.id),
            course=run.project.course_of(request.id),
        )

    def _checkpoint(self, job: _Job, project: Project, record: JobRecord) -> JobRecord:
        try:
            self._saver.save_after_job(project, record)
        except (ColabPersistError, OSError) as error:
            problem = Advice(f"The checkpoint after job {record.id} failed:", error)
            self._warnings.set("save_failed", problem, project=project.name)
            job.unsaved = record, time.monotonic()
            detail = Advice(record.detail, problem).cause
            return replace(record, detail=detail, troubles=("not_saved",))
        return replace(record, checkpoint=project.head if self._storage.keeps else None)
