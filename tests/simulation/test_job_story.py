"""A job's states, what is known of its end after a reclaim, and the log that tells of both."""

import pytest

from colab_persist_ext import RuntimeLostError
from colab_persist_ext.events import Notice
from colab_persist_ext.manager.connection.stores import Stores
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.ledger.job_states import JobChange, JobState
from colab_persist_ext.manager.ledger.rows import JobRow
from colab_persist_ext.manager.lifecycle.stopping import Stopping

COUNT = "open(machine.root.parent / 'runs', 'a').write('x')\n"


@pytest.fixture
def manager(world):
    world.runs_scripts_here = True
    return world.manager()


@pytest.fixture
def unreadable(monkeypatch):
    """As with the Drive mount, which only a runtime can read."""
    monkeypatch.setattr(Stores, "direct", lambda *_: None)


def runs(world):
    return len((world.folder / "runs").read_text())


def test_a_change_that_is_late_does_nothing_and_one_that_is_early_is_a_fault(tmp_path, sandbox):
    ledger = Ledger(tmp_path, "local")
    row = ledger.add(JobRow("id", "local", "default", "p", "script", "job.py", "me", True))
    assert ledger.change(row, JobChange.CLOSE_RUNTIME) == row
    assert "cannot CLOSE_RUNTIME while it is WAITING" in (sandbox / "attempts.txt").read_text()
    (sandbox / "attempts.txt").unlink()

    steps = [
        (JobChange.PLACE, {"allocation": "a"}),
        (JobChange.SEND, {}),
        (JobChange.SEE_RUNNING, {}),
        (JobChange.LOSE_SIGHT, {}),
        (JobChange.END, {"status": "interrupted", "troubles": ("reclaimed",)}),
        (JobChange.END, {"status": "completed", "troubles": ()}),
    ]
    states = [ledger.change(row, change, **fields).state for change, fields in steps]
    assert [row.state, *states] == list(JobState)
    for change, fields in steps:
        assert ledger.change(row, change, **fields).status == "completed"
    ledger.close()


def test_a_status_tells_a_running_cell_from_one_queued_behind_it(world, manager):
    first = manager.detach_cell("clock.sleep(500)")
    world.clock.advance(2)
    second = manager.detach_cell("clock.sleep(500)")
    world.clock.advance(2)
    status = manager.status()
    for jobs in (status.jobs, manager.glance(status).jobs):
        assert {job.id: job.status for job in jobs} == {first.id: "running", second.id: "queued"}
    world.reclaim()


@pytest.mark.parametrize(("asleep", "status"), [(0, "interrupted"), (100, "unknown")])
@pytest.mark.parametrize("kind", ["cell", "script"])
def test_without_a_checkpoint_only_work_that_was_just_seen_counts_as_cut_off(
    world, manager, unreadable, kind, asleep, status
):
    code = f"clock.sleep({asleep}); machine.end('reclaimed')"
    if kind == "cell":
        with pytest.raises(RuntimeLostError, match="unknown" if asleep else "during this cell"):
            manager.run_cell(code)
        return

    def sleep_then_lose_it(event):
        if getattr(event, "kind", "") == "stream":
            world.clock.advance(asleep)
            world.reclaim()

    job = manager.run_script(
        world.script("print(1); clock.sleep(900)"), listener=sleep_then_lose_it
    )
    assert job.status == status
    manager.run_cell("")
    job = manager.known_job(job.id)
    assert (job.status, job.troubles) == ("interrupted", ("reclaimed",))


def test_a_retry_does_not_run_a_job_that_ended_just_before_the_reclaim(
    world, manager, unreadable, events
):
    def lose_it_once_it_has_ended(event):
        events(event)
        if getattr(event, "kind", "") == "stream" and world.fates == [None]:
            world.clock.advance(10)
            world.reclaim()

    script = world.script(COUNT + "print(1); clock.sleep(8)")
    job = manager.run_script(script, retries=2, listener=lose_it_once_it_has_ended)
    assert (job.status, job.troubles, runs(world)) == ("completed", (), 1)
    assert "already_ended" in [told.kind for told in events.of(Notice)]


@pytest.mark.parametrize("kind", ["cell", "script"])
def test_work_is_run_once_more_for_each_retry(world, manager, kind):
    code = COUNT + "clock.sleep(5); machine.end('reclaimed')"
    if kind == "cell":
        with pytest.raises(RuntimeLostError):
            manager.run_cell(code, retries=2)
    else:
        assert manager.run_script(world.script(code), retries=2).status != "completed"
    assert (runs(world), world.live) == (3, [])


def test_work_whose_runtime_was_discarded_is_not_retried(world, manager, monkeypatch):
    monkeypatch.setattr(Stopping, "_refuse_if_busy", lambda *_: None)  # As if it did not answer.

    def discard(event):
        if getattr(event, "kind", "") == "stream":
            world.manager().stop(discard=True)

    job = manager.run_script(
        world.script("print(1); clock.sleep(900)"), retries=2, listener=discard
    )
    assert (job.status != "completed", world.fates) == (True, ["released"])


def test_the_log_tells_the_story_with_durations(world, manager):
    manager.run_script(world.script(""), stop=True)
    log = (world.folder / "home" / "client.log").read_text()
    story = [
        "Asking for L4: done after",
        "was requested and is granted",
        "for boot: done after",
        "for prepare: done after",
        "was WAITING and is SENDING",
        "A final save of 'default': done after",
        "and is ENDED (completed)",
        "for seal: done after",
        "was releasing and is released",
        "The call run_script: done after",
    ]
    places = [log.index(words) for words in story]
    assert places == sorted(places)
    assert "look_at_job" not in log


def test_a_job_moves_on_from_a_runtime_that_had_gone_unnoticed(world, manager):
    manager.run_cell("")
    world.clock.advance(1200)
    assert world.fates == ["self-released"]
    job = manager.wait(manager.detach_cell(COUNT).id)
    assert (job.status, runs(world)) == ("completed", 1)
