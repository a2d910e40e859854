"""What runtimes cost, and the month's budget. On the controlled clock, at 2 units an hour."""

from datetime import datetime

import pytest

from colab_persist_ext import AllocationRefusedError
from colab_persist_ext.presentation.tables import spending_chart, spending_table


@pytest.fixture
def world(world):
    """It begins at 23:30 on the tenth of a month."""
    world.clock.advance(datetime(2100, 3, 10, 23, 30).timestamp() - world.clock.time())
    return world


def minutes(row):
    return row.day[-2:], row.project, round(row.working_seconds / 60), round(row.idle_seconds / 60)


def test_time_is_split_by_day_and_project_into_working_and_idle(world, events):
    manager = world.manager(checkpoint_seconds=600)
    manager.run_cell("clock.sleep(2400)", project="a", hardware="T4")
    manager.run_cell("clock.sleep(600)", project="b")
    world.clock.sleep(600)
    manager.stop(listener=events)
    assert "It was up 60 min, which cost about 2.00 units." in events.told

    spending = manager.spending()
    assert list(map(minutes, spending.rows))[-2:] == [("11", "a", 10, 5), ("11", "b", 10, 5)]
    assert minutes(spending.rows[0]) == ("10", "a", 30, 0)
    assert sum(row.units for row in spending.rows) == pytest.approx(2, abs=0.01)
    assert not any(row.is_estimate for row in spending.rows)
    assert spending_table(spending).text.splitlines()[-2].split() == [
        "Total",
        "50",
        "min",
        "10",
        "min",
        "2.00",
    ]
    assert spending_chart(spending).count("2100-03-1") == 2
    assert [row.day for row in manager.spending(900).rows] == ["2100-03-11"] * 2


def test_a_runtime_that_left_unwatched_is_an_estimate_near_the_truth(world):
    manager = world.manager(idle_seconds=300)
    manager.run_cell("clock.sleep(600)")
    world.clock.sleep(320)
    assert world.fates == ["self-released"]
    world.clock.advance(3 * 86400)
    (row,) = (spending := manager.spending()).rows
    assert (minutes(row), row.is_estimate) == (("10", "default", 10, 5), True)
    assert "0.50 *" in spending_table(spending).text


def test_runtimes_share_the_budget_and_leave_at_its_cap_with_no_client(world, events):
    manager = world.manager(budget_units=1, idle_seconds=86400, checkpoint_seconds=600)
    manager.run_cell("x = 1", project="a")
    world.clock.sleep(600)
    manager.run_cell("y = 2", project="b", runtime="second")
    world.clock.sleep(450)
    assert any(text.kind == "budget" for text in manager.status().runtimes[0].warnings)
    manager.run_cell("pass", project="a", listener=events)
    assert "of this month's budget of 1 units" in events.told
    manager.close()

    world.clock.sleep(130)
    assert world.fates == [None, None]
    world.clock.sleep(40)
    assert world.fates == ["self-released"] * 2
    with pytest.raises(AllocationRefusedError, match="budget of 1 units is spent"):
        manager.start()
    assert len(world.machines) == 2

    world.clock.advance(25 * 86400)
    manager.run_cell("assert y == 2", project="b")


def test_unsaved_work_outlasts_the_budget(world):
    manager = world.manager(budget_units=0.1, max_workspace_gib=1e-9)
    manager.run_cell("(workspace / 'large').write_text('too large to save')")
    world.clock.sleep(400)
    assert world.fates == [None]


@pytest.mark.parametrize(
    ("setting", "value", "truth"),
    [
        ("budget_units", 0.1, 60),
        ("max_seconds", 60, 60),
        ("max_units", 0.1, 60),
        pytest.param("idle_seconds", 10800, 230, marks=pytest.mark.slow),
    ],
)
def test_a_limit_that_changes_under_a_runtime_is_in_its_estimate(world, setting, value, truth):
    manager = world.manager(idle_seconds=1200, checkpoint_seconds=600)
    manager.run_cell("clock.sleep(3000)")
    world.clock.sleep(600)
    setattr(manager, setting, value)
    manager.start()
    manager.close()
    while world.fates == [None]:
        world.clock.sleep(60)
    lived = (world.clock.time() - datetime(2100, 3, 10, 23, 30).timestamp()) / 60
    assert lived == pytest.approx(truth, abs=12)
    world.clock.advance(86400)
    assert sum(row.units for row in manager.spending().rows) == pytest.approx(truth / 30, abs=0.05)
