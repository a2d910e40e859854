"""Plays the schedule that a seed stands for: calls from two clients, and faults during them."""

import itertools
import random
import shutil
from collections import Counter
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest

from colab_persist_ext import errors
from colab_persist_ext.checkpoints.backends import folder_store
from tests.simulation.schedules.referee import SECRET, Referee
from tests.simulation.schedules.saboteur import LASTING, SUDDEN, Saboteur, UnreliableProvider
from tests.simulation.world import simulated
from tests.support.bucket_proxy import BucketProxy
from tests.support.sites import Events

STEPS = 8
CALLS = {"cell": 9, "detach": 3, "script": 2, "sweep": 1, "put": 2, "get": 1, "save": 2, "stop": 3}
CALLS |= {"switch": 1, "wait": 3, "leave": 1, "status": 1, "copy": 1, "remove": 1, "misuse": 1}
WATCHED_CALLS = CALLS | {"cell": 4, "detach": 8, "script": 5, "watch": 8, "lose": 8, "cancel": 1}
# With no fault, a call can still find its runtime busy, gone or different, or the budget spent.
_REFUSALS = (errors.RuntimeBusyError, errors.NoRuntimeError, errors.RuntimeLostError)
_REFUSALS += (errors.InvalidRequestError, errors.AllocationRefusedError)
_BUGS = ("Our code failed", "The runtime failed with")
_HARMLESS_TO_A_BUDGET = {None, "reclaim", "server_restart", "other_hardware"}
_CELL = """
machine.referee.begin({number}, machine, workspace, globals().get("cells", []))
clock.sleep({seconds})
cells = [*globals().get("cells", []), {number}]
token = secrets.get("MODEL_TOKEN")
{more}
machine.referee.finish({number}, machine, workspace, is_cell=True)
"""
_SCRIPT = """
number = int(arguments[-1])
machine.referee.begin(number, machine, workspace)
print(secrets)
clock.sleep({seconds})
machine.referee.finish(number, machine, workspace)
"""


def play(seed, folder, bucket=None, is_watched=False):
    """Returns the story and a count of its calls and faults. A broken promise raises, with both.

    With a `bucket`, that is the store, and faults also strike on the way to it. If it
    `is_watched`, jobs have retries, and the watcher is a third client, which faults strike too.
    """
    with (
        simulated(folder, UnreliableProvider) as world,
        pytest.MonkeyPatch.context() as patches,
        BucketProxy(bucket) if bucket else nullcontext() as proxy,
    ):
        player = Player(world, random.Random(seed), patches, bucket, proxy, is_watched)
        try:
            player.play()
        except Exception as error:
            error.add_note("\n".join([f"Seed {seed}, with {world.fates}:", *player.story]))
            raise
        finally:
            player.close()
        return player.moves, player.tally + Counter(runtimes=len(world.machines))


class Player:
    def __init__(self, world, chance, patches, bucket, proxy, is_watched):
        self._is_watched, world.watch_seconds = is_watched, 20
        self.story, self.moves, self.tally = [], [], Counter()
        self._world, self._chance, self._numbers = world, chance, itertools.count()
        self._referee = Referee(world, bucket)
        self._saboteur = world.saboteur = Saboteur(world, self._referee)
        world.runs_scripts_here, world.clock.most_steps = True, 8
        patches.setattr(
            "tests.simulation.machine.SimulatedMachine.referee", self._referee, raising=False
        )
        copying = {"copyfileobj": self._saboteur.copy_unless_full}
        patches.setattr(folder_store, "shutil", SimpleNamespace(**vars(shutil) | copying))
        patches.setenv("MODEL_TOKEN", SECRET)
        self._budget = chance.choice([None, None, None, 0.6])
        self._settings = {"store": str(world.folder / "store"), "release_seconds": 3}
        if bucket:
            proxy.bucket.export(patches)
            proxy.meddle = partial(self._saboteur.meddle, proxy)
            self._settings["store"] = bucket.location
        self._settings |= {
            "budget_units": self._budget,
            "max_seconds": chance.choice([None] * 5 + [700]),
        }
        self._clients = {name: world.manager(**self._settings) for name in "AB"}

    def play(self):
        chance, faults = self._chance, set()
        for step in range(STEPS):
            calls = WATCHED_CALLS if self._is_watched else CALLS
            call = chance.choices(list(calls), list(calls.values()))[0] if step else "cell"
            fault = chance.choice(SUDDEN * 2 + LASTING) if chance.random() < 0.45 else None
            self._take(
                call, chance.choice("AAAB"), fault, chance.randrange(4 if self._world.live else 10)
            )
            faults.add(fault)
        for manager in self._clients.values():
            manager.close()
        if self._is_watched:
            self._world.watch_seconds = 200
            assert self._watch(STEPS * 2500) or self._world.live, "the watcher never ends"
            self._referee.check_retries(faults <= {None, "reclaim"} and not self._has_limits)
        for _ in range(STEPS + 4):  # Time for a queue of the longest jobs.
            self._world.clock.advance(1200, until=lambda: not self._world.live)
        self._referee.check_at_the_end(self._budget if faults <= _HARMLESS_TO_A_BUDGET else None)

    @property
    def _has_limits(self):
        return bool(self._budget or self._settings["max_seconds"])

    def close(self):
        for machine in self._world.live:
            machine.end("reclaimed")
        self._world.settle()
        self._referee.close()

    def _take(self, call, client, fault, moment):
        self._client, self._events = client, Events()
        self._project = self._chance.choice("aaabc")
        self.story.append(f"{client}: {call} in {self._project}, with {fault} at {moment}")
        self._saboteur.arm(fault, moment)
        error = None
        try:
            getattr(self, f"_{call}")()
        except (errors.ColabPersistError, KeyboardInterrupt) as caught:
            error = caught
        finally:
            self.story.append(f"    {error!r} {self._events.told!r}")
        self._saboteur.finish()
        self.moves.append((call, fault, type(error).__name__, self._world.fates))
        self.tally.update([call, fault or "no fault", "steps"])
        if isinstance(error, Exception):
            self._referee.hear(None, error)
            assert not any(bug in str(error) for bug in _BUGS), error
            is_limit = type(error) is errors.CellError and (
                self._budget or self._settings["max_seconds"]
            )
            is_blocked = isinstance(error, errors.ReleaseUnverifiedError)
            assert fault or is_limit or is_blocked or isinstance(error, _REFUSALS), (
                "an error without cause"
            )
        self._referee.check()

    def _call(self, method, *arguments, **options):
        def listen(event):
            self._events(event)
            self._referee.hear(options.get("project"), event)

        self.story[-1] += f" {method}{[a for a in arguments if len(str(a)) < 9]} {options}"
        return getattr(self._clients[self._client], method)(*arguments, listener=listen, **options)

    def _work(self, count=1, is_job=False):
        """Numbers, and the options that every kind of work takes."""
        chance, numbers = self._chance, [next(self._numbers) for _ in range(count)]
        hardware = chance.choice([None] * 5 + ["L4", "T4"])
        retries = chance.randrange(3) if is_job and self._is_watched else 0
        for number in numbers:
            self._referee.expect(number, hardware, retries)
        options = {"project": self._project, "hardware": hardware, "stop": chance.random() < 0.2}
        return numbers, options | {"retries": retries} | {
            "secrets": ["MODEL_TOKEN"] * (chance.random() < 0.3)
        }

    def _code(self, number, seconds):
        more = "poison = (n for n in cells)" if self._chance.random() < 0.15 else ""
        return _CELL.format(number=number, seconds=seconds, more=more)

    def _believe(self, is_done, numbers):
        assert not is_done or set(numbers) <= self._referee.finished.keys(), "10: done, but not run"

    def _cell(self):
        (number,), options = self._work()
        self._call("run_cell", self._code(number, self._chance.choice([0, 0, 100, 500])), **options)
        self._believe(True, [number])

    def _detach(self):
        (number,), options = self._work(is_job=True)
        self._call(
            "detach_cell", self._code(number, self._chance.choice([0, 300, 1500])), **options
        )

    def _script(self):
        numbers, options = self._work(is_job=True)
        follow = self._chance.random() < 0.5
        path = self._world.script(_SCRIPT.format(seconds=1 if follow else 600))
        job = self._call("run_script", path, list(map(str, numbers)), follow=follow, **options)
        self._believe(job.status == "completed", numbers)

    def _sweep(self):
        numbers, options = self._work(2, is_job=True)
        follow = self._chance.random() < 0.5
        path = self._world.script(_SCRIPT.format(seconds=0 if follow else 400))
        for number, trial in zip(
            numbers,
            self._call("sweep", path, {"n": numbers}, follow=follow, **options).trials,
            strict=True,
        ):
            self._believe(trial.status == "completed", [number])

    def _put(self):
        number = next(self._numbers)
        file = self._world.folder / f"{number}.done"
        file.write_bytes(random.Random(number).randbytes(self._chance.choice([1, 100_000])))
        machines = self._world.live
        self._call("put", file, project=self._project)
        assert (
            machines[0].layout.workspace(self._project) / file.name
        ).read_bytes() == file.read_bytes()
        self._referee.note_file(number, machines[0], self._project)

    def _get(self):
        folder = self._world.folder / f"fetched-{next(self._numbers)}"
        try:
            self._call("get", "*.done", folder, project=self._project)
        except (errors.TransferError, errors.CheckpointError):  # There may be nothing yet.
            return
        for file in folder.glob("*.done"):
            whole = (
                file.stem.encode(),
                *(random.Random(int(file.stem)).randbytes(n) for n in (1, 100_000)),
            )
            assert file.read_bytes() in whole, "8: a file came back damaged"

    def _save(self):
        machines = self._world.live
        self._referee.vouch(self._call("save"), machines[0], self._events.told)

    def _stop(self):
        machines = self._world.live
        self._referee.note_call_off()
        done = self._call("stop")
        if done.runtime_cleanup == "verified":
            assert all(machine.fate for machine in machines), "3: a verified release that was none"
        if machines and machines[0].fate == "released" and "Checkpoint" in self._events.told:
            self._referee.vouch(done.checkpoints, machines[0], self._events.told)

    def _switch(self):
        self._referee.note_call_off()
        self._call("switch", hardware := self._chance.choice(["L4", "T4"]))
        running = [
            m for m in self._world.live if m.supervisor and m.supervisor._gate.sealed_at is None
        ]
        assert all(m.hardware.accelerator == hardware for m in running), "5: other hardware"

    def _wait(self):
        self._world.clock.advance(self._chance.choice([100, 400, 1000]))

    def _watch(self, seconds=None):
        """Nobody reads what it says, so that tells the user of nothing."""
        secrets = {project: {"MODEL_TOKEN": SECRET} for project in "abc"}
        seconds = seconds or self._chance.choice([10, 100, 400])
        return self._world.watch(seconds, secrets, self._referee.overhear)

    def _lose(self):
        self._saboteur.strike("reclaim")
        self._watch()

    def _cancel(self):
        self._referee.note_call_off()
        self._call("cancel", "last")

    def _leave(self):
        self._clients[self._client].close()

    def _status(self):
        for warning in self._call("status").warnings:
            self._referee.hear(None, SimpleNamespace(text=warning))

    def _copy(self):
        self._call("copy_project", "a", "c")
        self._referee.note_copy("a", "c")

    def _remove(self):
        self._call("remove_project", self._project)
        self._referee.forget(self._project)

    def _misuse(self):
        mistake = self._chance.choice([{"hardware": "L5"}, {"project": "a/b"}, {"timeout": -1}])
        before = len(self._world.machines)
        try:
            self._call("run_cell", "pass", **mistake)
        finally:
            assert len(self._world.machines) == before, "6: units were spent on a bad request"
