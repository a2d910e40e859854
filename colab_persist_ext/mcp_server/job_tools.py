"""Tools for jobs: scripts in a workspace, and ephemeral code on a runtime of its own."""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from colab_persist_ext.base.logs import logged
from colab_persist_ext.errors import ColabPersistError, InvalidRequestError
from colab_persist_ext.manager.arguments import is_notebook
from colab_persist_ext.manager.results import Job, LogPage, Session
from colab_persist_ext.mcp_server.operations import (
    PATIENCE_SECONDS,
    Call,
    Operation,
    OperationState,
)
from colab_persist_ext.mcp_server.results import Cancelled, JobOutput, JobState, ScriptRun
from colab_persist_ext.mcp_server.runtime_tools import machines
from colab_persist_ext.mcp_server.toolbox import (
    LocalPath,
    Project,
    RequestId,
    RuntimeName,
    Timeout,
    Toolbox,
    Wait,
)
from colab_persist_ext.mcp_server.transcript import readable
from colab_persist_ext.presentation.remedies import for_agents, worded
from colab_persist_ext.presentation.stories import story_lines
from colab_persist_ext.protocol.records import ACTIVE

Cursor = Annotated[
    int | None, Field(ge=0, description="Read from this byte: 0, then each next_cursor.")
]
_SCRIPT_TAIL_CHARACTERS = 16_000
_PAGES_AT_ONCE = 64
_TRY_AGAIN = (
    "The runtime is still up. Mend the script and call run_script again, or call safe_stop."
)
_RENT_AGAIN = "The runtime was released. Next time, grace_seconds=600 keeps it for another try."
_NEW_ID = "A new try needs a new request_id."


class _Unnamed(str):
    """Marks the default of `project`, so that a notebook can get a project named after it."""


_UNNAMED = _Unnamed("default")


class JobTools(Toolbox):
    async def run_script(
        self,
        call: Call,
        script_path: LocalPath,
        project: Project = _UNNAMED,
        arguments: list[str] | None = None,
        source_directory: LocalPath | None = None,
        checkpoint_seconds: float = 60,
        stop_after: bool = True,
        wait_seconds: Wait = PATIENCE_SECONDS,
        runtime: RuntimeName = "default",
        timeout_seconds: Timeout = None,
        request_id: RequestId = None,
        parameters: Annotated[dict[str, Any] | None, Field(description="A notebook's.")] = None,
        output_path: Annotated[
            str | None, Field(description="For a notebook's executed copy.")
        ] = None,
        fetch: Annotated[
            list[str] | None, Field(description="Globs of files to bring back.")
        ] = None,
        grace_seconds: Annotated[
            float, Field(description="After a failure, keep the runtime this long for another try.")
        ] = 0,
        retries: Annotated[
            int, Field(description="After a reclaim, rent another and go on, this many times.")
        ] = 0,
    ) -> ScriptRun:
        """Run a local script or .ipynb as a job on the running runtime (see start_runtime).

        Restores the workspace, uploads the script and source_directory, runs it with timed
        checkpoints, saves durably and, with stop_after, releases the runtime. The job needs no
        client. Past wait_seconds its status is running: follow it with colab_compute_job.
        """
        script = self.roots.resolve(script_path)
        source = None if source_directory is None else self.roots.resolve(source_directory)
        output = None if output_path is None else self.roots.resolve(output_path)
        named = None if project is _UNNAMED and is_notebook(script) else str(project)

        def run(operation: Operation[Job]) -> Job:
            job = self.manager.run_script(
                script,
                arguments or (),
                project=named,
                runtime=runtime,
                start=False,
                source=source,
                timeout=timeout_seconds,
                stop=stop_after,
                checkpoint_seconds=checkpoint_seconds,
                follow=False,
                request_id=request_id,
                parameters=parameters,
                output=output,
                grace=grace_seconds,
                retries=retries,
                fetch=fetch or (),
                caller=self.roots.caller,
                listener=operation.listen,
            )
            while self.manager.job(job.id, listener=operation.listen).status == "queued":
                time.sleep(0.05)
            operation.job_id = job.id
            return self._await_end(job.id, operation)

        task = request_id or (script, _version(script), repr((arguments, parameters)), source)
        seen = await self.operations.run(
            call,
            ("script", runtime, project, task),
            run,
            once=True,
            patience=wait_seconds,
            not_before=lambda operation: operation.job_id,
        )
        if (id := seen.operation.job_id) is None:
            return ScriptRun(**seen.state())
        job = seen.value or self.manager.known_job(id)
        page = self.manager.job_log(job.id)
        state = _state(job, seen, page.end)
        if job.status in ("failed", "timed_out") and stop_after:
            is_up = job.runtime_cleanup == "pending"
            step = _TRY_AGAIN if is_up else _RENT_AGAIN
            state.setdefault("next_step", f"{step} {_NEW_ID}" if request_id else step)
        tail = readable(page.text)[-_SCRIPT_TAIL_CHARACTERS:]
        return ScriptRun(log_tail=tail, next_cursor=page.end, **state)

    async def run_sweep(
        self,
        call: Call,
        script_path: LocalPath,
        grid: dict[str, list[str | int | float]],
        project: Project = "default",
        source_directory: LocalPath | None = None,
        parallel: int = 1,
        stop_after: bool = True,
        runtime: RuntimeName = "default",
    ) -> JobState:
        """Start a job on the running runtime that runs a script or notebook for each combination.

        A script gets --NAME VALUE, and writes numbers to $COLAB_OUTPUT_DIR/result.json. Trials that
        have finished are not run again. Follow it with colab_compute_job.
        """
        script = self.roots.resolve(script_path)
        source = None if source_directory is None else self.roots.resolve(source_directory)
        seen = await self.operations.run(
            call,
            ("sweep", runtime, project, script, repr(grid)),
            lambda op: self.manager.sweep(
                script,
                grid,
                parallel=parallel,
                project=project,
                runtime=runtime,
                start=False,
                source=source,
                stop=stop_after,
                follow=False,
                listener=op.listen,
            ),
            once=True,
        )
        if not (sweep := seen.value):
            return JobState(**seen.state())
        state = (
            _state(sweep.jobs[0], seen) if sweep.jobs else {"status": "completed", **seen.state()}
        )
        state["trials"] = sweep.trials
        return JobState(**state)

    async def colab_compute_start(
        self,
        call: Call,
        code: Annotated[str, Field(description="A Python program of at most 256 KiB.")],
        accelerator: Annotated[
            str, Field(description="cpu, T4, L4, G4, A100, H100, v5e1 or v6e1.")
        ] = "cpu",
        timeout_seconds: Annotated[float, Field(description="At most 900.")] = 120,
        request_id: RequestId = None,
    ) -> JobState:
        """Rent a runtime for one piece of code, and release it afterwards. Returns job_id at once.

        It has no Drive and saves nothing: only what it prints comes back, 10 MiB at most. One runs
        at a time. Follow it with colab_compute_job.
        """
        seen = await self.operations.run(
            call,
            ("compute", code, accelerator, timeout_seconds, request_id),
            lambda op: self.manager.start_compute(
                code,
                accelerator,
                timeout=timeout_seconds,
                request_id=request_id,
                listener=op.listen,
            ),
            once=True,
        )
        return JobState(**(_state(seen.value, seen) if seen.value else seen.state()))

    async def colab_compute_job(
        self, call: Call, job_id: str, cursor: Cursor = None, wait_seconds: Wait = 0
    ) -> JobOutput:
        """How any job stands, with the last 64 KiB of its output, or 64 KiB from a cursor.

        wait_seconds waits for its end. status and runtime_cleanup are independent: a completed
        job's runtime may still be up. unknown means that the runtime went away unwatched.
        """
        if wait_seconds:
            seen = await self.operations.run(
                call,
                ("follow", job_id),
                lambda op: self._await_end(job_id, op),
                patience=wait_seconds,
            )
        else:
            seen = await self.call_manager(call, self.manager.job, job_id)
        job = seen.value or self.manager.known_job(job_id)
        self._forget_if_ended(job)
        if cursor and job.id != self.manager.known_job(job_id).id:
            cursor = 0  # The wait has led on to a later try, which has a log of its own.
        output = _output(self._read_on(job.id, cursor))
        state = _state(job, seen, output["next_cursor"])
        if output["next_cursor"] < output["output_bytes"]:
            state["next_step"] = (
                f'Read on with colab_compute_job("{job.id}", cursor={output["next_cursor"]}).'
            )
        return JobOutput(**state, **output)

    async def colab_compute_cancel(self, call: Call, job_id: str) -> Cancelled:
        """End one of our own jobs with its child processes, or a cell that runtime_status lists.

        On a finished job, this retries a cleanup that is unverified.
        """

        def cancel(operation: Operation[Any]) -> tuple[Job | None, tuple[Session, ...] | None]:
            job = self.manager.cancel(job_id, listener=operation.listen)
            if job and job.runtime_cleanup == "unverified":
                with logged(ColabPersistError):  # The result then has no listing of runtimes.
                    evidence = self.manager.sessions()
                    return self.manager.known_job(job_id), evidence
            return job, None

        seen = await self.operations.run(call, ("cancel", job_id), cancel)
        job, evidence = seen.value or (None, None)
        if not seen.done:
            with logged(InvalidRequestError):  # A cell is not in the ledger.
                job = self.manager.known_job(job_id)
        if job is None:
            return Cancelled(
                job_id=job_id, status="cancelled" if seen.done else "running", **seen.state()
            )
        self._forget_if_ended(job)
        return Cancelled(
            sessions=machines(evidence),
            **_state(job, seen),
            **_output(self.manager.job_log(job.id, None)),
        )

    def reconcile(self) -> None:
        """In the background, finish what an earlier client left open."""

        def catch_up(operation: Operation[None]) -> None:
            for id in self.manager.recover(listener=operation.listen):
                self.operations.begin(("follow", id), partial(self._await_end, id))

        self.operations.begin("reconcile", catch_up)

    def _read_on(self, id: str, cursor: int | None) -> LogPage:
        """Read a page of the log, and further ones while they hold little but a progress bar."""
        page = self.manager.job_log(id, cursor)
        for _ in range(_PAGES_AT_ONCE):
            if page.end >= page.size or len(readable(page.text)) > _SCRIPT_TAIL_CHARACTERS // 4:
                break
            more = self.manager.job_log(id, page.end)
            page = replace(more, start=page.start, text=page.text + more.text)
        return page

    def _await_end(self, id: str, operation: Operation[Job]) -> Job:
        operation.activity = f"Job {id} is running"
        return self.manager.wait(id, listener=operation.listen)

    def _forget_if_ended(self, job: Job) -> None:
        """Once a job's end has been reported, the same run_script call means a new job."""
        if job.status not in ACTIVE:
            self.operations.forget(lambda operation: operation.job_id == job.id)


def _version(script: Path) -> int | None:
    """The script's modification time, so that an edited script does not join the earlier job."""
    with logged(OSError):
        return script.stat().st_mtime_ns
    return None


def _state(job: Job, seen: OperationState[Any], cursor: int = 0) -> dict[str, Any]:
    state = {
        "job_id": job.id,
        "status": job.status,
        "exit_code": job.exit_code,
        "detail": for_agents(job.detail),
        "story": story_lines(worded(job, for_agents)),
        "checkpoint": job.checkpoint,
        "files": job.files,
        "trials": job.trials,
        "runtime_cleanup": job.runtime_cleanup,
        **seen.state(),
    }
    if job.status in ACTIVE and not state.get("consent_url"):
        state["next_step"] = (
            f'Wait with colab_compute_job("{job.id}", cursor={cursor}, wait_seconds=45).'
        )
    elif job.story and job.story.status != "completed" and job.story.next_step:
        state.setdefault("next_step", for_agents(job.story.next_step))
    if job.status not in ACTIVE and job.runtime_cleanup == "unverified":
        state["next_step"] = (
            "Its runtime may still bill, and no other starts until it is seen to be gone. Retry "
            "with colab_compute_cancel, and tell the person."
        )
    elif seen.operation.replay and job.status != "completed":
        state["next_step"] = seen.operation.replay
    return state


def _output(page: LogPage) -> dict[str, Any]:
    if page.start > page.size:
        raise InvalidRequestError(
            f"The cursor {page.start} is past the output's {page.size} bytes. Give 0 or a "
            "next_cursor."
        )
    return {
        "output_tail": readable(page.text),
        "output_offset": page.start,
        "output_bytes": page.size,
        "next_cursor": page.end,
    }
