"""Runs cells in a project's kernel, each with the supervisor's leave and at most once."""

import asyncio
import functools
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import FrameType
from typing import Any

from IPython.utils.capture import capture_output

from colab_persist_ext.base import logs
from colab_persist_ext.errors import ColabPersistError
from colab_persist_ext.protocol import calls, envelopes, layout, wire
from colab_persist_ext.protocol.records import (
    VARIABLES_QUERY,
    CellOutcome,
    CellRequest,
    Variables,
    label_of,
)
from colab_persist_ext.protocol.wire import Failure
from colab_persist_ext.vm.agent.cell_text import CellText
from colab_persist_ext.vm.agent.colab_calls import ColabCalls
from colab_persist_ext.vm.agent.colab_requests import ColabRequests
from colab_persist_ext.vm.agent.commands import surround_commands
from colab_persist_ext.vm.agent.descriptors import Descriptors
from colab_persist_ext.vm.agent.environment import KernelEnvironment
from colab_persist_ext.vm.agent.forks import keep_sockets_from_forks
from colab_persist_ext.vm.agent.installs import InstallWatch
from colab_persist_ext.vm.agent.inventory import describe_variables
from colab_persist_ext.vm.agent.module_values import ImportWatch
from colab_persist_ext.vm.agent.namespace import Namespace
from colab_persist_ext.vm.agent.pages import GradioWatch
from colab_persist_ext.vm.agent.session import KernelSession
from colab_persist_ext.vm.agent.shared_drive import SharedDrive
from colab_persist_ext.vm.agent.tap import OutputTap
from colab_persist_ext.vm.agent.timed import TimedCaptures
from colab_persist_ext.vm.kernels import WAKE_SIGNAL, own_address
from colab_persist_ext.vm.link import Link
from colab_persist_ext.vm.loops import runs
from colab_persist_ext.vm.loops.before import VariablesBefore
from colab_persist_ext.vm.loops.imports import HAS_RETRIES, hook_libraries
from colab_persist_ext.vm.reduction import explain


class Agent:
    """Stands between a kernel and the cells that it is sent."""

    def __init__(self, shell: Any, project: str) -> None:
        self._shell = shell
        self._kernel = shell.kernel
        self._project = project
        self._layout = layout.current()
        self._link = Link(self._layout)
        self._secrets = logs.hidden
        self._requests = ColabRequests(self._kernel)
        self._tap = OutputTap(self._kernel, self._secrets, self._requests.answer)
        self._descriptors = Descriptors(sys.stdout, sys.stderr, self._kernel.log)
        self._installs = InstallWatch(self._layout, project)
        self._interrupts = _Interrupts()
        self._streams = {"stdout": sys.stdout, "stderr": sys.stderr}
        self._environment = KernelEnvironment(self._layout, project, shell.user_ns)
        self._text = CellText(shell, self._layout, project)
        self._colab = ColabCalls(self._layout, project, Link(self._layout))
        session = KernelSession(shell, self._layout, project, lambda: self._environment.given)
        self._namespace = Namespace(shell, self._layout, project, session)
        self._before = VariablesBefore(shell, self._layout, project)
        self._timed = TimedCaptures(self._layout, project, self._namespace, self._before.are_held)
        self._shared_environment: dict[str, str] = {}
        self.has_run_setup = False
        self.awaits_variables = True

    def register(self) -> None:
        """Tell the supervisor of this kernel, and learn whether there are variables to wait for."""
        request = calls.RegisterKernel(self._project, own_address(), self.awaits_variables)
        ticket = self._link.call(request)
        self._environment.enter(ticket.view)
        self.awaits_variables = ticket.awaits_variables

    def take_secrets(self, secrets: dict[str, str]) -> None:
        self._secrets.add(secrets.values())
        self._colab.secrets |= secrets
        self._environment.give(secrets)

    def run_setup(self, code: str) -> str | None:
        self.has_run_setup, self._shell.user_ns["_exit_code"] = True, 0
        self._installs.notice(code)
        with capture_output() as printed:
            result = self._shell.run_cell(self._text.prepare(code), silent=True)
        self._installs.take_warnings()
        if error := result.error_before_exec or result.error_in_exec:
            return explain(error)
        if status := self._shell.user_ns.get("_exit_code"):
            last = (printed.stdout + printed.stderr).strip().rpartition("\n")[2][-200:]
            return f"its last command ended with code {status}: {last}".strip(": ")
        return None

    def save_variables(self, secrets: tuple[str, ...]) -> Variables:
        self._secrets.add(secrets)
        self._environment.return_to_drive()
        with self._timed.held_off():
            return self._namespace.save()

    def load_variables(
        self, again: bool, seconds: float, refused: dict[str, str]
    ) -> Variables | None:
        """`None` if they are here already, unless a rollback wants them `again`."""
        self.register()
        if not (again or self.awaits_variables):
            return None
        load = self._namespace.load if self.awaits_variables else self._namespace.roll_back
        with self._timed.held_off():
            variables = load(seconds, refused)
        self._environment.note_directory()
        self._share_environment()
        self.awaits_variables = False
        self.register()
        return variables

    def install(self) -> None:
        execute, ask = self._kernel.do_execute, self._kernel.getpass
        inspect = self._kernel.do_inspect

        def do_inspect(code: str, *args: Any, **kwargs: Any) -> Any:
            if code != VARIABLES_QUERY:
                return inspect(code, *args, **kwargs)
            return {"status": "ok", "variables": wire.encode(describe_variables(self._shell))}

        @functools.wraps(execute)
        async def do_execute(code: str, *args: Any, **kwargs: Any) -> Any:
            if (cell := envelopes.cell_in(code)) is None:
                return await execute(code, *args, **kwargs)
            # The request is silent, or the kernel would echo it, with its inputs and secrets.
            request = self._kernel.get_parent("shell")
            options = {"store_history": True, "allow_stdin": request["content"]["allow_stdin"]}
            answer = await self._supervise(
                cell, lambda: execute(self._text.prepare(cell.code, cell.number), False, **options)
            )
            content = envelopes.display_of(envelopes.ANSWER, answer)
            self._kernel.session.send(self._kernel.iopub_socket, "display_data", content, request)
            return {"status": "ok", "execution_count": self._kernel.execution_count}

        @functools.wraps(ask)
        def getpass(*args: Any, **kwargs: Any) -> str:
            answer: str = ask(*args, **kwargs)
            self._secrets.add([answer])
            self._link.call(calls.AddSecrets((answer,)))
            return answer

        self._kernel.do_execute, self._kernel.getpass = do_execute, getpass
        self._kernel.do_inspect = do_inspect
        logs.attach(logs.LogFile(self._layout.log))
        keep_sockets_from_forks()
        self._tap.install()
        self._shell.ast_transformers.append(self._namespace.unloaded)
        surround_commands(
            self._shell, self._around_command, self._around_captured_command, self._installs.notice
        )
        SharedDrive(self._layout, self._project, self._environment, self._requests).install()
        self._colab.install()
        self._text.install()
        GradioWatch().install()
        self._shell.magics_manager.lazy_magics["tensorboard"] = "tensorboard"
        self._shell.Completer.use_jedi = False  # It takes seconds, and a cell may be running.
        ImportWatch(self._layout.content).install()
        # ipykernel cancels an `await` on SIGINT, but does not wake the event loop to do so. Once
        # the loop handles any one signal, every signal wakes it.
        asyncio.get_running_loop().add_signal_handler(WAKE_SIGNAL, lambda: None)
        hook_libraries()
        runs.followers.append(self._before.note_position)
        self._timed.install()

    async def _supervise(self, cell: CellRequest, execute: Any) -> dict[str, Any]:
        self._interrupts.defer()
        try:
            ticket = self._link.call(
                calls.BeginCell(replace(cell, code="", small_inputs={}, label=label_of(cell.code)))
            )
        except ColabPersistError as refusal:
            return {"error": Failure.of(refusal)}
        self._secrets.add(ticket.secrets)
        self._requests.has_client = not (ticket.is_job or cell.is_unattended)
        self._colab.begin(cell)
        self._tap.begin(self._layout.journals / cell.id)
        try:
            self._installs.look()
            if warning := self._environment.return_to_drive():
                print(warning, file=sys.stderr)
            self._environment.enter(ticket.view, cell.starts_over)
            self.take_secrets(cell.secrets)
            retries = "1" if cell.has_retries else ""
            self._environment.give({"COLAB_RUN_ID": cell.job or cell.id, HAS_RETRIES: retries})
            self._installs.notice(cell.code)
            outcome = await self._run(cell, execute)
        except KeyboardInterrupt:
            outcome = CellOutcome("error", "KeyboardInterrupt")
        except Exception as error:
            outcome = CellOutcome("error", failure=Failure.of(error))
        except BaseException as error:  # Such as SystemExit from an input that is being loaded.
            outcome = CellOutcome("error", type(error).__name__, str(error))
        self._environment.note_directory()
        self._share_environment()
        self._namespace.unloaded.current()
        self._flush_streams()
        warnings = (*outcome.warnings, *self._installs.take_warnings())
        # After the reply has gone out.
        asyncio.get_running_loop().call_later(0.01, self._timed.after_cell)
        outcome = replace(
            outcome,
            journal_size=self._tap.end(),
            warnings=warnings,
            has_downloads=self._colab.has_downloads,
            remedies=self._colab.remedies_for(outcome.ename),
        )
        masked = self._secrets.mask(replace(outcome, outputs={}))
        ending = calls.EndCell(cell.id, replace(masked, outputs=outcome.outputs))
        return {"result": self._link.call(ending)}

    async def _run(self, cell: CellRequest, execute: Any) -> CellOutcome:
        try:
            self._interrupts.allow()
            self._before.begin(cell, self._timed.catch_up)
            self._namespace.receive(cell)
            began = time.monotonic()
            with self._timed.during_cell(cell.job):
                reply = await execute()
            warnings = self._namespace.warn_of_size(time.monotonic() - began)
            if reply["status"] != "ok":
                return CellOutcome(
                    "error", reply["ename"], reply["evalue"], reply["traceback"], warnings=warnings
                )
            pages = [item["data"] for item in reply["payload"] if item["source"] == "page"]
            outputs = self._namespace.send(cell)
            return CellOutcome("ok", outputs=outputs, pages=tuple(pages), warnings=warnings)
        finally:
            self._interrupts.defer()

    @contextmanager
    def _around_command(self) -> Iterator[None]:
        self._installs.look()
        self._timed.safe_points.is_in_command = True
        try:
            yield
        finally:
            self._timed.safe_points.is_in_command = False
        self._installs.look()

    @contextmanager
    def _around_captured_command(self) -> Iterator[None]:
        with self._around_command(), self._tap.tags.hiding():
            yield

    def _share_environment(self) -> None:
        """A shell gets what the cells have set."""
        own = "COLAB_RUN_ID", HAS_RETRIES
        now = {name: value for name, value in os.environ.items() if name not in own}
        if now != self._shared_environment:
            self._link.call(calls.NoteEnvironment(self._project, now))
            self._shared_environment = now

    def _flush_streams(self) -> None:
        """ipykernel never replies if a flush fails, so a stream that the cell broke must go."""
        self._descriptors.drain()
        for name, own in self._streams.items():
            try:
                if (stream := getattr(sys, name)) is not own:
                    stream.flush()
            except Exception:
                setattr(sys, name, own)
            own.flush()


class _Interrupts:
    """An interrupt is meant for the user's code, and must not cut our bookkeeping short."""

    def __init__(self) -> None:
        self._pending = False

    def defer(self) -> None:
        self._pending = False
        signal.signal(signal.SIGINT, self._note)

    def allow(self) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if self._pending:
            raise KeyboardInterrupt

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._pending = True
