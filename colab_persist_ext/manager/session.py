"""The one facade that the notebook, the MCP server and the command line all drive."""

import glob
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from colab_persist_ext import datasets
from colab_persist_ext.advice import remedy
from colab_persist_ext.base.logs import logged
from colab_persist_ext.checkpoints import Checkpoint
from colab_persist_ext.errors import ColabPersistError, InvalidRequestError
from colab_persist_ext.events import Listener, Output, format_count, ignore, notice, warning
from colab_persist_ext.manager.arguments import (
    Overwrite,
    StrPath,
    as_hardware,
    check_name,
    check_positive,
    is_notebook,
    local_path,
    names_folder,
    project_named_after,
    workspace_path,
)
from colab_persist_ext.manager.cells.introspection import introspect, list_variables
from colab_persist_ext.manager.cells.run import Ask
from colab_persist_ext.manager.connection.runtime import Runtime
from colab_persist_ext.manager.diagnostics.doctor import examine, gather_logs, redactor
from colab_persist_ext.manager.diagnostics.live_check import LiveCheck
from colab_persist_ext.manager.folder_manager import FolderManager
from colab_persist_ext.manager.history.folders import FolderProject
from colab_persist_ext.manager.jobs.grid import Grid
from colab_persist_ext.manager.jobs.notebook_file import NotebookJob
from colab_persist_ext.manager.jobs.starting import Script
from colab_persist_ext.manager.ledger import job_logs
from colab_persist_ext.manager.ledger.spending import tally
from colab_persist_ext.manager.ledger.states import LIVE
from colab_persist_ext.manager.lifecycle.runtimes import Target
from colab_persist_ext.manager.parts import Parts
from colab_persist_ext.manager.results import (
    Caller,
    CellResult,
    Check,
    FileListing,
    Forward,
    Imported,
    Job,
    LogPage,
    ProjectList,
    Removal,
    Session,
    SetupCell,
    Spending,
    Status,
    StopResult,
    Sweep,
    TransferResult,
    WorkspaceResult,
)
from colab_persist_ext.manager.settings import LOCATING, stray_variables
from colab_persist_ext.manager.streams.bridge import Stream
from colab_persist_ext.manager.transfers import files
from colab_persist_ext.manager.transfers.listing import list_files
from colab_persist_ext.manager.transfers.private_files import PrivateFiles
from colab_persist_ext.manager.transfers.reading import FileSource
from colab_persist_ext.manager.transfers.transfer import FileTransfer
from colab_persist_ext.manager.transfers.work import Work
from colab_persist_ext.protocol import calls
from colab_persist_ext.protocol.records import History, VariableInfo
from colab_persist_ext.providers.base import SignIn, Usage
from colab_persist_ext.providers.hardware import Hardware


class SessionManager(FolderManager):
    """Provisions runtimes, runs work on them, checkpoints it, and proves their release.

    It is synchronous and thread-safe, and never prints: `listener` hears how a call is going.
    `hardware` is a name such as "L4", a list such as "A100,L4", or a `Hardware`. `wait` is how many
    seconds to keep asking for it. Calls with `start` rent a runtime if none is running.
    Managers with the same `home` share their runtimes, across processes.
    """

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._current: Parts | None = None
        self._wiring = threading.RLock()
        self._strays = stray_variables(self.trait_names(config=True))

    def start(
        self,
        hardware: Hardware | str | None = None,
        *,
        project: str | None = None,
        runtime: str = "default",
        wait: float = 0,
        listener: Listener = ignore,
    ) -> Hardware:
        """Start or reuse a runtime, with its store ready. Returns the hardware that it has.

        With no `hardware`, a new one gets what `project` was last used on.
        """
        parts = self._for_work(listener)

        def ready(started: Runtime) -> Hardware:
            parts.ledger.join(started.allocation)
            started.control.call(calls.CheckReady(parts.ledger.client))
            return started.allocation.hardware

        target = self._target(runtime, project, hardware, True, wait=wait)
        target = replace(target, project=None, hardware_of=target.project)
        return parts.runtimes.with_runtime(target, ready, listener)

    def switch(
        self,
        hardware: Hardware | str,
        *,
        runtime: str = "default",
        wait: float = 0,
        listener: Listener = ignore,
    ) -> None:
        """Save, release, start other hardware, and restore the same projects there."""
        parts = self._for_work(listener)
        with parts.visitors.affected_by(
            f"moved runtime {runtime!r} to {hardware}", runtime, None, listener
        ):
            parts.switching.switch(
                check_name("runtime", runtime), as_hardware(hardware), wait, listener
            )

    def mount(self, *, runtime: str = "default", listener: Listener = ignore) -> str | None:
        """Make a running runtime's store ready, with consent if need be. Returns that store."""
        parts = self._for_rescue(listener)

        def ready(running: Runtime) -> str | None:
            running.control.call(calls.CheckReady(parts.ledger.client))
            return running.allocation.store

        return parts.runtimes.with_runtime(Target(check_name("runtime", runtime)), ready, listener)

    def granted(self, *, runtime: str = "default") -> Hardware | None:
        """The hardware of a runtime that is on record, even if it is still being set up."""
        allocation = self._parts.ledger.running(runtime)
        return allocation.hardware if allocation else None

    def prepare(
        self, *, project: str | None = None, runtime: str = "default", listener: Listener = ignore
    ) -> WorkspaceResult:
        """Create a project's workspace on a running runtime, or restore its newest checkpoint."""
        parts, name = self._for_work(listener), self._project(project)

        def prepare(running: Runtime) -> WorkspaceResult:
            running.prepared.pop(name, None)
            ready = parts.workspaces.prepare(running, name, listener)
            return WorkspaceResult(name, ready.path, ready.restored, ready.warnings)

        return parts.runtimes.with_runtime(self._target(runtime, name), prepare, listener)

    def restart(
        self,
        *,
        project: str | None = None,
        runtime: str = "default",
        fresh: bool = False,
        listener: Listener = ignore,
    ) -> None:
        """Give a project a new kernel, with its variables unless `fresh`. Its files stay."""
        parts, name = self._for_work(listener), self._project(project)
        deed = f"restarted the kernel of {name!r}{' without its variables' * fresh}"
        with parts.visitors.affected_by(deed, runtime, name, listener):
            parts.runtimes.with_runtime(
                self._target(runtime, name),
                lambda running: parts.workspaces.restart(running, name, fresh, listener),
                listener,
            )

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
        if retries < 0:
            raise InvalidRequestError("The count of retries must be 0 or more.")
        parts = self._for_work(listener)
        target = self._target(runtime, project, hardware, start, kernel=True, wait=wait)
        work = Work(
            self,
            parts.ledger,
            target,
            timeout,
            stop,
            source,
            secrets,
            inputs,
            outputs,
            caller,
            in_content,
            fetch,
        )
        work.retries = retries
        parts.visitors.arrive(work, listener)
        scope = {"__name__": "__main__"} if namespace is None else namespace
        return parts.cells.run(code, work, scope, ask, comms, retries, listener)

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
        work = Work(self, parts.ledger, target, None, False, secrets=secrets)
        before = self._edit_setup(target, None, False, listener)
        if not remove:
            parts.cells.run(code, work, {}, None, None, 0, listener)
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
        return self._edit_setup(self._target(runtime, project), None, False, listener)

    def complete(
        self, code: str, cursor: int, *, project: str | None = None, runtime: str = "default"
    ) -> dict[str, Any] | None:
        """Jupyter's `complete_reply` from the project's kernel, or within 2 s, `None`."""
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
        """Likewise, its `inspect_reply`."""
        parts, asked = self._parts, {"code": code, "cursor_pos": cursor, "detail_level": detail}
        return introspect(
            parts.ledger, parts.runtimes, runtime, self._project(project), "inspect", asked
        )

    def variables(
        self, *, project: str | None = None, runtime: str = "default", listener: Listener = ignore
    ) -> tuple[VariableInfo, ...]:
        """The first 500 variables of a project on a running runtime. No code of theirs is run."""
        parts, name = self._for_rescue(listener), self._project(project)

        def look(running: Runtime) -> tuple[VariableInfo, ...]:
            running.prepared.pop(name, None)  # Its kernel may have died.
            parts.workspaces.prepare(running, name, listener, kernel=True)
            return list_variables(parts.ledger, parts.runtimes, runtime, name)

        return parts.runtimes.with_runtime(self._target(runtime, name), look, listener)

    def forward(self, port: int, *, runtime: str = "default") -> Forward:
        """Serve a port of a running runtime on a loopback port here, until the manager closes."""
        return self._parts.streams.forward(check_name("runtime", runtime), port)

    def stop_forwarding(self, port: int, *, runtime: str = "default") -> bool:
        """False if that port was not being served."""
        return self._parts.streams.stop_forwarding(runtime, port)

    def shell(
        self,
        command: Sequence[str] = (),
        *,
        terminal: str = "",
        size: tuple[int, int] = (80, 24),
        project: str | None = None,
        runtime: str = "default",
        listener: Listener = ignore,
    ) -> Stream:
        """Start a command, or else bash, in the workspace on a running runtime.

        With `terminal`, such as "xterm", it gets a terminal of that type. Otherwise it gets pipes.
        """
        if isinstance(command, str) or any("\0" in word for word in command):
            raise InvalidRequestError("A command is a list of words, such as ['ls', '-l'].")
        streams = self._for_work(listener).streams
        return streams.shell(self._target(runtime, project), command, terminal, size, listener)

    def project_for(self, path: StrPath) -> str:
        """The project of a notebook or a folder: the one that is set, or else one of its name."""
        configured = self._project(None)
        return configured if self._is_set("project") else project_named_after(local_path(path))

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
        listener: Listener = ignore,
    ) -> Job:
        """Start code in the project's kernel as a job, which needs no client."""
        parts = self._for_work(listener)
        target = self._target(runtime, project, hardware, True, kernel=True, wait=wait)
        work = Work(
            self,
            parts.ledger,
            target,
            timeout,
            stop,
            source,
            secrets,
            inputs,
            (),
            caller,
            in_content,
            fetch,
        )
        parts.visitors.arrive(work, listener)
        return job_logs.describe(parts.ledger, parts.job_starts.start(code, work, None, listener))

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

        A followed job whose runtime is reclaimed starts over on a new one, `retries` times at most.
        A notebook takes `parameters`, works in /content, and is written to `output` at its end.
        After a failure, `stop` waits `grace` seconds for another try.
        """
        if retries < 0 or (retries and not follow):
            raise InvalidRequestError(
                "Retries need a job that is followed, and a count of 0 or more."
            )
        parts = self._for_work(listener)
        path = local_path(script)
        PrivateFiles(self).refuse(path)
        task: Script | NotebookJob
        if is_notebook(path):
            if arguments:
                raise InvalidRequestError(remedy("A notebook takes {} instead.", parameters=None))
            task = NotebookJob(path, parameters or {}, local_path(output) if output else None)
            if task.local_cells:
                text = f"A job leaves out its {format_count(task.local_cells, 'local cell')}."
                listener(warning("local_cells", text))
            project, caller = project or self.project_for(path), Caller(path.parent, path.name)
        elif parameters or output:
            raise InvalidRequestError("Only a notebook has parameters and an executed copy.")
        else:
            task = Script(path, arguments, checkpoint_seconds)
        target = self._target(runtime, project, hardware, start, wait=wait)
        work = Work(
            self,
            parts.ledger,
            target,
            timeout,
            stop,
            source,
            secrets,
            None,
            (),
            caller,
            in_content or is_notebook(path),
            fetch,
        )
        check_positive("The grace", grace or None)
        work.grace, work.retries = grace, retries
        parts.visitors.arrive(work, listener)
        row = parts.job_starts.start(task, work, request_id, listener)
        if follow:
            row = parts.job_starts.follow_and_retry(row, task, work, retries, listener)
        return job_logs.describe(parts.ledger, row)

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
        caller: Caller | None = None,
        listener: Listener = ignore,
    ) -> Sweep:
        """Run a script or a notebook for each combination in `grid`, each within `timeout`.

        Trials of the same code that have finished are not run again, unless `again`.
        """
        parts, path = self._for_work(listener), local_path(script)
        PrivateFiles(self).refuse(path)
        if is_notebook(path):
            project = project or self.project_for(path)
        target = self._target(runtime, project, hardware, start, wait=wait)
        work = Work(
            self,
            parts.ledger,
            target,
            timeout,
            stop,
            source,
            secrets,
            None,
            (),
            caller,
            is_notebook(path),
        )
        trials = Grid(path, grid, arguments, work.source)
        parts.visitors.arrive(work, listener)
        return parts.sweeps.run(trials, work, parallel, runtimes, again, follow, listener)

    def start_compute(
        self,
        code: str,
        hardware: Hardware | str = "cpu",
        *,
        timeout: float = 120,
        request_id: str | None = None,
    ) -> Job:
        """Queue code for a runtime of its own, which saves nothing and is then released."""
        parts = self._for_work(ignore)
        row = parts.compute.start(code, as_hardware(hardware), timeout, request_id)
        return job_logs.describe(parts.ledger, row)

    def jobs(self, *, cells: bool = False, listener: Listener = ignore) -> tuple[Job, ...]:
        """Active and recent jobs, newest first. `cells` adds those that had a `caller`."""
        parts = self._for_rescue(listener)
        return tuple(
            job_logs.describe(parts.ledger, parts.jobs.peek(r))
            for r in parts.jobs.recent(cells=cells)
        )

    def job(self, id: str, *, follow: bool = False, listener: Listener = ignore) -> Job:
        """How a job stands. `follow` shows the log that no follower has shown, until its end."""
        parts = self._for_rescue(listener)
        look = parts.jobs.follow if follow else parts.jobs.refresh
        return job_logs.describe(parts.ledger, look(parts.jobs.find(id), listener))

    def wait(self, id: str, *, listener: Listener = ignore) -> Job:
        """Like `job` with `follow`, but it leaves the log for another follower to show."""
        parts = self._parts
        row = parts.jobs.follow(parts.jobs.find(id), listener, show=False)
        return job_logs.describe(parts.ledger, row)

    def known_job(self, id: str) -> Job:
        """A job as it was last seen. No runtime is asked, so this never waits for one."""
        return job_logs.describe(self._parts.ledger, self._parts.jobs.find(id))

    def job_log(self, id: str, offset: int | None = None) -> LogPage:
        """Up to 64 KiB of the log that has arrived here: from byte `offset`, or else its end."""
        return job_logs.page(
            job_logs.log_file(self._parts.ledger, self._parts.jobs.find(id).id), offset
        )

    def recover(self, *, listener: Listener = ignore) -> tuple[str, ...]:
        """Release what dead clients left empty. Returns the jobs that have a runtime to stop."""
        self.status()
        self._parts.machines.release_unclaimed(listener)
        return tuple(row.id for row in self._parts.jobs.recent() if row.stop_after)

    def cancel(self, id: str, *, listener: Listener = ignore) -> Job | None:
        """End a job and its children, or a stuck cell, for which it returns `None`."""
        parts = self._for_rescue(listener)
        row = parts.jobs.cancel(id, listener)
        return job_logs.describe(parts.ledger, row) if row else None

    def save(
        self, message: str = "", *, runtime: str = "default", listener: Listener = ignore
    ) -> tuple[Checkpoint, ...]:
        """Make a durable checkpoint of every project on a runtime."""
        stopping = self._for_rescue(listener).stopping
        return stopping.save(check_name("runtime", runtime), message, listener)

    def stop(
        self, *, runtime: str = "default", discard: bool = False, listener: Listener = ignore
    ) -> StopResult:
        """Save, release, and look for proof. A failed save raises, and leaves the runtime up."""
        parts, name = self._for_rescue(listener), check_name("runtime", runtime)
        deed = f"{'discarded' if discard else 'saved and stopped'} runtime {name!r}"
        with parts.visitors.affected_by(deed, name, None, listener):
            return parts.stopping.stop(name, discard, listener)

    def leave(self, *, runtime: str = "default") -> None:
        """Have the runtime save and release itself when its work ends, unless others use it."""
        self._parts.stopping.leave(check_name("runtime", runtime))

    def checkpoints(
        self,
        *,
        project: str | None = None,
        runtime: str = "default",
        verify: bool = False,
        prune: bool = False,
        store: StrPath | None = None,
        listener: Listener = ignore,
    ) -> History:
        """List a project's checkpoints. `verify` reads them back, and `prune` thins them.

        With `store`, a folder's path, that store is read and no runtime is involved.
        """
        if store is not None:
            return FolderProject(self, os.fspath(store), project).history(verify, prune, listener)
        restoring = self._for_rescue(listener, "store").restoring
        name = check_name("runtime", runtime)
        return restoring.history(name, self._project(project), verify, prune, listener)

    def restore(
        self,
        snapshot: str = "latest",
        *,
        project: str | None = None,
        runtime: str = "default",
        to: StrPath | None = None,
        replace: bool = False,
        start: bool = True,
        store: StrPath | None = None,
        listener: Listener = ignore,
    ) -> WorkspaceResult:
        """Restore into an empty workspace, or a local folder. `replace` saves, then rolls back."""
        if store is not None:
            if to is None:
                step = remedy("Name a folder with {}.", to=None)
                raise InvalidRequestError(remedy("{} restores to this computer.", store=None), step)
            return self.restore_folder(to, store, snapshot, project=project, listener=listener)
        parts = self._for_work(listener) if to is None else self._for_rescue(listener, "store")
        restoring, name = parts.restoring, self._project(project)
        target = self._target(runtime, name, start=start)
        if to is None:
            deed = f"restored project {name!r} to checkpoint {snapshot}"
            with parts.visitors.affected_by(deed, runtime, name, listener):
                return restoring.restore(target, name, snapshot, replace, listener)
        if replace:
            raise InvalidRequestError(
                remedy("{} rolls back a workspace.", replace=True),
                remedy("Give {} an empty folder.", to=None),
            )
        return restoring.export(runtime, name, snapshot, local_path(to), listener)

    def projects(self, *, listener: Listener = ignore) -> ProjectList:
        """The projects in the store, or with no way to read it, those that the ledger knows."""
        return self._for_rescue(listener, "store").catalogue.projects(listener)

    def copy_project(
        self, source: str, name: str, *, at: str = "latest", listener: Listener = ignore
    ) -> Checkpoint:
        """Start a new project from a checkpoint of another, with its session."""
        names = check_name("project", source), check_name("project", name)
        return self._for_work(listener).catalogue.copy(*names, at, listener)

    def remove_project(self, name: str, *, listener: Listener = ignore) -> Removal:
        """Delete every checkpoint of a project that no runtime has. It does not ask."""
        return self._for_work(listener).catalogue.remove(check_name("project", name), listener)

    def import_projects(
        self, folder: StrPath, *, project: str | None = None, listener: Listener = ignore
    ) -> Imported:
        """Make checkpoints of the older colab-persist's archives. `project` renames one."""
        name = project and check_name("project", project)
        return self._for_work(listener).catalogue.import_archives(
            local_path(folder), name, listener
        )

    def put(
        self,
        local: StrPath,
        remote: str | None = None,
        *,
        project: str | None = None,
        runtime: str = "default",
        overwrite: Overwrite = "older",
        listener: Listener = ignore,
    ) -> TransferResult:
        """Copy a file or folder into a running runtime's workspace. A glob goes into `remote`."""
        if files.is_glob(str(local)) and not local_path(local).exists():
            into_folder = f"{remote or '.'}/"
            results = [
                self.put(
                    path,
                    into_folder + os.path.basename(path),
                    overwrite=overwrite,
                    listener=listener,
                    project=project,
                    runtime=runtime,
                )
                for path in sorted(glob.glob(os.path.expanduser(local), recursive=True))
            ]
            if results:
                return files.total(results)
        parts, path, private = self._for_work(listener), local_path(local), PrivateFiles(self)
        private.refuse(path)
        if not path.exists():
            raise InvalidRequestError(f"There is nothing at {path}. Give a file or a folder.")
        there = workspace_path(Path(os.path.abspath(local)).name if remote is None else remote)
        into = names_folder(remote)
        return _copy(
            parts,
            self._target(runtime, project),
            listener,
            lambda by: files.put(by, path, private, there, into, overwrite, listener),
        )

    def get(
        self,
        remote: str,
        local: StrPath | None = None,
        *,
        project: str | None = None,
        runtime: str = "default",
        overwrite: Overwrite = "older",
        at: str | None = None,
        listener: Listener = ignore,
    ) -> TransferResult:
        """Copy a file, a folder or what a glob matches out of the workspace.

        It reads checkpoint `at`, or with no runtime up, the newest one.
        """
        there = workspace_path(remote)

        def copy(source: FileSource) -> TransferResult:
            is_pattern = files.is_glob(there) and not source.scan(there).entries
            name = "" if is_pattern else there.rpartition("/")[2]
            path = local_path(name if local is None else local)
            return files.get(source, there, path, names_folder(local), overwrite, listener)

        reading, name = self._for_rescue(listener).reading, check_name("runtime", runtime)
        return reading.files(name, self._project(project), at, copy, listener)

    def files(
        self,
        path: str = "",
        *,
        project: str | None = None,
        runtime: str = "default",
        at: str | None = None,
        listener: Listener = ignore,
    ) -> FileListing:
        """List a folder, or what a glob matches, wherever `get` would read it."""
        parts, name = self._for_rescue(listener), check_name("runtime", runtime)
        return list_files(
            parts.ledger,
            parts.reading,
            name,
            self._project(project),
            workspace_path(path),
            at,
            listener,
        )

    def upload_dataset(
        self,
        manifest: StrPath,
        folder: StrPath,
        name: str | None = None,
        *,
        listener: Listener = ignore,
    ) -> str:
        """Upload shards for the drive-api store. Returns the `dataset_root` that reads them."""
        access, private = self._for_work(listener).stores.drive_access, PrivateFiles(self)
        loaded = datasets.load_manifest(Path(manifest))
        for shard in loaded.shards:
            private.refuse(Path(folder).expanduser() / shard.path)
        return datasets.upload_dataset(loaded, Path(folder), access, name, listener)

    def doctor(
        self,
        *,
        live: bool = False,
        unwatched: float | None = None,
        redact: bool = False,
        listener: Listener = ignore,
    ) -> tuple[Check, ...]:
        """Check the set-up. Only `live` spends anything: it tries it all on a CPU runtime.

        It leaves a job there alone for `unwatched` minutes. `redact`, like `live`, takes out what
        tells of the person.
        """
        check_positive("The time to leave a job unwatched", unwatched)
        if unwatched and not live:
            step = remedy("so it goes with {}.", live=True)
            raise InvalidRequestError(remedy("{} rents a runtime,", unwatched=None), step)
        checks = list(examine(self))
        if live and all(check.outcome != "failed" for check in checks):
            checks += LiveCheck(self, listener).run(unwatched)
        clean = redactor(self) if live or redact else str
        return tuple(replace(check, detail=clean(check.detail)) for check in checks)

    def logs(self) -> dict[str, str]:
        """The ends of this computer's log and its runtimes', with nothing private, by title."""
        return gather_logs(self)

    def status(self, *, project: str | None = None, listener: Listener = ignore) -> Status:
        """Our runtimes and jobs. It also finishes any release that a crash left open."""
        overview = self._parts.overview
        name = check_name("project", self.project if project is None else project)
        status = overview.status(name, listener)
        return replace(
            status,
            warnings=(
                *status.warnings,
                *self._strays,
                *self._fault_warnings(),
                *self._parts.budget.warnings(),
            ),
        )

    def glance(self, earlier: Status, *, project: str | None = None) -> Status:
        """Bring a status up to date from the runtimes' reports. It is cheap enough to poll."""
        return self._parts.overview.glance(earlier, self.project if project is None else project)

    def sessions(self, *, listener: Listener = ignore) -> tuple[Session, ...]:
        """All the account's machines, ours or not."""
        return self._for_rescue(listener).overview.sessions(listener)

    def usage(self) -> Usage:
        return self._parts.machines.provider.usage()

    def spending(self, seconds: float = 7 * 86400) -> Spending:
        """Time and units over the last `seconds`, by day, project and hardware."""
        check_positive("The time to look back", seconds)
        parts, since = self._parts, max(time.time() - seconds, 86400)
        for allocation in parts.ledger.allocations(LIVE):  # One that has gone must not count on.
            with logged(ColabPersistError):
                parts.machines.locate(allocation)
        rows = tally(parts.ledger, since, parts.machines.provider.bills)
        return Spending(since, rows, parts.budget.spent(), self.budget_units)

    def sign_in(self) -> SignIn:
        """Whether credentials exist, and whether Google accepts them."""
        return self._parts.machines.provider.sign_in()

    def login(
        self,
        *,
        show: Callable[[str], None],
        ask: Callable[[str], str],
        client_file: StrPath | None = None,
    ) -> None:
        """Run Google's own sign-in. `show` gets its lines, and `ask` its prompt for a code."""
        from colab_persist_ext.providers.colab.login import login

        file = local_path(client_file) if client_file else None
        login(self._parts.ledger.home, show=show, ask=ask, client_file=file)

    def close(self) -> None:
        """Disconnect. Runtimes stay up, and release themselves when idle."""
        with self._wiring:
            if self._current:
                self._current.close()
                self._current = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _edit_setup(
        self, target: Target, cell: SetupCell | None, remove: bool, listener: Listener
    ) -> tuple[SetupCell, ...]:
        parts = self._for_work(listener)

        def edit(running: Runtime) -> tuple[SetupCell, ...]:
            assert target.project is not None
            parts.workspaces.prepare(running, target.project, listener)
            return running.control.call(calls.EditSetup(target.project, cell, remove))

        return parts.runtimes.with_runtime(target, edit, listener)

    def _for_work(self, listener: Listener) -> Parts:
        """For a call that starts something, which needs every setting to be right."""
        with self._wiring:
            self._require()
        return self._for_rescue(listener)

    def _for_rescue(self, listener: Listener, *needed: str) -> Parts:
        """For a call that saves, fetches, looks or stops, which needs few settings to be right."""
        with self._wiring:
            self._require(*LOCATING, *needed)
            warnings = [*self._strays, *self._fault_warnings()]
            if listener is not ignore:
                self._strays = []  # They block nothing, so once is enough.
        for text in warnings:
            listener(warning("bad_setting", text))
        return self._parts

    def _fault_warnings(self) -> list[str]:
        with self._wiring:
            return [
                f"{fault} No new work starts until it is right."
                for fault in self._faults().values()
            ]

    @property
    def _parts(self) -> Parts:
        with self._wiring:
            self._require(*LOCATING)
            wanted = self.provider, self._provider_options
            if self._current is None or self._current.made_for != wanted:
                self.close()
                self._current = Parts(self)
            return self._current

    def _target(
        self,
        runtime: str,
        project: str | None,
        hardware: Hardware | str | None = None,
        start: bool = False,
        kernel: bool = False,
        wait: float = 0,
    ) -> Target:
        check_positive("The time to wait", wait or None)
        wanted = None if hardware is None else as_hardware(hardware)
        return Target(
            check_name("runtime", runtime), self._project(project), wanted, start, kernel, wait=wait
        )


def _copy(
    parts: Parts, target: Target, listener: Listener, copy: Callable[[FileTransfer], TransferResult]
) -> TransferResult:
    def attempt(running: Runtime) -> TransferResult:
        assert target.project is not None
        parts.workspaces.prepare(running, target.project, listener)
        with FileTransfer(running, target.project, parts.ledger.client) as transfer:
            return copy(transfer)

    return parts.runtimes.with_runtime(target, attempt, listener)
