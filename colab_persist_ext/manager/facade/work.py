"""The manager's calls that run code: cells, jobs and sweeps."""

import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from colab_persist_ext.errors import InvalidRequestError
from colab_persist_ext.events import Listener, Output, format_count, ignore, notice, warning
from colab_persist_ext.manager.arguments import StrPath, as_hardware, is_notebook, local_path
from colab_persist_ext.manager.cells.introspection import introspect, list_variables
from colab_persist_ext.manager.cells.run import Ask
from colab_persist_ext.manager.connection.runtime import Runtime
from colab_persist_ext.manager.facade.wiring import Wiring, narrated
from colab_persist_ext.manager.jobs import stories
from colab_persist_ext.manager.jobs.grid import Grid, texts_of
from colab_persist_ext.manager.jobs.starting import Task, task_in
from colab_persist_ext.manager.ledger import job_logs
from colab_persist_ext.manager.lifecycle.runtimes import Target
from colab_persist_ext.manager.parts import Parts
from colab_persist_ext.manager.results import Caller, CellResult, Job, LogPage, SetupCell, Sweep
from colab_persist_ext.manager.transfers.work import Order, Work
from colab_persist_ext.protocol import calls
from colab_persist_ext.protocol.records import VariableInfo
from colab_persist_ext.providers.hardware import Hardware


@narrated
class WorkCalls(Wiring):
    def run_cell(
        self,
        code: str,
        *,
        project: str | None = None,
        runtime: str = "default",
        hardware: Hardware | str | None = None,
        start: bool = True,
        inputs: Mapping[str, object] | None = None,
        outputs: Sequence[str] = (),
        namespace: dict[str, Any] | None = None,
        source: StrPath | None = None,
        secrets: Sequence[str] = (),
        timeout: float | None = None,
        stop: bool = False,
        retries: int = 0,
        ask: Ask | None = None,
        comms: Listener | None = None,
        fetch: Sequence[str] = (),
        in_content: bool = False,
        caller: Caller | None = None,
        wait: float = 0,
        listener: Listener = ignore,
    ) -> CellResult:
        """Run code in the project's kernel, and raise `RemoteError` if it raises.

        `outputs` are unpickled, with `namespace` as the globals of any functions among them.
        `secrets` names environment variables. `ask(prompt, is_password)` answers `input()`.
        `comms` hears from the kernel's widgets, also after the cell has ended.
        A cell whose runtime is reclaimed runs again on a new one, `retries` times at most.
        `fetch` has globs of files to bring back. `in_content` makes /content the project's folder.
        """
        parts = self._for_work(listener)
        target = self._target(runtime, project, hardware, start, kernel=True, wait=wait)
        work = Work(
            self,
            parts.ledger,
            target,
            Order(code),
            source=source,
            secrets=secrets,
            timeout=timeout,
            stop=stop,
            caller=caller,
            in_content=in_content,
            fetch=fetch,
            inputs=inputs,
            outputs=outputs,
            retries=retries,
        )
        parts.visitors.arrive(work, listener)
        scope = {"__name__": "__main__"} if namespace is None else namespace
        with parts.endings.in_charge(work.chain) if retries else nullcontext():
            return parts.cells.run(code, work, scope, ask, comms, listener)

    def drop_queued_cells(self) -> None:
        """Take back the cells that a runtime was handed from a `Caller`'s `queued`, if any."""
        if parts := self._current:
            parts.queueing.drop()

    def setup(
        self,
        code: str,
        *,
        key: str | None = None,
        remove: bool = False,
        project: str | None = None,
        runtime: str = "default",
        hardware: Hardware | str | None = None,
        secrets: Sequence[str] = (),
        wait: float = 0,
        listener: Listener = ignore,
    ) -> tuple[SetupCell, ...]:
        """Run a cell now and, if it succeeds, in each new kernel of the project. Returns them all.

        It replaces the one with the same `key`, which by default is its first line. `remove` takes
        that one, or the one with this code, away instead.
        """
        cell = SetupCell(key or code.strip().partition("\n")[0], code)
        parts, name = self._for_work(listener), self._project(project)
        target = self._target(runtime, name, hardware, start=not remove, wait=wait)
        work = Work(self, parts.ledger, target, Order(code), secrets=secrets)
        before = self._edit_setup(target, None, False, listener)
        if not remove:
            parts.cells.run(code, work, {}, None, None, listener)
        after = self._edit_setup(target, cell, remove, listener)
        if remove and after == before:
            raise InvalidRequestError(
                f"Project {name!r} has no such setup cell, so none was removed."
            )
        verb = "Removed" if remove else "Added" if len(after) > len(before) else "Replaced"
        count = format_count(len(after), "setup cell")
        listener(notice("setup_changed", f"{verb} it. Project {name!r} has {count}."))
        return after

    def setup_cells(
        self, *, project: str | None = None, runtime: str = "default", listener: Listener = ignore
    ) -> tuple[SetupCell, ...]:
        """A project's setup cells, in the order in which they run. It needs a running runtime."""
        self._for_work(listener).reading.require_project(runtime, self._project(project), listener)
        return self._edit_setup(self._target(runtime, project), None, False, listener)

    def complete(
        self, code: str, cursor: int, *, project: str | None = None, runtime: str = "default"
    ) -> dict[str, Any] | None:
        """Jupyter's `complete_reply` from the project's kernel, or `None` if none comes in 2 s."""
        parts, asked = self._parts, {"code": code, "cursor_pos": cursor}
        return introspect(
            parts.ledger, parts.runtimes, runtime, self._project(project), "complete", asked
        )

    def inspect(
        self,
        code: str,
        cursor: int,
        detail: int = 0,
        *,
        project: str | None = None,
        runtime: str = "default",
    ) -> dict[str, Any] | None:
        """Jupyter's `inspect_reply` from the project's kernel, or `None` if none comes in 2 s."""
        parts, asked = self._parts, {"code": code, "cursor_pos": cursor, "detail_level": detail}
        return introspect(
            parts.ledger, parts.runtimes, runtime, self._project(project), "inspect", asked
        )

    def variables(
        self, *, project: str | None = None, runtime: str = "default", listener: Listener = ignore
    ) -> tuple[VariableInfo, ...]:
        """The first 500 variables of a project on a running runtime. No code of theirs is run."""
        parts, name = self._for_rescue(listener), self._project(project)
        parts.reading.require_project(runtime, name, listener)

        def look(running: Runtime) -> tuple[VariableInfo, ...]:
            running.prepared.pop(name, None)  # Its kernel may have died.
            parts.workspaces.prepare(running, name, listener, kernel=True)
            return list_variables(parts.ledger, parts.runtimes, runtime, name)

        return parts.runtimes.with_runtime(self._target(runtime, name), look, listener)

    def send_comm(
        self,
        message: Output,
        *,
        project: str | None = None,
        runtime: str = "default",
        listener: Listener = ignore,
    ) -> bool:
        """Pass a message from the page to a widget that `comms` heard of. False if it is gone."""
        return self._parts.cells.send_comm(runtime, self._project(project), message, listener)

    def detach_cell(
        self,
        code: str,
        *,
        project: str | None = None,
        runtime: str = "default",
        hardware: Hardware | str | None = None,
        inputs: Mapping[str, object] | None = None,
        source: StrPath | None = None,
        secrets: Sequence[str] = (),
        timeout: float | None = None,
        stop: bool = False,
        fetch: Sequence[str] = (),
        in_content: bool = False,
        caller: Caller | None = None,
        wait: float = 0,
        retries: int = 0,
        listener: Listener = ignore,
    ) -> Job:
        """Start code in the project's kernel as a job, which needs no client.

        After a reclaim, the watcher starts it again on a new runtime, `retries` times at most.
        """
        if retries and inputs:
            raise InvalidRequestError(
                "A retry of a detached cell cannot send variables again.",
                "Send them with a cell of their own first.",
            )
        parts = self._for_work(listener)
        target = self._target(runtime, project, hardware, True, kernel=True, wait=wait)
        work = Work(
            self,
            parts.ledger,
            target,
            Order(code, is_detached=True),
            source=source,
            secrets=secrets,
            timeout=timeout,
            stop=stop,
            caller=caller,
            in_content=in_content,
            fetch=fetch,
            inputs=inputs,
            retries=retries,
        )
        return self._run_job(code, work, None, False, listener)

    def run_script(
        self,
        script: StrPath,
        arguments: Sequence[str] = (),
        *,
        project: str | None = None,
        runtime: str = "default",
        hardware: Hardware | str | None = None,
        start: bool = True,
        source: StrPath | None = None,
        secrets: Sequence[str] = (),
        timeout: float | None = None,
        stop: bool = False,
        checkpoint_seconds: float | None = None,
        follow: bool = True,
        retries: int = 0,
        request_id: str | None = None,
        parameters: Mapping[str, object] | None = None,
        output: StrPath | None = None,
        grace: float = 0,
        fetch: Sequence[str] = (),
        in_content: bool = False,
        caller: Caller | None = None,
        wait: float = 0,
        listener: Listener = ignore,
    ) -> Job:
        """Run a local script or notebook as a job, and with `follow`, wait for its end.

        A job whose runtime is reclaimed starts again on a new one, `retries` times at most.
        A notebook takes `parameters`, works in /content, and is written to `output` at its end.
        After a failure, `stop` waits `grace` seconds for another try.
        """
        parts, path = self._for_work(listener), self._public_path(script)
        order = Order(
            script=str(path),
            arguments=arguments,
            parameters=dict(parameters or {}),
            output=str(local_path(output)) if output else None,
            checkpoint_seconds=checkpoint_seconds,
        )
        task = task_in(order, listener)
        if is_notebook(path):
            project = project or self.project_for(path, listener=listener)
            caller = Caller(path.parent, path.name)
        target = self._target(runtime, project, hardware, start, wait=wait)
        work = Work(
            self,
            parts.ledger,
            target,
            order,
            source=source,
            secrets=secrets,
            timeout=timeout,
            stop=stop,
            caller=caller,
            in_content=in_content or is_notebook(path),
            fetch=fetch,
            grace=grace,
            retries=retries,
        )
        return self._run_job(task, work, request_id, follow, listener)

    def sweep(
        self,
        script: StrPath,
        grid: Mapping[str, Sequence[object]],
        arguments: Sequence[str] = (),
        *,
        parallel: int = 1,
        runtimes: int = 1,
        again: bool = False,
        project: str | None = None,
        runtime: str = "default",
        hardware: Hardware | str | None = None,
        wait: float = 0,
        start: bool = True,
        source: StrPath | None = None,
        secrets: Sequence[str] = (),
        timeout: float | None = None,
        stop: bool = True,
        follow: bool = True,
        retries: int = 0,
        caller: Caller | None = None,
        listener: Listener = ignore,
    ) -> Sweep:
        """Run a script or a notebook for each combination in `grid`, each within `timeout`.

        Trials of the same code that have finished are not run again, unless `again`. After
        a reclaim, those that are left go on on a new runtime, `retries` times at most.
        """
        parts, path = self._for_work(listener), self._public_path(script)
        if is_notebook(path):
            project = project or self.project_for(path, listener=listener)
        target = self._target(runtime, project, hardware, start, wait=wait)
        order = Order(
            script=str(path),
            arguments=arguments,
            grid=texts_of(grid),
            parallel=parallel,
            runtimes=runtimes,
            since=time.time() * again,
        )
        work = Work(
            self,
            parts.ledger,
            target,
            order,
            source=source,
            secrets=secrets,
            timeout=timeout,
            stop=stop,
            caller=caller,
            in_content=is_notebook(path),
            retries=retries,
        )
        trials = Grid(order, work.source)
        parts.visitors.arrive(work, listener)
        if not follow:
            _warn_if_unwatched(parts, work, listener)
        with parts.endings.in_charge(work.chain):
            return parts.sweeps.run(trials, work, follow, listener)

    def resume(
        self,
        id: str | None = None,
        *,
        retries: int | None = None,
        namespace: dict[str, Any] | None = None,
        ask: Ask | None = None,
        caller: Caller | None = None,
        listener: Listener = ignore,
    ) -> CellResult | Job | Sweep:
        """Run the newest cell, job or sweep that was cut off again, or the one with this `id`.

        It gets the options and the hardware that it had, goes on from its last save, and is
        followed to its end. A cell's inputs are taken from `namespace`.
        """
        scope = {"__name__": "__main__"} if namespace is None else namespace
        return self._for_work(listener).resuming.resume(id, retries, scope, ask, caller, listener)

    def start_compute(
        self,
        code: str,
        hardware: Hardware | str = "cpu",
        *,
        timeout: float = 120,
        request_id: str | None = None,
        listener: Listener = ignore,
    ) -> Job:
        """Queue code for a runtime of its own, which saves nothing and is then released."""
        parts = self._for_work(listener)
        row = parts.compute.start(code, as_hardware(hardware), timeout, request_id, listener)
        return job_logs.describe(parts.ledger, row)

    def jobs(self, *, cells: bool = False, listener: Listener = ignore) -> tuple[Job, ...]:
        """Active and recent jobs, newest first. `cells` adds those that had a `caller`."""
        parts = self._for_rescue(listener)
        parts.jobs.catch_up()
        return tuple(
            job_logs.describe(parts.ledger, parts.jobs.peek(r))
            for r in parts.jobs.recent(cells=cells)
        )

    def job(self, id: str, *, follow: bool = False, listener: Listener = ignore) -> Job:
        """How a job stands. `follow` shows the log that no follower has shown, until its end.

        It follows on through retries, and then returns the last try.
        """
        parts = self._for_rescue(listener)
        parts.jobs.catch_up()
        look = parts.jobs.follow_all_tries if follow else parts.jobs.refresh
        row = look(parts.jobs.find(id), listener)
        return stories.describe(parts.ledger, row, parts.jobs.peek, asked_as=id)

    def wait(self, id: str, *, listener: Listener = ignore) -> Job:
        """Like `job` with `follow`, but it leaves the log for another follower to show."""
        parts = self._for_rescue(ignore)
        row = parts.jobs.follow_all_tries(parts.jobs.find(id), listener, show=False)
        return stories.describe(parts.ledger, row, asked_as=id)

    def known_job(self, id: str) -> Job:
        """A job as it was last seen. No runtime is asked, so this never waits for one."""
        return stories.describe(self._parts.ledger, self._parts.jobs.find(id), asked_as=id)

    def job_log(self, id: str, offset: int | None = None) -> LogPage:
        """Up to 64 KiB of the log that has arrived here: from byte `offset`, or else its end."""
        return job_logs.page(
            job_logs.log_file(self._parts.ledger, self._parts.jobs.find(id).id), offset
        )

    def job_displays(self, id: str) -> tuple[Output, ...]:
        """The plots and other displays of a cell that has been seen to end, which its log lacks."""
        kept = job_logs.displays_of(self._parts.ledger, self._parts.jobs.find(id).id)
        return tuple(Output("display_data", display) for display in kept)

    def cancel(self, id: str, *, listener: Listener = ignore) -> Job | None:
        """End a job and its children, or a stuck cell, for which it returns `None`."""
        parts = self._for_rescue(listener, revives=False)
        row = parts.jobs.cancel(id, listener)
        return job_logs.describe(parts.ledger, row) if row else None

    def _run_job(
        self, task: Task, work: Work, request_id: str | None, follow: bool, listener: Listener
    ) -> Job:
        parts = self._parts
        parts.visitors.arrive(work, listener)
        if not follow:
            _warn_if_unwatched(parts, work, listener)
        with parts.endings.in_charge(work.chain):
            row = parts.job_starts.run(task, work, request_id, follow, listener)
        return stories.describe(parts.ledger, row)

    def _edit_setup(
        self, target: Target, cell: SetupCell | None, remove: bool, listener: Listener
    ) -> tuple[SetupCell, ...]:
        parts = self._for_work(listener)

        def edit(running: Runtime) -> tuple[SetupCell, ...]:
            assert target.project is not None
            parts.workspaces.prepare(running, target.project, listener)
            return running.control.call(calls.EditSetup(target.project, cell, remove))

        return parts.runtimes.with_runtime(target, edit, listener)


def _warn_if_unwatched(parts: Parts, work: Work, listener: Listener) -> None:
    if work.retries and not parts.handover.will_be_watched:
        text = "start_watcher is off, so nothing retries this unless colab-persist watch runs."
        listener(warning("no_watcher", text))
