"""What a user meets who goes on working while the watcher is there."""

import pytest

from colab_persist_ext import (
    AllocationRefusedError,
    ProviderError,
    RuntimeUnreachableError,
    SessionManager,
    SignInError,
)
from colab_persist_ext.events import Output, ignore
from colab_persist_ext.manager.cells.run import CellRun
from colab_persist_ext.manager.ledger.rows import JobRow
from colab_persist_ext.manager.results import Caller, QueuedCell
from tests.simulation.drive import simulated_with_drive
from tests.simulation.machine import SimulatedMachine
from tests.simulation.test_going_on import note
from tests.simulation.test_watching import (  # noqa: F401
    HOUR,
    WORK,
    detach,
    reclaim_after_a_look,
    runs,
    world,
)
from tests.simulation.world import SimulatedProvider

# ruff: noqa: F811


@pytest.fixture
def on_drive(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with simulated_with_drive(tmp_path) as world:
        world.runs_scripts_here, world.drive.upload_seconds = True, 0
        yield world


class Watcher:
    """One that stays between its looks, as a real one does."""

    def __init__(self, world):
        self._world = world
        (self._watch, *_) = world.manager()._parts.ledger.watches()
        world.managers.append(manager := SessionManager(**self._watch.settings))
        manager._is_the_watchers = True
        self._lookout = manager._parts.lookout

    def look(self, seconds=5):
        for _ in range(seconds // 5):
            self._lookout.look(self._watch, lambda project: {}, ignore)
            self._world.clock.advance(5)
        return self._lookout.outlook(self._watch)


def lose_the_link_during_a_cell(world, monkeypatch, notebook, error, **options):
    """The cell is on record and runs on, and the notebook no longer follows it."""

    def follow(run, inbox):
        run._listener.note_running(None)
        raise error

    with monkeypatch.context() as patches:
        patches.setattr(CellRun, "_follow", follow)
        patches.setattr(CellRun, "_interrupt", lambda *_: None)
        with pytest.raises(type(error)):
            notebook.run_cell(WORK, caller=Caller(world.folder, "a.ipynb"), **options)


def test_a_fetch_does_not_make_the_watcher_a_user_who_keeps_the_runtime_up(world):
    detach(world, fetch=["result"])
    Watcher(world).look(120)
    assert (world.folder / "result").exists()
    world.manager().run_cell("pass", stop=True)
    assert world.fates == ["released"]


def test_it_does_not_put_back_a_limit_that_was_raised_since(world):
    with world.manager(max_seconds=50) as manager:
        job = manager.run_script(world.script(WORK), follow=False)
        manager.max_seconds = HOUR
        manager.job(job.id)
    assert world.watch()
    assert world.manager().job(job.id).status == "completed"


def test_a_client_with_no_limits_does_not_lift_those_of_a_retry(world):
    detach(world, settings={"max_seconds": 60}, retries=1)
    with world.manager() as other:
        other.detach_cell("pass", project="other")
    reclaim_after_a_look(world)
    assert world.watch()
    assert (runs(world), world.manager().job("last").status) == (["run", "run"], "interrupted")


@pytest.mark.parametrize("arguments", [[], ["other"]])
def test_work_that_the_user_has_started_anew_is_not_retried_too(world, arguments):
    detach(world, retries=2)
    reclaim_after_a_look(world)
    detach(world, retries=2, arguments=arguments)
    assert world.watch()
    assert len(runs(world)) == 2 + len(arguments)


def test_two_jobs_that_are_alike_and_are_lost_together_both_go_on(world):
    for _ in range(2):
        detach(world, retries=1)
    reclaim_after_a_look(world)
    assert world.watch()
    assert [job.status for job in world.manager().jobs()][:2] == ["completed"] * 2


def test_it_fetches_nothing_for_the_jobs_of_an_earlier_release(world):
    old = detach(world, fetch=["result"], stop=True)
    world.clock.advance(HOUR)
    with world.manager() as manager:
        ledger = manager._parts.ledger
        ledger.update(ledger.get(JobRow, old.id), chain="")
        manager.detach_cell("pass", project="other")
    assert world.watch()
    assert not (world.folder / "result").exists()
    assert world.manager().job(old.id).files == (str(world.folder / "result"),)


def test_work_that_it_has_not_seen_for_days_keeps_no_computer_awake(world, monkeypatch):
    def refuse(*_):
        raise SignInError("Sign in again.")

    detach(world, retries=1)
    monkeypatch.setattr(SimulatedProvider, "machines", refuse)
    watcher = Watcher(world)
    assert watcher.look().has_retries
    world.clock.advance(49 * HOUR)
    outlook = watcher.look()
    assert (outlook.has_work, outlook.has_retries) == (False, False)


def test_it_ends_although_an_open_notebook_has_lost_sight_of_a_cell(world, monkeypatch):
    detach(world)
    outage = RuntimeUnreachableError("The network is down.")
    lose_the_link_during_a_cell(world, monkeypatch, world.manager(), outage, project="other")
    world.reclaim()
    assert world.watch(HOUR)


def test_a_cell_that_was_interrupted_is_not_retried_even_if_it_ran_on(world, monkeypatch):
    lose_the_link_during_a_cell(world, monkeypatch, world.manager(), KeyboardInterrupt(), retries=1)
    world.reclaim()
    assert world.watch(HOUR)
    assert len(world.machines) == 1


def test_the_quick_cells_of_another_notebook_leave_a_running_one_on_record(world, monkeypatch):
    outage = RuntimeUnreachableError("The network is down.")
    lose_the_link_during_a_cell(world, monkeypatch, world.manager(), outage, retries=1)
    with world.manager() as other:
        for _ in range(25):
            other.run_cell("pass", project="b", runtime="b", caller=Caller(world.folder, "b.ipynb"))
        other.stop(runtime="b")
    assert len(world.manager()._parts.ledger.select(JobRow, project="default")) == 1


def test_a_retry_that_an_outage_delays_is_told_of_once_and_truly(world, monkeypatch, events):
    def refuse(*_):
        asked_at.append(world.clock.time())
        raise ProviderError("Not now.")

    asked_at = []
    detach(world, retries=1)
    reclaim_after_a_look(world)
    monkeypatch.setattr(SimulatedProvider, "check", refuse)
    world.watch(600, listener=events)
    assert (events.told.count("cannot go on yet"), "not started" in events.told) == (1, False)
    assert 3 < len(asked_at) < 15


def sweep_on_two_runtimes(world):
    script = world.script("print('begun'); clock.sleep(100)")
    with world.manager() as manager:
        return manager.sweep(script, {"n": [1, 2]}, runtimes=2, follow=False, retries=1)


def test_following_one_share_of_a_sweep_costs_the_other_no_rental(on_drive):
    def look(event):
        if isinstance(event, Output):
            on_drive.watch(200)

    sweep = sweep_on_two_runtimes(on_drive)
    on_drive.manager().job(sweep.jobs[0].id, follow=True, listener=look)
    assert on_drive.watch()
    assert on_drive.fates == ["released"] * 2


def test_a_stop_calls_off_a_sweep_that_has_lost_all_its_runtimes(world):
    sweep_on_two_runtimes(world)
    for machine in world.live:
        machine.end("reclaimed")
    world.manager().stop()
    assert world.watch()
    assert world.fates == ["reclaimed"] * 2


def test_a_sweep_that_its_limit_ended_unseen_does_not_go_on(on_drive):
    script = on_drive.script(note("trial") + "clock.sleep(400)")
    with on_drive.manager(max_seconds=300) as manager:
        manager.sweep(script, {"n": [1, 2]}, follow=False, retries=1)
    on_drive.clock.advance(1000)
    assert on_drive.watch()
    assert (runs(on_drive), on_drive.live) == (["trial"], [])


class RunAll:
    """Three cells. The computer sleeps during the first, and the third is reclaimed once."""

    def __init__(self, world, monkeypatch, at_waking=None):
        def sleep(run, inbox):
            monkeypatch.setattr(CellRun, "_follow", follow)
            run._listener.note_running(None)
            run._while_running(run._request.generation)
            world.clock.advance(HOUR)
            if at_waking:
                raise at_waking
            run._runtime.control.report()

        def reclaim():
            monkeypatch.setattr(SimulatedMachine, "reclaim", staticmethod(lambda: None))
            if drive := getattr(world, "drive", None):
                drive.sync()
            (drive or world).reclaim()

        follow, self._world, self.notebook = CellRun._follow, world, world.manager()
        monkeypatch.setattr(CellRun, "_follow", sleep)
        monkeypatch.setattr(SimulatedMachine, "reclaim", staticmethod(reclaim), raising=False)
        codes = note("a"), note("b"), note("c") + "machine.reclaim()"
        self._cells = [QueuedCell(f"key{n}", code, n, 1) for n, code in enumerate(codes)]

    def run_next(self):
        cell = self._cells.pop(0)
        caller = Caller(self._world.folder, "a.ipynb", request=cell.key, queued=lambda: self._cells)
        self.notebook.run_cell(cell.code, retries=1, caller=caller)


@pytest.mark.parametrize("store", ["world", "on_drive"])
def test_a_notebook_that_wakes_retries_its_queue_alone(store, request, monkeypatch):
    run_all = RunAll(world := request.getfixturevalue(store), monkeypatch)
    for _ in range(3):
        run_all.run_next()
        world.watch(10)
    assert "".join(runs(world)) == "abcc"


def give_up_on_a_queue(world, monkeypatch):
    run_all = RunAll(world, monkeypatch, RuntimeUnreachableError("The network is down."))
    with pytest.raises(RuntimeUnreachableError):
        run_all.run_next()
    return run_all.notebook


def test_it_goes_on_with_a_queue_that_an_open_notebook_has_given_up_and_looked_at(
    world, monkeypatch
):
    give_up_on_a_queue(world, monkeypatch).jobs()
    assert world.watch(HOUR)
    assert "".join(runs(world)) == "abcc"


def test_a_stop_calls_off_the_queued_cells_that_are_not_yet_on_record(world, monkeypatch):
    give_up_on_a_queue(world, monkeypatch).stop()
    assert world.watch(HOUR)
    assert world.fates == ["reclaimed"]


def test_a_queue_whose_retry_has_failed_waits_for_its_user(on_drive, monkeypatch):
    def refuse(*_):
        raise AllocationRefusedError("None is in stock.")

    notebook = give_up_on_a_queue(on_drive, monkeypatch)
    with monkeypatch.context() as shortage:
        shortage.setattr(SimulatedProvider, "check", refuse)
        assert on_drive.watch()
    notebook.detach_cell("pass")
    assert on_drive.watch()
    assert "".join(runs(on_drive)) == "abc"
    notebook.resume()
    assert "".join(runs(on_drive)) == "abcc"


def test_many_quick_calls_start_one_watcher(world):
    detach(world)
    manager = world.manager(start_watcher=True)
    for _ in range(5):
        manager.jobs()
    assert len(world.new_watchers) == 1


def test_a_follower_waits_for_the_watcher_that_it_has_started(world, monkeypatch):
    def start_when_waited_for(event):
        if "Waiting for a new runtime" in getattr(event, "text", "") and not world.live:
            world.watch(5)

    job = detach(world, retries=1)
    reclaim_after_a_look(world)
    follower = world.manager(start_watcher=True)
    assert follower.job(job.id, follow=True, listener=start_when_waited_for).status == "completed"


def test_a_damaged_note_of_the_watchers_address_stops_no_call(world):
    job = detach(world)
    (world.folder / "home" / "watcher.json").write_bytes(b"\0" * 20)
    assert world.manager().job(job.id, follow=True).status == "completed"
