"""Every line that a user reads on the main paths, with the default store."""

import pytest

from colab_persist_ext.events import Receipt
from colab_persist_ext.manager import receipts
from colab_persist_ext.protocol.records import CellMark, Preparation, ProjectSave, Variables
from tests.simulation.test_going_on import lose_once, world  # noqa: F401

WORK = "(workspace / 'model').write_text('weights'); epoch = 3"


def test_an_ordinary_day(world, screen, check_snapshot):  # noqa: F811
    manager = world.manager(project="demo")
    screen.step("The first cell", manager.run_cell, WORK, hardware="T4")
    screen.step("The second", manager.run_cell, "epoch += 1")
    (early,) = screen.step("A save", manager.save)
    manager.run_cell("rows = (n for n in [1])")
    screen.step("A save of what cannot be saved", manager.save)
    manager.run_cell("del rows")
    screen.step("A restart", manager.restart)
    screen.step("A rollback", manager.restore, early.snapshot, replace=True)
    screen.step("A stop", manager.stop)
    screen.step("A stop of nothing", manager.stop)
    screen.step("A cell after a stop", manager.run_cell, "epoch += 1")
    world.clock.advance(1000)
    screen.step("A cell after a long pause", manager.run_cell, "epoch += 1")
    check_snapshot(screen.lines)


def test_a_reclaim(world, screen, check_snapshot):  # noqa: F811
    manager = world.manager()
    manager.run_cell(WORK)
    manager.save()
    manager.run_cell("epoch = 4")
    screen.step("During a cell", manager.run_cell, f"# Train{lose_once()}")
    screen.step("The next cell", manager.run_cell, "pass")
    screen.step("A resume", manager.resume)
    screen.step("With --retries", manager.run_cell, f"# Train{lose_once('again')}", retries=1)
    check_snapshot(screen.lines)


def test_mistakes(world, screen, check_snapshot):  # noqa: F811
    manager = world.manager(project="vision")
    screen.step("A save with no runtime", manager.save)
    screen.step("Unknown hardware", manager.run_cell, "pass", hardware="H101")
    manager.run_cell(WORK, hardware="T4")
    manager.save()
    screen.step("Other hardware", manager.run_cell, "pass", hardware="A100")
    screen.step("A look at a mistyped project", manager.files, project="visoin")
    screen.step("Work in a mistyped project", manager.run_cell, "pass", project="visoin")
    screen.step("A file that is not there", manager.files, "modle")
    screen.step("A restore over files", manager.restore)
    screen.step("A secret that is not set", manager.run_cell, "pass", secrets=["NO_SUCH_TOKEN"])
    screen.step("Nothing to resume", manager.resume)
    screen.step("A cell that takes too long", manager.run_cell, "clock.sleep(9)", timeout=2)
    check_snapshot(screen.lines)


@pytest.fixture
def checkpoint(world):  # noqa: F811
    manager = world.manager()
    manager.run_cell(WORK)
    return manager.save()[0]


def test_a_fine_tune_comes_back(checkpoint, screen, check_snapshot):
    variables = Variables(
        names=("model", "trainer"),
        saved_at=checkpoint.created_at - 40,
        from_hub={"org/model": 14 << 30},
        during_cell=True,
        running_locals=("train.step",),
        settings=("working directory", "$KMP_INIT_AT_FORK", "torch settings"),
        newer_cells=(CellMark("0123456789", "train()", checkpoint.created_at - 100),),
    )
    ready = Preparation("", "", True, variables=variables, packages=("peft", "trl"))
    cut_off = receipts.CutOff("0123456789", "train()", "step 121 of 500")
    restore = list(receipts.restored(ready, checkpoint, "Runtime 'default' went away.", cut_off))

    screen.lines.append("## Its save")
    for event in receipts.saved([ProjectSave(checkpoint, variables=variables)]):
        screen(event)
    screen.lines.append("\n## The next cell")
    for event in restore:
        screen(event)
    screen.lines.append("\n## A retry")
    with receipts.in_one_line(screen, is_retry=True) as listener:
        for event in [Receipt("provision", "Runtime 'default' is ready."), *restore]:
            listener(event)
    check_snapshot(screen.lines)
