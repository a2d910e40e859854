"""The morning after a runtime has gone: what it cost, and what is known with nothing rented."""

import pytest

from colab_persist_ext import RuntimeLostError
from colab_persist_ext.presentation.tables import history_table, projects_table
from tests.simulation.drive import simulated_with_drive
from tests.simulation.world import simulated

HOUR = 3600
STEPS = """
for step in range(1000):
    (workspace / 'step').write_text(str(step))
    clock.sleep(10)
"""


@pytest.fixture
def world(tmp_path):
    with simulated_with_drive(tmp_path) as world:
        world.runs_scripts_here, world.drive.upload_seconds = True, 0
        yield world


def start(world, **settings):
    with world.manager(**settings) as manager:
        return manager.run_script(world.script(STEPS), follow=False)


def seconds_paid_for(manager, project="default"):
    rows = [row for row in manager.spending().rows if row.project == project]
    return sum(row.working_seconds + row.idle_seconds for row in rows)


def test_the_hours_after_a_watched_loss_cost_nothing(world):
    start(world)
    world.watch(100)
    world.drive.reclaim()
    world.clock.advance(5 * HOUR)
    assert 80 < seconds_paid_for(world.manager()) < 130


def test_an_unseen_loss_ends_at_the_last_sign_of_life_until_its_checkpoint_is_read(world):
    job, morning = start(world), world.manager(budget_units=100)
    for _ in range(10):
        world.clock.advance(60)
    world.drive.sync()
    world.drive.reclaim()
    world.clock.advance(5 * HOUR)
    assert (seconds_paid_for(morning) < 30, morning.spending().rows[0].is_estimate) == (True, True)
    assert morning.spending().month_units > 2 * 5  # The budget assumes the worst meanwhile.

    morning.run_cell("", stop=True)
    assert morning.job(job.id).status == "interrupted"
    assert 500 < seconds_paid_for(morning) < 700
    assert morning.spending().month_units < 0.5


def test_a_cell_that_was_cut_off_while_the_laptop_slept_does_not_count_the_sleep(tmp_path):
    def sleep_through_the_loss(deliver):
        if world.live and world.live[0].supervisor and world.live[0].kernels and not has_slept:
            has_slept.append(world.reclaim())
            world.clock.advance(4 * HOUR)
            raise ConnectionError
        return deliver()

    with simulated(tmp_path) as world:
        manager, has_slept = world.manager(), []
        manager.run_cell("clock.sleep(15)")
        world.saboteur = sleep_through_the_loss
        with pytest.raises(RuntimeLostError, match="went away during this cell"):
            manager.run_cell("clock.sleep(100)")
        assert manager.job("last").status == "interrupted"  # This store can be read from here.
        assert seconds_paid_for(manager) < 60


def test_with_drive_out_of_reach_what_was_last_seen_is_shown_with_its_age(world):
    job = start(world)
    world.watch(200)
    world.drive.reclaim()
    world.clock.advance(3 * HOUR)

    morning = world.manager()
    assert "last seen running 3.0 h ago, and had last saved" in morning.job(job.id).detail
    history = morning.checkpoints()
    assert [each.durability for each in history.checkpoints] == ["pending_drive_flush"]
    assert "what was last seen, 3.0 h ago" in history_table(history).text
    assert "unknown" in projects_table(morning.projects()).text
    assert len(world.machines) == 1


def test_a_store_that_cannot_be_read_is_not_called_empty(world):
    morning = world.manager()
    shown = history_table(morning.checkpoints()).text + projects_table(morning.projects()).text
    assert "o runtime is up to read Drive" in shown
    assert "0 checkpoints" not in shown
    assert "no projects" not in shown
