"""`--retries` and `resume`: what work finds when it runs again, on a Drive that uploads late."""

import json
from contextlib import nullcontext

import pytest

from colab_persist_ext import CellResult, InvalidRequestError, RemoteError, RuntimeLostError
from colab_persist_ext.errors import CellError, TransferError
from colab_persist_ext.events import Notice, Output
from colab_persist_ext.manager.connection.releases import Release
from colab_persist_ext.manager.results import Caller
from colab_persist_ext.protocol import calls
from colab_persist_ext.stores import drive_mount
from colab_persist_ext.vm.supervisor.projects.kernel import ProjectKernel
from tests.simulation.drive import simulated_with_drive

# The first time that it runs, its runtime is taken 3 s in.
LOSE_ONCE = """
if not (flag := machine.root.parent / "lost-{0}").exists():
    flag.touch()
    clock.sleep(3)
    machine.reclaim()
    clock.sleep(1)
"""


@pytest.fixture
def world(tmp_path):
    with simulated_with_drive(tmp_path) as world, pytest.MonkeyPatch.context() as patches:
        world.runs_scripts_here = True
        reclaim = staticmethod(world.drive.reclaim)
        patches.setattr("tests.simulation.machine.SimulatedMachine.reclaim", reclaim, raising=False)
        sync = staticmethod(world.drive.sync)
        patches.setattr("tests.simulation.machine.SimulatedMachine.sync", sync, raising=False)
        yield world


def lose_once(name="it"):
    return LOSE_ONCE.format(name) + "del flag\n"


def note(text):
    """Code that notes each of its runs outside the runtime."""
    return f"open(machine.root.parent / 'runs', 'a').write({text!r} + ' ')\n"


def runs(world):
    return (world.folder / "runs").read_text().split()


def kinds(events):
    return [told.kind for told in events.of(Notice)]


def flushes(world):
    return (world.folder / "home" / "client.log").read_text().count("The flush of Drive")


def test_a_retry_finds_the_variables_of_before_its_cell(world, events):
    manager = world.manager()
    manager.run_cell(note("first") + "steps = [1]")
    manager.run_cell(lose_once() + "assert steps == [1]", retries=1, listener=events)
    assert runs(world) == ["first"]
    assert kinds(events).count("from_first_line") == 1


@pytest.mark.parametrize("uploaded", range(5))
def test_a_row_of_cells_with_retries_ends_as_an_unbroken_one(world, events, uploaded):
    """Only the first waits for a flush. Drive has taken the saves before `uploaded` of the rest."""
    manager = world.manager()
    manager.run_cell("steps = []")
    for step in range(4):
        manager.run_cell(note(str(step)) + f"steps.append({step})", retries=1)
        if step < uploaded:
            world.drive.upload_seconds = 0
            world.drive.sync()
    assert flushes(world) == 1
    manager.run_cell(lose_once() + "assert steps == [0, 1, 2, 3]", retries=1, listener=events)
    assert runs(world) == list("0123" + "0123"[max(uploaded - 1, 0) :])
    assert "replaying" in kinds(events)


@pytest.mark.parametrize("is_uploaded", [True, False])
def test_another_client_goes_on_only_if_drive_has_the_cells_before(world, is_uploaded):
    with world.manager() as notebook:
        notebook.run_cell("steps = []")
        notebook.run_cell("steps.append(1)", retries=1)
        world.drive.upload_seconds = 0
        code = "machine.sync()" * is_uploaded + lose_once() + note("last") + "assert steps == [1]"
        with pytest.raises(KeyboardInterrupt):
            notebook.run_cell(code, retries=1, listener=interrupt_the_retry)
    if is_uploaded:
        world.manager().resume()
        assert runs(world) == ["last"]
    else:
        with pytest.raises(CellError, match="took the work of the cells before"):
            world.manager().resume()


def interrupt_the_retry(event):
    if isinstance(event, Notice) and event.kind == "retrying":
        raise KeyboardInterrupt


def test_cells_that_run_again_may_fail_again_or_be_cut_off_themselves(world):
    manager = world.manager()
    with pytest.raises(RemoteError):
        manager.run_cell("steps = [0]; 1 / 0", retries=2)
    second_run = f"if (machine.root.parent / 'lost-it').exists(): exec({lose_once('again')!r})\n"
    manager.run_cell(second_run + "steps.append(1)", retries=2)
    manager.run_cell(lose_once() + "assert steps == [0, 1]", retries=2)
    assert world.fates == ["reclaimed", "reclaimed", None]


@pytest.mark.parametrize("between", ["plain cell", "discard", "self-release", "fresh restart"])
def test_no_cell_runs_again_whose_work_was_saved_or_given_up(world, between):
    manager = world.manager()
    manager.run_cell(note("once"), retries=1)
    if between == "plain cell":
        manager.run_cell("")
    elif between == "discard":
        manager.stop(discard=True)
    elif between == "self-release":
        world.clock.advance(1000)
    else:
        manager.restart(fresh=True)
    manager.run_cell(lose_once(), retries=1)
    assert runs(world) == ["once"]


def test_a_cell_is_resumed_by_another_client_with_its_options(world, monkeypatch):
    monkeypatch.setenv("TOKEN", "a-long-secret-value")
    code = note("cell") + lose_once() + "assert secrets['TOKEN']; machine.workspace = workspace"
    with pytest.raises(RuntimeLostError) as lost:
        world.manager().run_cell(code, project="p", hardware="T4", secrets=["TOKEN"], stop=True)
    assert [step.call for step in lost.value.remedies] == ["resume"]
    (recipe,) = (world.folder / "home").rglob("recipe.json")
    assert "a-long-secret-value" not in recipe.read_text()
    assert json.loads(recipe.read_text())["order"]["code"] == code

    morning = world.manager()
    done = morning.resume()
    assert (type(done), done.stop.runtime_cleanup) == (CellResult, "verified")
    last = list(world.machines.values())[-1]
    assert (last.hardware.accelerator, last.workspace.name) == ("T4", "p")
    assert runs(world) == ["cell", "cell"]
    with pytest.raises(InvalidRequestError, match="No cell, job or sweep is waiting"):
        morning.resume()


@pytest.mark.parametrize("kind", ["script", "detached cell"])
def test_a_job_is_resumed_with_its_arguments(world, events, kind):
    manager, code = world.manager(), note("job") + lose_once()
    if kind == "script":
        script = world.script(code + "print(arguments)")
        first = manager.run_script(script, ["--lr", "1"], follow=False)
        script.write_text(script.read_text() + "\n")
    else:
        first = manager.detach_cell(code)
    with pytest.raises(InvalidRequestError, match="is still"):
        manager.resume(first.id)
    world.clock.advance(100)

    job = manager.resume(listener=events)
    assert (job.status, runs(world)) == ("completed", ["job", "job"])
    assert (job.log_tail, "edited" in kinds(events)) == (
        ("('--lr', '1')\n", True) if kind == "script" else ("", False)
    )
    with pytest.raises(InvalidRequestError, match="has completed"):
        manager.resume(job.id)


def test_a_job_whose_end_was_only_unknown_is_not_run_by_a_resume(world, events):
    manager = world.manager()
    first = manager.run_script(world.script(note("job") + "clock.sleep(50)"), follow=False)
    world.clock.advance(1200)
    assert manager.job(first.id).status == "unknown"
    job = manager.resume(listener=events)
    assert (job.id, job.status, runs(world)) == (first.id, "completed", ["job"])


def test_code_that_holds_a_secret_is_not_kept_for_a_resume(world, monkeypatch):
    monkeypatch.setenv("TOKEN", "another-long-secret")
    manager = world.manager()
    with pytest.raises(RuntimeLostError):
        manager.run_cell(lose_once() + "'another-long-secret'", secrets=["TOKEN"])
    with pytest.raises(InvalidRequestError, match="it held a secret"):
        manager.resume()


@pytest.mark.parametrize("how", ["retries", "resume"])
@pytest.mark.parametrize("again", [False, True])
def test_a_sweep_goes_on_with_the_trials_that_are_left(world, how, again):
    world.drive.upload_seconds = 0
    code = f"""
open(machine.root.parent / 'runs', 'a').write(arguments[-1] + ' ')
if arguments[-1] == '2' and (machine.root.parent / 'armed').exists():
    clock.sleep(100)
    machine.sync()
    exec({lose_once()!r})
"""
    manager, grid, script = world.manager(), {"n": [1, 2, 3]}, world.script(code)
    if again:
        manager.sweep(script, grid)
        (world.folder / "runs").unlink()
    (world.folder / "armed").touch()
    with pytest.MonkeyPatch.context() as patches:
        sync = staticmethod(world.drive.sync)
        patches.setattr("tests.simulation.machine.SimulatedMachine.sync", sync, raising=False)
        sweep = manager.sweep(script, grid, again=again, retries=int(how == "retries"))
        if how == "resume":
            assert sweep.jobs[0].status == "interrupted"
            sweep = world.manager().resume()
    assert [trial.status for trial in sweep.trials] == ["completed"] * 3
    assert [run for run in runs(world) if run != "3"] == ["1", "2", "2"]
    assert world.live == []


@pytest.mark.parametrize("kind", ["cell", "script"])
def test_work_with_retries_starts_while_something_keeps_writing(world, monkeypatch, kind):
    def flush_and_write(path):
        flush(path)
        with (world.live[0].layout.workspace("default") / "server.log").open("a") as log:
            log.write("alive\n")

    manager, flush = world.manager(), drive_mount.flush_drive
    manager.run_cell("steps = []")
    monkeypatch.setattr(drive_mount, "flush_drive", flush_and_write)
    if kind == "cell":
        manager.run_cell(note("it"), retries=1)
    else:
        manager.run_script(world.script(note("it")), retries=1)
    assert (runs(world), flushes(world)) == (["it"], 1 + (kind == "script"))


@pytest.mark.parametrize("how", ["older release", "rollback", "fresh restart"])
def test_no_cell_runs_again_after_a_release_whose_checkpoint_lacks_it(world, monkeypatch, how):
    manager, other = world.manager(), world.manager()
    manager.run_cell("(workspace / 'file').touch()")
    (before,) = manager.save()
    with monkeypatch.context() as older:
        if how == "older release":  # It neither saves first nor lists the cells that it holds.
            older.setattr(Release, "call", as_an_older_release)
            older.setattr(ProjectKernel, "write_log", lambda self: None)
        manager.run_cell(note("once"), retries=1)
        if how == "rollback":
            other.restore(before.snapshot, replace=True)
        elif how == "fresh restart":
            other.restart(fresh=True)
        world.clock.advance(1200)
    assert world.fates == ["self-released"]
    manager.run_cell("", retries=1)
    assert runs(world) == ["once"]


def as_an_older_release(release, request, send):
    return None if isinstance(request, calls.SaveBeforeWork) else send(request)


def test_a_cell_that_ends_differently_when_it_runs_again_stops_the_retry(world):
    manager = world.manager()
    manager.run_cell("assert not (machine.root.parent / 'lost-it').exists()", retries=1)
    with pytest.raises(CellError, match=r"ended differently.*AssertionError"):
        manager.run_cell(note("last") + lose_once(), retries=1)
    assert runs(world) == ["last"]
    manager.run_cell("", retries=1)


def test_work_that_a_retry_has_completed_is_not_run_again(world):
    manager, script = world.manager(), world.script(note("job") + lose_once("job"))
    manager.run_cell(note("cell") + lose_once(), retries=1)
    jobs = [manager.run_script(script, retries=1, request_id="once") for _ in range(2)]
    assert (jobs[0].id, jobs[1].status) == (jobs[1].id, "completed")
    with pytest.raises(InvalidRequestError, match="No cell, job or sweep is waiting"):
        manager.resume()
    for job in manager.jobs(cells=True):
        with pytest.raises(InvalidRequestError, match=r"has completed|has been run again"):
            manager.resume(job.id)
    assert runs(world) == ["cell", "cell", "job", "job"]
    assert not list((world.folder / "home").rglob("recipe.json"))


def test_a_cell_that_failed_at_once_can_be_resumed_by_its_id(world):
    manager = world.manager()
    with pytest.raises(RemoteError):
        manager.run_cell("mended", caller=Caller(world.folder))
    (failed,) = manager.jobs(cells=True)
    manager.run_cell("mended = True")
    assert isinstance(manager.resume(failed.id), CellResult)


@pytest.mark.parametrize("outputs", [(), ("steps",)])
def test_a_cell_whose_work_a_timed_save_has_is_not_run_again(world, outputs):
    def sleep_through_its_end(deliver):
        reply = deliver()
        if world.fates == [None] and (world.folder / "runs").exists():
            world.live[0].capture("default")
            world.live[0].run_timer()
            world.drive.sync()
            world.drive.reclaim()
        return reply

    manager, world.drive.upload_seconds = world.manager(), 0
    manager.run_cell("steps = []")
    world.saboteur = sleep_through_its_end
    with pytest.raises(TransferError, match="cell completed") if outputs else nullcontext():
        manager.run_cell(note("cell") + "steps.append(1)", retries=1, outputs=outputs)
    assert (runs(world), world.fates) == (["cell"], ["reclaimed", None])
    manager.run_cell("assert steps == [1]")


def test_a_sweep_that_its_limit_ended_unseen_is_not_retried(world):
    def sleep_through_the_limit(event):
        if isinstance(event, Output) and world.fates == [None]:
            world.clock.advance(1000)

    manager, script = (
        world.manager(max_seconds=300),
        world.script(note("trial") + "clock.sleep(400)"),
    )
    sweep = manager.sweep(script, {"n": [1, 2]}, retries=1, listener=sleep_through_the_limit)
    assert (runs(world), world.live) == (["trial"], [])
    assert [(job.status, job.troubles) for job in sweep.jobs] == [("interrupted", ())]
