"""A machine with a real supervisor. Its Jupyter server and its kernels are calls in this process.

A cell is Python that gets `workspace`, a path, and `clock`. It prints nothing.
"""

import ast
import json
import mmap
import os
import sys
from contextlib import contextmanager
from types import SimpleNamespace

from colab_persist_ext.jupyter.channel import Break, Inbox
from colab_persist_ext.jupyter.messages import Message
from colab_persist_ext.processes import ProcessId
from colab_persist_ext.protocol import calls, wire
from colab_persist_ext.protocol.layout import Layout
from colab_persist_ext.protocol.records import (
    CELL_KEY,
    Attachment,
    CellOutcome,
    CellRequest,
    KernelAddress,
    Variables,
    Welcome,
)
from colab_persist_ext.vm import values
from colab_persist_ext.vm.supervisor.service import Supervisor
from colab_persist_ext.vm.supervisor.watchdog import Watchdog
from colab_persist_ext.vm.terms import Terms


class SimulatedMachine:
    def __init__(self, root, hardware, clock):
        self.root, self.hardware, self.clock = root, hardware, clock
        self.layout = Layout(root / "content")
        self.layout.content.mkdir(parents=True)
        self.supervisor = None
        self.kernels = {}
        self.fate = None

    def ask(self, request):
        """As a kernel asks the supervisor, with everything crossing as JSON."""
        arguments = json.loads(wire.dumps(request))
        reply = wire.reply_to(lambda: self.supervisor.answer(request.wire_name, arguments))
        return request.read(json.loads(json.dumps(reply)))

    def answer(self, expression):
        _, method, arguments = map(ast.literal_eval, ast.parse(expression).body[0].value.args)
        router = wire.Router()
        router.add(calls.Boot, self._boot)
        router.add(calls.Relay, lambda **relayed: self.ask(calls.Operate(**relayed)))
        router.add(calls.Enlist, lambda: self.ask(calls.EnlistKeeper(self._address("keeper"))))
        router.add(calls.Attach, self._attach)
        return json.dumps(wire.reply_to(lambda: router.answer(method, json.loads(arguments))))

    def _boot(self, setup):
        self.layout.create()
        is_first = Terms.propose(self.layout.setup, setup)
        if self.supervisor is None:
            self.supervisor = Supervisor(self.layout, mmap.mmap(-1, 1 << 16))
            self.supervisor._installs._libraries_settled.set()
            for chore in self.supervisor.chores:
                if isinstance(chore.__self__, Watchdog):
                    chore.__self__._unassign = lambda: setattr(self, "fate", "self-released")
        greeting = vars(self.ask(calls.Hello()))
        return Welcome(**greeting, python=sys.version_info[:2], is_first=is_first)

    def _address(self, name):
        return KernelAddress(f"{self.root.name}/{name}", ProcessId.of(os.getpid()))

    def _attach(self, project, was_restarted, secrets):
        if was_restarted or project not in self.kernels:
            self.kernels[project] = SimulatedKernel(self, project)
        return Attachment(needs_variables=self.kernels[project].register())


class SimulatedKernel:
    def __init__(self, machine, project):
        self._machine, self._project = machine, project
        given = {"workspace": machine.layout.workspace(project), "clock": machine.clock}
        self._shell = SimpleNamespace(user_ns=dict(given), user_ns_hidden=given)
        self._folder = machine.layout.variables(project)
        self._is_blank = True

    def register(self):
        address = self._machine._address(self._project)
        ticket = self._machine.ask(calls.RegisterKernel(self._project, address, self._is_blank))
        self._is_blank = ticket.awaits_variables
        return self._is_blank

    def call(self, request):
        if isinstance(request, calls.SaveNamespace):
            limits = {"max_bytes": None, "secrets": request.secrets}
            return Variables(**vars(values.save_namespace(self._shell, self._folder, **limits)))
        report, self._is_blank = values.load_namespace(self._shell, self._folder), False
        self.register()
        return Variables(**vars(report))

    def run_cell(self, cell):
        def run():
            self._machine.ask(calls.BeginCell(cell))
            try:
                exec(cell.code, self._shell.user_ns)
                outcome = CellOutcome("ok")
            except Exception as error:
                outcome = CellOutcome("error", type(error).__name__, str(error))
            return self._machine.ask(calls.EndCell(cell.id, outcome))

        return {CELL_KEY: json.loads(json.dumps(wire.reply_to(run)))}


class SimulatedServer:
    """In place of `JupyterServer`."""

    serves_raw_files = True

    def __init__(self, access, machines):
        self.access, self._machines = access, machines

    @property
    def machine(self):
        machine = self._machines[self.access.current().endpoint]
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
        return self._server.machine

    def start_for(self, work, diagnose=None):
        return work()

    @contextmanager
    def request(self, message):
        machine, inbox = self.connect(), Inbox()
        if cell := message.metadata.get(CELL_KEY):
            cell = wire.decode(CellRequest, json.loads(json.dumps(cell)))
            reply = machine.kernels[cell.project].run_cell(cell)
        else:
            text = machine.answer(message.content["user_expressions"]["call"])
            reply = {"user_expressions": {"call": {"status": "ok", "data": {"text/plain": text}}}}
        if machine.fate:
            inbox.put(Break.DROPPED)
        inbox.put(Message("execute_reply", reply))
        inbox.put(Message("status", {"execution_state": "idle"}))
        yield inbox

    def close(self):
        pass

    restart = keep_ready = close
