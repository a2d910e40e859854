"""A second client acts inside a slow step of the first. Each has a thread, as each call has.

The step is held until the second call has ended or has said what it waits for. One that does
neither waits in silence, and fails. So does any lock that is taken out of order.
"""

import itertools
import threading
from concurrent.futures import Future
from dataclasses import dataclass

import pytest

from colab_persist_ext import errors
from colab_persist_ext.base import waits
from colab_persist_ext.checkpoints import FolderStore, Workspace
from colab_persist_ext.events import Progress, StageEnded
from colab_persist_ext.protocol import calls
from colab_persist_ext.vm.loops import folders
from colab_persist_ext.vm.packages import pip
from colab_persist_ext.vm.supervisor import service
from colab_persist_ext.vm.supervisor.projects.installs import Installs
from colab_persist_ext.vm.supervisor.projects.project import Project
from tests.simulation.machine import SimulatedChannel, SimulatedKernel
from tests.simulation.world import SimulatedProvider
from tests.support.sites import Events
from tests.support.waiting import until

REFUSALS = (errors.RuntimeBusyError, errors.NoRuntimeError, errors.RuntimeLostError)


class Call:
    def __init__(self, function):
        self.events, self.outcome = Events(), Future()

        def run():
            try:
                self.outcome.set_result(function(self.events))
            except BaseException as error:
                self.outcome.set_exception(error)

        threading.Thread(target=run, daemon=True).start()

    @property
    def waits(self):
        """What it has said that it waits for, but for the vague words that any slow call gets."""
        said = (event.text for event in self.events.of(Progress) if event.stage == "wait")
        return [text for text in said if not text.startswith("Waiting for runtime")]

    def error(self):
        error = self.outcome.exception(timeout=60)
        stages = [e for e in self.events.of(Progress | StageEnded) if e.stage == "wait"]
        assert not stages or isinstance(stages[-1], StageEnded), "a wait was left on the screen"
        return error


class Hold:
    """Stops the first thread that reaches a function, until it is released."""

    def __init__(self, monkeypatch, owner, name, applies=lambda *_: True):
        self.is_reached, self._released = False, threading.Event()
        real = getattr(owner, name)

        def held(*arguments, **options):
            if not self.is_reached and applies(*arguments):
                self.is_reached = True
                self._released.wait(120)
            return real(*arguments, **options)

        monkeypatch.setattr(owner, name, held)

    def release(self):
        self._released.set()


class Scene:
    """Projects `a` and `b` have each run a cell. Only `b` is on the runtime, until `open_a`."""

    def __init__(self, world):
        self.world = world
        store = str(world.folder / "store")
        self.first, self.second = world.manager(store=store), world.manager(store=store)
        for project in "ab":
            self.first.run_cell("marks = ['old']; (workspace / 'file').touch()", project=project)
        (self.snapshot,) = (c.snapshot for c in self.first.stop().checkpoints if c.project == "a")
        self.second.run_cell("", project="b")

    def open_a(self):
        for manager in (self.second, self.first):
            manager.run_cell("(workspace / 'file').write_text(str(clock))", project="a")

    def marks(self, project):
        self.first.run_cell("machine.marks = marks", project=project)
        return self.world.live[-1].marks

    def save_on_the_timer(self, _=None):
        (machine,) = self.world.live
        machine.run_timer()


def asks(kind):
    return lambda kernel, request: isinstance(request, kind)


@dataclass
class Step:
    """`holds_up_others` says whether work in another project has any reason to wait for it."""

    call: object
    held_at: tuple
    prepare: object = Scene.open_a
    holds_up_others: bool = False


def resume(scene, listener):
    scene.first.run_cell("", project="a", listener=listener)


def restart(scene, listener):
    scene.first.restart(project="a", listener=listener)


def stop(scene, listener):
    scene.first.stop(listener=listener)


def nothing(scene):
    pass


def stop_all(scene):
    scene.first.stop()


def job(scene, listener):
    return scene.first.run_script(scene.world.script(""), project="a", listener=listener)


def in_a(store, key, *_):
    return key.startswith("a/")


def move_a_in(scene):
    scene.first.run_cell("", project="a", in_content=True)


STEPS = {
    "pip in a resume": Step(resume, (pip, "reinstall"), nothing),
    "the files of a resume": Step(resume, (Workspace, "restore"), nothing),
    "the variables of a resume": Step(
        resume, (SimulatedKernel, "call", asks(calls.LoadNamespace)), nothing
    ),
    "the save of a restart": Step(restart, (SimulatedKernel, "call", asks(calls.SaveNamespace))),
    "the new kernel of a restart": Step(restart, (SimulatedChannel, "restart")),
    "an eviction": Step(
        lambda s, listener: s.first.run_cell("", project="c", in_content=True, listener=listener),
        (SimulatedKernel, "call", asks(calls.SaveNamespace)),
        move_a_in,
    ),
    "a timed save": Step(Scene.save_on_the_timer, (FolderStore, "write", in_a)),
    "a save": Step(
        lambda scene, listener: scene.first.save(listener=listener),
        (FolderStore, "write"),
        holds_up_others=True,
    ),
    "the save after a job": Step(job, (FolderStore, "write"), holds_up_others=True),
    "the save of a stop": Step(stop, (FolderStore, "write"), holds_up_others=True),
    "the release of a stop": Step(stop, (SimulatedProvider, "release"), holds_up_others=True),
    "a request for a machine": Step(resume, (SimulatedProvider, "allocate"), stop_all, True),
}
ACTS = {
    "cell in a": lambda m, **given: m.run_cell("marks += ['new']", project="a", **given),
    "cell in b": lambda m, **given: m.run_cell("marks += ['new']", project="b", **given),
    "restart of a": lambda m, **given: m.restart(project="a", **given),
    "restart of b": lambda m, **given: m.restart(project="b", **given),
    "listing of b": lambda m, **given: m.files(project="b", **given),
    "save": lambda m, **given: m.save(**given),
    "stop": lambda m, **given: m.stop(**given),
    "status": lambda m, **given: m.status(**given),
}


@pytest.fixture
def scene(world, monkeypatch):
    monkeypatch.setattr(waits, "QUIET_SECONDS", 0.02)
    monkeypatch.setattr(service, "_TURN_SECONDS", 0.01)
    world.runs_scripts_here = True
    return Scene(world)


def overlaps():
    """Each act inside each step. Half of the acts are left to the slow suite."""
    for name, act in itertools.product(STEPS, ACTS):
        is_rare = act in ("restart of b", "listing of b", "status", "save")
        yield pytest.param(name, act, marks=[pytest.mark.slow] * is_rare)


@pytest.mark.parametrize(("name", "act"), list(overlaps()))
def test_a_call_inside_a_slow_step(scene, monkeypatch, name, act):
    step = STEPS[name]
    step.prepare(scene)
    hold = Hold(monkeypatch, *step.held_at)
    first = Call(lambda listener: step.call(scene, listener))
    until(lambda: hold.is_reached or first.outcome.done())
    second = Call(lambda listener: ACTS[act](scene.second, listener=listener))
    must_not_wait = act == "status" or (act.endswith(" b") and not step.holds_up_others)
    try:
        assert hold.is_reached, first.error()
        until(lambda: second.outcome.done() or (second.waits and not must_not_wait))
    finally:
        hold.release()

    for error in (first.error(), second.error()):
        assert error is None or isinstance(error, REFUSALS), error
    assert second.error() is None or not (must_not_wait or act.startswith("cell"))
    for project in "ab":
        assert scene.marks(project) == ["old", "new"][: 1 + (act == f"cell in {project}")]


def test_other_projects_get_their_timed_saves_during_a_slow_resume_or_save(scene, monkeypatch):
    def saves_b_meanwhile(hold, call):
        until(lambda: hold.is_reached)
        before = len(scene.second.checkpoints(project="b").checkpoints)
        scene.second.run_cell("(workspace / 'more').open('a').write('.')", project="b")
        scene.save_on_the_timer()
        assert len(scene.second.checkpoints(project="b").checkpoints) > before
        hold.release()
        assert call.error() is None

    saves_b_meanwhile(Hold(monkeypatch, pip, "reinstall"), Call(lambda said: resume(scene, said)))
    scene.open_a()
    saves_b_meanwhile(Hold(monkeypatch, FolderStore, "write", in_a), Call(scene.save_on_the_timer))


def test_a_save_that_takes_ten_intervals_is_warned_of(scene, monkeypatch):
    scene.open_a()
    scene.first.detach_cell("clock.sleep(5000)", project="a")
    hold = Hold(monkeypatch, FolderStore, "write", in_a)
    saving = Call(scene.save_on_the_timer)
    until(lambda: hold.is_reached)
    scene.world.clock.advance(610)
    (runtime,) = scene.second.status().runtimes
    assert "save_slow" in [text.kind for text in runtime.warnings]
    hold.release()
    assert saving.error() is None
    scene.world.clock.advance(5)
    assert "save_slow" not in [text.kind for text in scene.second.status().runtimes[0].warnings]


def test_a_resumable_cell_that_ends_during_a_slow_save_holds_up_nothing(scene, monkeypatch):
    scene.open_a()
    loops = scene.world.live[0].layout.loops("a")
    hold = Hold(monkeypatch, FolderStore, "write", in_a)
    saving = Call(scene.save_on_the_timer)
    until(lambda: hold.is_reached)
    scene.world.live[0].begin_a_loop = lambda id: folders.running(loops, id).mkdir(parents=True)
    code = "machine.begin_a_loop(machine.kernels['a'].cell.id)"
    assert Call(lambda _: scene.first.run_cell(code, project="a")).error() is None
    scene.second.run_cell("1", project="b")
    (running,) = folders.running(loops, "any").parent.iterdir()
    hold.release()
    assert saving.error() is None
    assert not running.exists()


@pytest.mark.parametrize("waiters", [1, 2])
def test_a_stop_ends_the_wait_for_hardware(scene, monkeypatch, waiters):
    scene.first.stop()
    machines, refusal = len(scene.world.machines), errors.AllocationRefusedError("None in stock.")
    refusal.may_pass = True

    def refuse(*_):
        raise refusal

    monkeypatch.setattr(SimulatedProvider, "allocate", refuse)
    waiting = []
    for _ in range(waiters):
        waiting.append(call := Call(lambda said: scene.first.start("L4", wait=900, listener=said)))
        until(lambda call=call: call.waits or "in stock" in str(call.events))
    assert Call(lambda said: scene.second.stop(listener=said)).error() is None
    for call in waiting:
        assert "was stopped while it started" in str(call.error())
    assert len(scene.world.machines) == machines


def test_a_tenant_that_is_restarting_is_not_evicted(scene, monkeypatch):
    move_a_in(scene)
    hold = Hold(monkeypatch, SimulatedKernel, "call", asks(calls.SaveNamespace))
    restarting = Call(lambda said: restart(scene, said))
    until(lambda: hold.is_reached)
    newcomer = Call(lambda _: scene.first.run_cell("", project="c", in_content=True))
    try:
        assert "Project 'a' works there" in str(newcomer.error())
    finally:
        hold.release()
    assert restarting.error() is None


@pytest.mark.parametrize("slow", ["a", "c"])
def test_a_move_into_content_takes_no_files_of_a_restore_beside_it(scene, monkeypatch, slow):
    scene.first.run_cell("(machine.layout.content / 'of-a').touch()", project="a")
    scene.first.stop()
    uses = {
        "a": lambda _: scene.first.run_cell("", project="a"),
        "c": lambda _: scene.second.run_cell("", project="c", in_content=True),
    }
    hold = Hold(monkeypatch, Installs, "finish")
    made = {slow: Call(uses.pop(slow))}
    until(lambda: hold.is_reached)
    made |= {project: Call(call) for project, call in uses.items()}
    until(lambda: any(call.outcome.done() for call in made.values()))
    hold.release()
    assert made["a"].error() is None
    assert "Project 'a' has files there (of-a)" in str(made["c"].error())


def test_a_check_of_checkpoints_says_that_it_waits_for_a_restart(scene, monkeypatch):
    scene.open_a()
    hold = Hold(monkeypatch, SimulatedKernel, "call", asks(calls.SaveNamespace))
    restarting = Call(lambda said: restart(scene, said))
    until(lambda: hold.is_reached)
    check = Call(lambda said: scene.second.checkpoints(project="a", verify=True, listener=said))
    try:
        until(lambda: "Waiting for a restart of project 'a'" in check.waits)
    finally:
        hold.release()
    assert (restarting.error(), check.error()) == (None, None)


@pytest.mark.parametrize("name", ["the save of a restart", "an eviction"])
def test_no_cell_slips_in_between_a_kernels_last_save_and_its_end(scene, monkeypatch, name):
    STEPS[name].prepare(scene)
    scene.second.run_cell("", project="a")  # So that its next cell is sent without a question.
    hold = Hold(monkeypatch, Project, "dismiss_kernel")
    first = Call(lambda listener: STEPS[name].call(scene, listener))
    until(lambda: hold.is_reached)
    second = Call(lambda listener: ACTS["cell in a"](scene.second, listener=listener))
    until(lambda: second.outcome.done() or second.waits)
    hold.release()
    assert (first.error(), second.error()) == (None, None)
    assert scene.marks("a") == ["old", "new"]
