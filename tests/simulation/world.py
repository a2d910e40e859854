import pytest

from colab_persist_ext import SessionManager, providers
from colab_persist_ext.manager.connection import control, runtime
from colab_persist_ext.protocol.records import Resources
from colab_persist_ext.providers.base import SignIn, Usage
from colab_persist_ext.vm import packages
from colab_persist_ext.vm.kernels import Kernel
from colab_persist_ext.vm.supervisor import report, reserve
from tests.simulation.clock import Clock
from tests.simulation.machine import SimulatedChannel, SimulatedMachine, SimulatedServer


class World:
    """One computer, and the account that it rents from at 2 units an hour."""

    current = None

    def __init__(self, folder):
        self.folder = folder
        self.machines = {}
        self.clock = Clock(self._chores)
        self.managers = []

    @property
    def live(self):
        return [machine for machine in self.machines.values() if not machine.fate]

    @property
    def fates(self):
        return [machine.fate for machine in self.machines.values()]

    def manager(self, **settings):
        self.managers.append(
            SessionManager(provider="simulated", home=self.folder / "home", **settings)
        )
        return self.managers[-1]

    def script(self, code):
        (self.folder / "job.py").write_text(code)
        return self.folder / "job.py"

    def reclaim(self):
        (machine,) = self.live
        machine.fate = "reclaimed"

    def kernel(self, address):
        endpoint, project = address.connection_file.split("/")
        return self.machines[endpoint].kernels[project]

    def _chores(self):
        for machine in self.live:
            for chore in machine.supervisor.chores.items() if machine.supervisor else ():
                if not machine.fate:
                    yield chore


class SimulatedProvider(providers.Provider):
    stores = ("folder",)
    runs_here = True

    @classmethod
    def create(cls, options):
        return cls()

    def check(self, hardware):
        pass

    def allocate(self, key, hardware, timeout):
        world = World.current
        world.machines[key] = SimulatedMachine(world.folder / key, hardware, world.clock)
        return self.find(key, hardware)

    def find(self, key, hardware):
        return next((machine for machine in self.machines() if machine.endpoint == key), None)

    def machines(self):
        return [providers.Machine(m.root.name, m.hardware, "", {}) for m in World.current.live]

    def release(self, endpoint):
        machine = World.current.machines[endpoint]
        machine.fate = machine.fate or "released"

    def usage(self):
        return Usage(100, 2 * len(World.current.live))

    def sign_in(self, verify=True):
        return SignIn(True, True, "the simulation", "")


@pytest.fixture
def world(tmp_path, monkeypatch):
    world, patch = World(tmp_path), monkeypatch.setattr
    patch(World, "current", world)
    monkeypatch.setitem(providers._BUILT_IN, "simulated", f"{__name__}:SimulatedProvider")
    world.clock.install(monkeypatch)
    patch(runtime, "JupyterServer", lambda access: SimulatedServer(access, world.machines))
    patch(runtime, "KernelChannel", SimulatedChannel)
    patch(control, "KernelChannel", SimulatedChannel)
    patch(Kernel, "call", lambda self, request, waiting=None: world.kernel(self).call(request))
    patch(Kernel, "run_cell", lambda self, cell, waiting: world.kernel(self).run_cell(cell))
    for signalling in ("_signal", "nudge"):  # The kernels' process is the test's own.
        patch(Kernel, signalling, lambda self, number: None)
    patch(packages, "installed", dict)
    patch(reserve, "ALL", 0)
    patch(report, "_measure", lambda disk: Resources(1, 2, 1, 2))
    yield world
    for manager in world.managers:
        manager.close()
