import time
from contextlib import ExitStack, closing, contextmanager

import pytest

from colab_persist_ext import SessionManager, providers
from colab_persist_ext.events import ignore
from colab_persist_ext.manager.connection import control, presence, runtime
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.lifecycle import handover
from colab_persist_ext.protocol.records import Resources
from colab_persist_ext.providers.base import SignIn, Usage
from colab_persist_ext.vm.kernels import Kernel
from colab_persist_ext.vm.packages import pip as packages
from colab_persist_ext.vm.supervisor import report, reserve
from colab_persist_ext.vm.supervisor.jobs import runners, sweeps
from tests.simulation.clock import Clock
from tests.simulation.machine import SimulatedChannel, SimulatedMachine, SimulatedServer
from tests.support.stand_ins import stand_ins


class World:
    """One computer, and the account that it rents from at 2 units an hour."""

    current = None

    def __init__(self, folder):
        self.folder = folder
        self.machines = {}
        self.clock = Clock(self._chores, self.settle)
        self.managers = []
        self.new_watchers = []  # The letter for each one that a client has tried to start.
        self.watch_seconds = 5
        self.runs_scripts_here = False  # As cells are run, rather than in real processes.
        self.saboteur = lambda deliver: deliver()  # It gets each message that a client sends.

    def send(self, deliver):
        """A lost reply is a `ConnectionError`."""
        return self.saboteur(deliver) if self.clock.is_mine else deliver()

    def settle(self):
        """Wait until each job has ended or sleeps on the clock, so none runs beside a client."""
        if not self.runs_scripts_here:
            time.sleep(0.001)
            return
        while True:
            jobs = [
                job for machine in self.machines.values() for job in list(machine.jobs.values())
            ]
            running, sleepers = (
                sum(not job.done.is_set() for job in jobs),
                list(self.clock.sleepers),
            )
            if running == len(sleepers) and not any(may_go_on() for may_go_on in sleepers):
                return
            time.sleep(0.0005)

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

    def watch(self, seconds=1e5, secrets=None, listener=ignore):
        """Be a new watcher, until nothing is left or the time is up. True if nothing is left."""
        end, managers = self.clock.time() + seconds, {}
        with closing(Ledger(self.folder / "home", "simulated")) as ledger, ExitStack() as stack:
            while (watches := ledger.watches()) and self.clock.time() < end:
                for watch in watches:
                    if watch.id not in managers:
                        managers[watch.id] = stack.enter_context(SessionManager(**watch.settings))
                        managers[watch.id]._is_the_watchers = True
                    lookout = managers[watch.id]._parts.lookout
                    lookout.look(watch, lambda project: (secrets or {}).get(project, {}), listener)
                    if not lookout.outlook(watch).has_duties:
                        ledger.end_watch(watch)
                self.clock.advance(self.watch_seconds)
        return not watches

    def script(self, code):
        (self.folder / "job.py").write_text(code)
        return self.folder / "job.py"

    def reclaim(self):
        (machine,) = self.live
        machine.end("reclaimed")

    def kernel(self, address):
        """`None` if it is dead. The keeper, which runs nothing, never is."""
        endpoint, project, *number = address.connection_file.split("/")
        if not number:
            return True
        kernel = self.machines[endpoint].kernels[project]
        is_it = kernel.address.connection_file == address.connection_file
        return kernel if is_it and kernel.is_alive else None

    def _chores(self):
        for machine in self.live:
            done = {}
            while waiting := [chore for chore in machine.chores.items() if chore[0] not in done]:
                for chore in waiting:  # One may add another.
                    if not machine.fate:
                        yield chore
                done.update(waiting)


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
        World.current.machines[endpoint].end("released")

    def usage(self):
        return Usage(100, 2 * len(World.current.live))

    def sign_in(self, verify=True):
        return SignIn(True, True, "the simulation", "")


@contextmanager
def simulated(folder, provider=SimulatedProvider):
    def run_script(run, program=()):
        if not world.runs_scripts_here:
            return real_run_script(run, program)
        machine = next(
            m for m in world.machines.values() if run.project.folder.is_relative_to(m.root)
        )
        return machine.run_script(run)

    world, real_run_script = World(folder), runners.run_script
    with stand_ins() as patch:
        patch(World, "current", world)
        simulation = {"simulated": f"{provider.__module__}:{provider.__name__}"}
        patch(providers, "_BUILT_IN", providers._BUILT_IN | simulation)
        world.clock.install(patch)
        patch(runtime, "JupyterServer", lambda *given: SimulatedServer(*given, world))
        patch(runtime, "KernelChannel", SimulatedChannel)
        patch(control, "KernelChannel", SimulatedChannel)
        patch(presence, "KernelChannel", SimulatedChannel)
        patch(runners, "run_script", run_script)
        patch(sweeps, "run_script", run_script)
        patch(Kernel, "is_alive", lambda self: bool(world.kernel(self)))
        patch(Kernel, "call", lambda self, request, waiting=None: world.kernel(self).call(request))
        patch(Kernel, "run_cell", lambda self, *what: world.kernel(self).run_cell(*what))
        patch(
            Kernel, "interrupt", lambda self: world.kernel(self) and world.kernel(self).interrupt()
        )
        patch(Kernel, "kill", lambda self: world.kernel(self) and world.kernel(self).kill())
        patch(Kernel, "nudge", lambda self, number: None)
        # A process could not see this world.
        patch(handover, "start_watcher", lambda home, letter: world.new_watchers.append(letter))
        patch(packages, "installed", dict)
        patch(reserve, "ALL", 0)
        patch(report, "_measure", lambda disk: Resources(1, 2, 1, 2))
        try:
            yield world
        finally:
            for manager in world.managers:
                manager.close()


@pytest.fixture
def world(tmp_path):
    with simulated(tmp_path) as world:
        yield world
