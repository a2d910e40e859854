"""Queued cells through reclaims, with no notebook, on a Drive that uploads late."""

import json

import pytest

from colab_persist_ext import RuntimeLostError, RuntimeUnreachableError
from colab_persist_ext.events import Notice
from colab_persist_ext.manager.results import Caller, QueuedCell
from tests.simulation.drive import simulated_with_drive
from tests.simulation.test_going_on import note, runs

HOUR = 3600


@pytest.fixture
def world(tmp_path, monkeypatch):
    with simulated_with_drive(tmp_path) as world:
        world.runs_scripts_here = True
        reclaim = staticmethod(world.drive.reclaim)
        monkeypatch.setattr(
            "tests.simulation.machine.SimulatedMachine.reclaim", reclaim, raising=False
        )
        yield world


def step(name, lose=False):
    """With `lose`, its runtime is taken the first time that it runs."""
    flag = f"(machine.root.parent / 'lost-{name}')"
    loss = f"if not {flag}.exists(): {flag}.touch(); machine.reclaim()\n"
    return f"{note(name)}{loss * lose}steps.append({name!r})"


def run_all(world, first, *behind, retries, **options):
    """The first cell is cut off, and the notebook loses its network before it can retry."""

    def listen(event):
        if isinstance(event, Notice) and event.kind == "retrying":
            raise RuntimeUnreachableError("The network is down.")

    cells = [QueuedCell(f"key{n}", code, n, retries) for n, code in enumerate(behind)]
    caller = Caller(world.folder, "a.ipynb", request="first", queued=lambda: cells)
    with world.manager() as manager:
        manager.run_cell("steps = []")
        manager.save()
        with pytest.raises(RuntimeUnreachableError if retries else RuntimeLostError):
            manager.run_cell(first, retries=retries, caller=caller, listener=listen, **options)


def steps(world):
    file = world.folder / "steps.json"
    world.manager().run_cell(f"open({str(file)!r}, 'w').write(__import__('json').dumps(steps))")
    return "".join(json.loads(file.read_text()))


@pytest.mark.parametrize("is_uploaded", [True, False])
def test_the_watcher_ends_a_queue_as_an_unbroken_one(world, monkeypatch, is_uploaded):
    """A save that Drive had not taken is made up for by running its cell again."""

    def reclaim():
        if is_uploaded:
            world.drive.upload_seconds = 0
            world.drive.sync()
        world.drive.reclaim()

    monkeypatch.setattr("tests.simulation.machine.SimulatedMachine.reclaim", staticmethod(reclaim))
    run_all(world, step("a", lose=True), step("b"), step("c", lose=True), step("d"), retries=1)
    assert world.watch()
    assert world.fates == ["reclaimed", "reclaimed", "self-released"]
    assert "".join(runs(world)) == ("aabccd" if is_uploaded else "aabcabcd")
    assert steps(world) == "abcd"


def test_nothing_follows_an_error_and_the_runtime_goes(world):
    run_all(world, step("a", lose=True), step("b") + "; 1 / 0", step("c"), retries=2)
    assert world.watch()
    assert ("".join(runs(world)), world.fates) == ("aab", ["reclaimed", "self-released"])
    statuses = [job.status for job in world.manager().jobs(cells=True)]
    assert statuses == ["failed", "completed", "interrupted"]


def test_a_queued_cell_has_its_own_retries_and_no_more(world):
    always_lost = note("b") + "machine.reclaim()"
    run_all(world, step("a", lose=True), always_lost, step("c"), retries=2)
    assert world.watch(HOUR)
    assert runs(world).count("b") == 3
    assert (world.live, "c" in runs(world)) == ([], False)


def test_resume_runs_the_cell_and_then_those_behind_it(world):
    run_all(world, step("a", lose=True), step("b"), step("c"), retries=0)
    world.manager().resume()
    assert ("".join(runs(world)), steps(world)) == ("aabc", "abc")


def test_a_queued_cell_that_holds_a_secret_is_never_written_down(world, monkeypatch, events):
    monkeypatch.setenv("TOKEN", "a-very-secret-word")
    behind = step("b"), "key = 'a-very-secret-word'", step("c")
    run_all(world, step("a", lose=True), *behind, retries=0, secrets=["TOKEN"])
    files = (path for path in (world.folder / "home").rglob("*") if path.is_file())
    assert not any(b"a-very-secret-word" in path.read_bytes() for path in files)
    world.manager().resume(listener=events)
    assert steps(world) == "ab"
    assert "held a secret" in events.told


def test_the_morning_tells_of_a_whole_queue_in_one_line(world, events):
    run_all(world, step("a", lose=True), step("b"), step("c"), step("d") + "; 1 / 0", retries=1)
    world.watch(1)  # It starts the retry, and then the computer sleeps.
    world.clock.advance(8 * HOUR)
    assert world.live == []
    manager = world.manager()
    manager.run_cell("assert steps == list('abcd')", listener=events)
    (told,) = (event.text for event in events.of(Notice) if event.kind == "cell_settled")
    assert told.startswith("The queued cells ran up to")
    assert "which is failed. ZeroDivisionError" in told
    statuses = [job.status for job in manager.jobs(cells=True)]
    assert statuses == ["failed", "completed", "completed", "completed", "interrupted"]


def test_a_store_that_breaks_in_the_night_stops_no_cell(world):
    breaks = "machine.supervisor._storage.state = lambda: 'broken'"
    run_all(world, step("a", lose=True), f"{step('b')}; {breaks}", step("c"), retries=1)
    world.watch(1)
    world.clock.advance(HOUR)
    assert ("".join(runs(world)), len(world.live)) == ("aabc", 1)


def test_cancelling_a_queued_cell_ends_the_queue(world):
    run_all(world, step("a", lose=True), step("b"), step("c"), retries=1)
    world.watch_seconds = 0.1
    world.watch(0.01)
    world.settle()
    manager = world.manager()
    last = manager.job("last")
    assert (last.status, manager.cancel(last.id).status) == ("queued", "cancelled")
    world.clock.advance(HOUR)
    assert ("".join(runs(world)), world.live) == ("aa", [])
