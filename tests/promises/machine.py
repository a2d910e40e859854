"""Plays one schedule against the stand-in for Colab, with a referee watching."""

import itertools
import random
import threading
from collections import Counter
from contextlib import ExitStack

from colab_persist_ext import errors
from tests.promises import evidence
from tests.promises.client import Client
from tests.promises.referee import POISON, TRAINING, Referee
from tests.promises.saboteur import Saboteur
from tests.promises.schedule import Step, plan
from tests.standin import ColabStandIn
from tests.support.released import check_out, run_released
from tests.support.sites import Events, Site
from tests.support.waiting import until

_OUTAGE_MESSAGES = 9  # An outage without end would only show that the client is patient.
_IMPATIENCE = {
    "lose_assignment": {"provision_seconds": 0.5},
    "ignore_release": {"release_seconds": 0.2},
    "break_listing": {"release_seconds": 0.2},
}
_NO_RUNTIME = (errors.NoRuntimeError, errors.RuntimeLostError)
_NOT_SAVED = (errors.StoreError, errors.CheckpointError)
# The errors that a call may end with under each fault. All other faults must go unnoticed.
_EXCUSES = {
    "reclaim": _NO_RUNTIME,
    "fail_flush": _NOT_SAVED,
    "kill_mount": _NOT_SAVED,
    "fill_drive": _NOT_SAVED,
    "kill_supervisor": (errors.CellError,),
    "break_listing": (errors.ProviderError, errors.ReleaseUnverifiedError),
    "ignore_release": (errors.ReleaseUnverifiedError,),
    "lose_assignment": (errors.ProviderError,),
    "grant_other_hardware": (errors.AllocationRefusedError,),
    "fill_disk": (*_NOT_SAVED, errors.TransferError),
    "restart_server": (errors.CellError, errors.CheckpointError),
}
# Another call may occupy, stop or switch the runtime.
_RIVALRY = (errors.RuntimeBusyError, errors.InvalidRequestError, *_NO_RUNTIME)
_STOPS = ("stop", "switch", "run_and_stop", "poison")
# The first release's runtime had faults of its own under these, which no later client can mend.
_TOO_MUCH_FOR_THE_FIRST_RELEASE = ("kill_supervisor", "fill_disk", "restart_server")
_BUGS = ("Our code failed", "The runtime failed with")


def play(seed, folder, steps=None):
    """Returns how often each call and fault occurred. A broken promise raises, with the story."""
    with ColabStandIn() as colab, ExitStack() as stack:
        site = Site(folder / "home", colab)
        settings = site.settings | {"checkpoint_seconds": 0.5}
        clients = {name: stack.enter_context(Client(settings)) for name in "AB"}
        machine = Machine(site, clients, random.Random(seed), folder / "testimony")
        try:
            steps = steps or plan(seed)
            if any(step.fault == "fill_disk" for step in steps):
                colab.disk_bytes = 400 << 20
            for step in steps:
                machine.take(step)
            machine.finish()
        except Exception as error:
            error.add_note("\n".join([f"Seed {seed}, with {colab.all_vms}:", *machine.story]))
            raise
        return machine.tally + Counter(runtimes=colab.allocations)


class Machine:
    def __init__(self, site, clients, chance, testimony):
        self.story = []
        self.tally = Counter()
        self._site, self._colab, self._folder = site, site.colab, testimony.parent
        self._inherited = None  # The runtime that the first release started.
        self._clients = clients
        self._chance = chance
        self._referee = Referee(site.colab, site.home, testimony)
        self._saboteur = Saboteur(site.colab, chance)
        self._orphans = False  # Whether work of a call that was cut short may still be going on.
        self._half_stopped = set()  # VMs whose last save may go on after its client was killed.

    def take(self, step):
        if self._inherited in self._colab.vms and step.fault in _TOO_MUCH_FOR_THE_FIRST_RELEASE:
            step = Step(step.calls)
        self.story.append(str(step))
        self._saboteur.victim = self._clients[next(iter(step.calls))]
        self._alone = len(step.calls) == 1
        self._excused = _EXCUSES.get(step.fault, ())
        self._excused += () if self._alone else _RIVALRY
        self._excused += (errors.RuntimeBusyError,) if self._orphans else ()
        self._earlier = [run for run in self._referee.runs() if run[1].listed]
        self._vms = [vm for vm in self._colab.vms if vm.notebook_hash]
        trap = _Trap(step, self._saboteur, self._referee)
        self._colab.on_message = trap.observe
        self._fault = step.fault
        judges = {}
        for name, call in step.calls.items():
            method, arguments, judges[name] = getattr(self, f"_{call}")()
            settings = _IMPATIENCE.get(step.fault, {}) | arguments.pop("settings", {})
            self._clients[name].send(method, settings=settings, **arguments)
        outcomes = {name: self._clients[name].receive() for name in step.calls}
        trap.spring()
        self._saboteur.mend()
        if step.fault == "restart_server":
            self._referee.forgive_variables()
        if self._chance.random() < 0.5:
            self._colab.deliver_late_vms()
        for name, outcome in outcomes.items():
            told = Events(outcome.events).told
            self.story.append(
                f"  {name}: {outcome.error or outcome.result or outcome.crash!r} {told!r}"
            )
        for name, outcome in outcomes.items():
            self._judge(outcome, judges[name])
        cut_short = [step.calls[name] for name, o in outcomes.items() if o.killed or o.interrupted]
        self._orphans |= bool(cut_short) or step.fault in ("kill_supervisor", "restart_server")
        if any(call in _STOPS for call in cut_short):
            self._half_stopped.update(self._vms)
        self._referee.check(outcomes)
        self.tally.update([*step.calls.values(), *filter(None, [step.fault]), "steps"])

    def finish(self):
        """However it went, stopping leaves nothing of ours behind."""
        self._colab.deliver_late_vms()

        def is_stopped():
            self.take(Step({"A": "stop"}))
            is_gone = not any(vm.notebook_hash for vm in self._colab.vms)
            assert is_gone or self._orphans, "a runtime outlived a stop"
            return is_gone

        until(is_stopped, timeout=120)  # A dead client's transfer counts for a minute.

    def _judge(self, outcome, judge):
        if outcome.killed or outcome.interrupted:
            return
        assert not outcome.crash, outcome.crash
        assert not any(bug in str(outcome.error) for bug in _BUGS), outcome.error
        if isinstance(outcome.error, errors.RemoteError):  # Jupyter interrupts a kernel to end it.
            assert (self._fault, outcome.error.ename) == ("restart_server", "KeyboardInterrupt")
        excused = self._excused + (judge(outcome) or ())
        assert outcome.error is None or isinstance(outcome.error, excused), "an error without cause"

    # Each call below gives the method, its arguments, and a judge of its outcome. The judge
    # returns the errors that the call may end with even when it is left alone.

    def _run(self, stop=False, before=""):
        number, code = self._referee.new_cell(before)
        hardware = self._chance.choice([None, None, None, "L4", "T4"])

        def judge(outcome):
            ran_on = [vm.accelerator for n, vm, *_ in self._referee.runs() if n == number]
            assert set(ran_on) <= ({hardware} if hardware else {"L4", "T4"}), "5: other hardware"
            if outcome.error is None:
                assert ran_on, "a cell that did not run was reported as done"
                assert Events(outcome.events).printed.endswith(f"cell {number}\n")
                assert before or Events(outcome.events).printed.count("\n") == 1
                if before == POISON and outcome.result.stop.checkpoints:
                    assert "poison" in Events(outcome.events).told, "10: left out in silence"
                self._believe(outcome.result.stop)
            if hardware and any(vm.accelerator != hardware for vm in self._vms):
                return (errors.InvalidRequestError,)
            return ()

        return "run_cell", {"code": code, "hardware": hardware, "stop": stop}, judge

    def _run_and_stop(self):
        return self._run(stop=True)

    def _train(self):
        # Only a runtime of ours has `resumable`, and this step's rival may start another.
        return self._run(before="" if self._inherited in self._vms else TRAINING)

    def _poison(self):
        return self._run(stop=True, before=POISON)

    def _inherit(self):
        run_released(check_out(self._folder / "release"), self._site, "manager.run_cell('')")
        self._inherited = self._colab.vms[-1]
        self._vms = [self._inherited]
        return self._run()

    def _job(self):
        number = self._referee.new_number()

        def judge(outcome):
            if outcome.result and outcome.result.status == "completed":
                self._expect_files([number])
            elif outcome.result:
                assert self._excused, f"a job ended {outcome.result.status} without cause"

        return "run_script", {"script": self._referee.script(), "arguments": [str(number)]}, judge

    def _sweep(self):
        numbers = [self._referee.new_number() for _ in range(2)]

        def judge(outcome):
            trials = outcome.result.trials if outcome.result else ()
            self._expect_files([int(t.parameters["n"]) for t in trials if t.status == "completed"])
            return self._old_refusals()

        return "sweep", {"script": self._referee.script(), "grid": {"n": numbers}}, judge

    def _put(self):
        number = self._referee.new_number()
        (file := self._folder / f"{number}.done").write_text(self._chance.randbytes(200_000).hex())

        def judge(outcome):
            self._expect_files([number] if outcome.result else [])
            return _NO_RUNTIME

        return "put", {"local": file}, judge

    def _copy(self):
        def judge(outcome):
            # Beside a running cell nothing is flushed, and the result says so.
            if outcome.result and outcome.result.durability == "drive_flush_confirmed":
                original = outcome.result.message.split()[-1]
                copied = evidence.on_drive(self._colab, outcome.result.snapshot, "copy")
                assert copied.get("cells") == evidence.on_drive(self._colab, original).get("cells")
            elif outcome.result:
                assert not self._alone or self._fault or self._orphans, "a copy was left unflushed"
            return (*_NO_RUNTIME, errors.InvalidRequestError, errors.CheckpointError)

        return "copy_project", {"source": "default", "name": "copy"}, judge

    def _remove(self):
        def judge(outcome):
            assert not (
                outcome.result and self._alone and evidence.on_drive(self._colab, project="copy")
            )
            return (*_NO_RUNTIME, errors.InvalidRequestError)

        return "remove_project", {"name": "copy"}, judge

    def _idle_out(self):
        return self._depart(idle_seconds=2)

    def _spend_budget(self):
        if self._inherited in self._vms or not self._vms:
            return self._idle_out()
        return self._depart(budget_units=1e-6)

    def _depart(self, **settings):
        def judge(outcome):
            if outcome.error is None and not self._orphans:
                until(lambda: not any(vm.notebook_hash for vm in self._colab.vms))  # 11
            self._half_stopped.update(self._colab.vms)
            return (
                (errors.AllocationRefusedError, *_NO_RUNTIME) if "budget_units" in settings else ()
            )

        # Work that a killed client left could keep it up, with these limits, into later steps.
        return "start", {"settings": {} if self._orphans else settings}, judge

    def _expect_files(self, numbers):
        used = [vm for vm in self._colab.all_vms if vm.notebook_hash and vm.server]
        if self._alone and used and self._fault != "reclaim":
            holders = [vm for vm in used if vm.listed and (vm.content / "workspaces").exists()]
            for number in numbers if len(holders) == 1 else ():
                self._referee.expect_file(number, holders[0])

    def _old_refusals(self):
        return (errors.InvalidRequestError,) if self._inherited in self._vms else ()

    def _save(self):
        sealed = any((vm.content / "colab-persist" / "sealed").exists() for vm in self._vms)

        def judge(outcome):
            self._vouch(outcome.result or ())
            stop_ended = any(vm in self._half_stopped and vm.fate for vm in self._vms)
            return () if self._earlier and not (sealed or stop_ended) else _NO_RUNTIME

        return "save", {}, judge

    def _stop(self):
        return "stop", {}, lambda outcome: self._believe(outcome.result)

    def _switch(self):
        return "switch", {"hardware": self._chance.choice(["L4", "T4"])}, lambda outcome: ()

    def _status(self):
        return "status", {}, lambda outcome: ()

    def _misuse(self):
        mistake = self._chance.choice([{"hardware": "L5"}, {"project": "a/b"}, {"timeout": -1}])
        before = self._colab.allocations

        def judge(outcome):
            assert isinstance(outcome.error, errors.InvalidRequestError)
            assert not self._alone or self._colab.allocations <= before + len(late), (
                "6: units spent"
            )
            return (errors.InvalidRequestError,)

        late = list(self._colab.late_vms)
        return "run_cell", {"code": "pass", **mistake}, judge

    def _believe(self, stopped):
        if stopped and stopped.runtime_cleanup == "verified":
            used = {vm for _, vm, *_ in self._earlier}
            assert not any(vm.listed for vm in used), "3: a runtime outlived its verified release"
        if stopped:
            self._vouch(stopped.checkpoints)

    def _vouch(self, checkpoints):
        # After a reclaim, the save may be that of the next runtime.
        cells = {number for number, vm, *_ in self._earlier if vm.fate != "reclaimed"}
        for checkpoint in checkpoints:
            self._referee.vouch(checkpoint, cells)


class _Trap:
    """Counts the messages of one step, and springs its fault at the moment that was planned."""

    def __init__(self, step, saboteur, referee):
        self._step = step
        self._saboteur = saboteur
        self._referee = referee
        self._count = itertools.count(1)
        self._lock = threading.Lock()
        self._fault = step.fault
        if step.moment == 0:
            self.spring()

    def observe(self, message):
        self._referee.observe(message)
        number = next(self._count)
        if number == self._step.moment:
            self.spring()
        if self._step.fault == "break_listing" and number == self._step.moment + _OUTAGE_MESSAGES:
            self._saboteur.mend()

    def spring(self):
        with self._lock:
            fault, self._fault = self._fault, None
            if fault:
                getattr(self._saboteur, fault)()
