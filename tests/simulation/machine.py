"""A machine with a real supervisor. Its Jupyter server and its kernels are calls in this process.

A cell is Python that gets `workspace`, a path, and `clock` and `machine`. It prints nothing.
"""

import ast
import itertools
import json
import math
import mmap
import os
import sys
import threading
from contextlib import contextmanager, suppress
from dataclasses import replace
from types import SimpleNamespace

from colab_persist_ext.base.processes import ProcessId
from colab_persist_ext.jupyter.channel import Break, Inbox
from colab_persist_ext.jupyter.messages import Message
from colab_persist_ext.protocol import blobs, calls, envelopes, wire
from colab_persist_ext.protocol.layout import Layout
from colab_persist_ext.protocol.records import (
    Attachment,
    CellOutcome,
    KernelAddress,
    Variables,
    Welcome,
    label_of,
)
from colab_persist_ext.protocol.terms import Terms
from colab_persist_ext.vm import values
from colab_persist_ext.vm.supervisor.service import Supervisor
from tests.simulation.clock import CodesClock


def _is_call_of_entry(node):
    return isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "call"


_PARSING = threading.Lock()  # On Python 3.11, two threads that parse at once can fail.


class SimulatedMachine:
    def __init__(self, root, hardware, clock):
        self.root, self.hardware, self.clock = root, hardware, clock
        self.layout = Layout(root / "content")
        self.layout.content.mkdir(parents=True)
        self.supervisor = None
        self.kernels = {}
        self.mount_drive = None  # Set where there is a Drive.
        self.fate = None
        self.born_at, self.ended_at = clock.time(), None
        self._numbers = itertools.count()

    @property
    def chores(self):
        """Each with the seconds between its runs."""
        return dict(self.supervisor._chores._intervals) if self.supervisor else {}

    @property
    def jobs(self):
        return self.supervisor._reporter._jobs._jobs if self.supervisor else {}

    def run_timer(self):
        """One round of timed saves, for each project that no other thread has locked."""
        timer = self.supervisor._reporter._timer
        timer.tick()
        for project, schedule in sorted(timer._schedules.items(), key=lambda item: item[0].name):
            schedule.began_at = schedule.due = -math.inf
            timer._look_after(project, schedule)

    def capture(self, project):
        """As a kernel saves its variables for a timed checkpoint."""
        saved = self.kernels[project].call(calls.SaveNamespace(()))
        self.ask(calls.NoteCapture(project, replace(saved, saved_at=self.clock.time()), None))

    def end(self, fate):
        if not self.fate:
            self.fate, self.ended_at = fate, self.clock.time()
            if self.supervisor:  # The threads of its jobs live on, and must not reach the store.
                self.supervisor._storage.keeps = False
                self.supervisor._news._outbox = None  # Nor anyone's phone.

    def restart_server(self):
        for kernel in self.kernels.values():
            kernel.kill()

    def run_script(self, run, program=()):
        """In place of the supervisor's own, which would start a process."""
        clock = CodesClock(self.clock, lambda: run.stopped or self.fate)
        given = {"workspace": run.project.folder, "clock": clock, "machine": self}
        given |= {"arguments": run.request.command[1:], "secrets": run.request.secrets}
        given["print"] = lambda text: run.log.write(f"{text}\n".encode())
        run.on_start()
        try:
            exec((run.project.folder / run.request.command[0]).read_text(), given)
        except KeyboardInterrupt:
            return 130, ""
        return 0, ""

    def ask(self, request):
        """As a kernel asks the supervisor, with everything crossing as JSON."""
        arguments = json.loads(wire.dumps(request))
        reply = wire.reply_to(lambda: self.supervisor.answer(request.wire_name, arguments))
        return request.read(json.loads(json.dumps(reply)))

    def answer(self, code, buffers):
        with _PARSING:
            tree = ast.parse(code)
        (call,) = (n for n in ast.walk(tree) if _is_call_of_entry(n))
        _, method, arguments = map(ast.literal_eval, call.args)
        router = wire.Router()
        router.add(calls.Boot, self._boot)
        router.add(calls.Relay, lambda **relayed: self.ask(calls.Operate(**relayed)))
        router.add(calls.Enlist, lambda: self.ask(calls.EnlistKeeper(self._address("keeper"))))
        router.add(calls.Attach, self._attach)
        router.add(calls.Mount, self.mount_drive)
        router.add(calls.PutBlob, lambda name, offset, length: self._put(name, offset, *buffers))
        return json.dumps(wire.reply_to(lambda: router.answer(method, json.loads(arguments))))

    def _boot(self, setup):
        self.layout.create()
        is_first = Terms.propose(self.layout.setup, setup)
        if self.supervisor is None:
            self.supervisor = Supervisor(self.layout, mmap.mmap(-1, 1 << 16))
            self.supervisor._installs._libraries_settled.set()
            self.supervisor._reporter._watchdog._unassign = lambda: self.end("self-released")
        greeting = vars(self.ask(calls.Hello()))
        return Welcome(**greeting, python=sys.version_info[:2], is_first=is_first)

    def _put(self, name, offset, data):
        with (self.layout.blobs / name).open("ab") as file:
            assert file.tell() == offset
            file.write(data)

    def _address(self, name):
        return KernelAddress(f"{self.root.name}/{name}", ProcessId.of(os.getpid()))

    def _attach(self, project, was_restarted, secrets):
        if was_restarted or not (project in self.kernels and self.kernels[project].is_alive):
            address = self._address(f"{project}/{next(self._numbers)}")
            self.kernels[project] = SimulatedKernel(self, project, address)
        return Attachment(needs_variables=self.kernels[project].register())


class SimulatedKernel:
    def __init__(self, machine, project, address):
        self._machine, self._project, self.address = machine, project, address
        clock = CodesClock(machine.clock, self._must_stop)
        given = {"workspace": machine.layout.workspace(project), "clock": clock, "machine": machine}
        self._shell = SimpleNamespace(user_ns=dict(given), user_ns_hidden=given | {"secrets": {}})
        self.variables = self._shell.user_ns
        self.variables["secrets"] = self._shell.user_ns_hidden["secrets"]
        self._folder = machine.layout.variables(project)
        self.cell = self._ending = None
        self._busy = threading.Lock()
        self.is_blank = self.is_alive = True

    def register(self):
        ticket = self._machine.ask(calls.RegisterKernel(self._project, self.address, self.is_blank))
        self.is_blank = ticket.awaits_variables
        return self.is_blank

    def call(self, request):
        if isinstance(request, calls.SaveNamespace):
            limits = {"max_bytes": None, "secrets": request.secrets}
            return Variables(**vars(values.save_namespace(self._shell, self._folder, **limits)))
        report, self.is_blank = values.load_namespace(self._shell, self._folder), False
        self.register()
        return Variables(**vars(report))

    def run_cell(self, cell, waiting=lambda: None):
        def run():
            self._machine.ask(calls.BeginCell(replace(cell, code="", label=label_of(cell.code))))
            self.cell, self._ending = cell, None
            self.variables["secrets"].update(cell.secrets)
            waiting()
            try:
                exec(cell.code, self.variables)
                outputs = {name: blobs.wrap(name, b"never unpacked")[0] for name in cell.outputs}
                outcome = CellOutcome("ok", outputs=outputs)
            except (Exception, KeyboardInterrupt) as error:
                outcome = CellOutcome("error", type(error).__name__, str(error))
            return self._end(outcome) if self.is_alive else None

        job = self._machine.jobs.get(cell.id)
        queue = CodesClock(
            self._machine.clock, lambda: self._machine.fate or (job and job.run.stopped)
        )
        while not self._busy.acquire(blocking=False):  # A kernel runs one cell at a time.
            with suppress(KeyboardInterrupt):
                queue.sleep(100)
            waiting()
        try:
            reply = self.is_alive and not self._machine.fate and wire.reply_to(run)
        finally:
            self._busy.release()
        return json.dumps(reply) if reply and self.is_alive else ""

    def interrupt(self):
        """The cell ends here and now, since its own code may be further up this very stack."""
        if self.cell:
            self._end(CellOutcome("error", "KeyboardInterrupt"))

    def kill(self):
        self.is_alive = False

    def _end(self, outcome):
        self._ending = self._ending or self._machine.ask(calls.EndCell(self.cell.id, outcome))
        return self._ending

    def _must_stop(self):
        job = self._machine.jobs.get(self.cell.id)
        return self._ending or self._machine.fate or not self.is_alive or (job and job.run.stopped)


class SimulatedServer:
    """In place of `JupyterServer`."""

    def __init__(self, access, abilities, world):
        self.access, self.abilities, self.world = access, abilities, world
        abilities.note("raw_files", True)

    @property
    def machine(self):
        machine = self.world.machines[self.access.current().endpoint]
        if machine.fate:
            self.access.renew()  # It raises the loss.
        return machine

    @property
    def clock(self):
        return self.machine.clock.time()

    def file_sizes(self, folder):
        return {path.name: path.stat().st_size for path in (self.machine.root / folder).iterdir()}

    def upload(self, path, data):
        (self.machine.root / path).write_bytes(data)

    def read(self, path, patience=None):
        return (self.machine.root / path).read_bytes()

    def close(self):
        pass


class SimulatedChannel:
    """In place of `KernelChannel`."""

    moved_at, is_retired = 0, False

    def __init__(self, server, path, on_stray):
        self._server = server

    def connect(self):
        self._machine = self._server.machine

    def start_for(self, work, diagnose=None):
        return work()

    @contextmanager
    def request(self, message):
        inbox = Inbox()
        try:
            reply = self._server.world.send(lambda: self._deliver(message))
        except ConnectionError:
            reply = None
        if reply is not None and not self._machine.fate:
            if reply:
                inbox.put(Message("display_data", {"data": {envelopes.ANSWER: reply}}))
            inbox.put(Message("execute_reply", {"status": "ok"}))
            inbox.put(Message("status", {"execution_state": "idle"}))
        else:
            inbox.put(Break.DROPPED)
        yield inbox

    def close(self):
        pass

    restart = keep_ready = close

    def is_kernel_idle(self):
        return False  # A request is delivered at once, or its line breaks.

    def _deliver(self, message):
        """The answer's JSON, which is empty if the kernel gave none. `None` if the line broke."""
        if (machine := self._machine).fate:
            return None
        if not (cell := envelopes.cell_in(code := message.content["code"])):
            return machine.answer(code, message.buffers)
        if (kernel := machine.kernels[cell.project]).is_alive:
            return kernel.run_cell(cell) or None
        return ""  # A new kernel, which has no agent.
