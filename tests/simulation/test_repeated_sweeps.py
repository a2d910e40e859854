"""A sweep that is run again finds today's files, and points only to outputs that exist."""

import argparse
import json
from dataclasses import asdict

import pytest

from colab_persist_ext.manager.jobs.grid import Grid
from colab_persist_ext.manager.transfers.work import Order
from colab_persist_ext.presentation.tables import trials_table

GRID = {"n": [1, 2]}


@pytest.fixture
def script(world):
    return world.script(
        "import os\n"
        "open(os.environ['COLAB_OUTPUT_DIR'] + '/result.json', 'w').write(open('data').read())"
    )


def set_data(manager, version):
    manager.run_cell(f"(workspace / 'data').write_text('{{\"version\": {version}}}')")


def test_each_runtime_has_the_files_as_they_are_now(world, script):
    manager = world.manager()
    for version in (1, 2):
        set_data(manager, version)
        done = manager.sweep(script, GRID, runtimes=2, again=True)
        assert [row["version"] for row in done.rows] == [version] * 2
        assert len({trial.project for trial in done.trials}) == 2


def test_a_run_that_was_cut_off_goes_on_in_the_copy_that_it_had(world):
    world.runs_scripts_here = True
    manager, flag = world.manager(), world.folder / "go"
    script = world.script(f"import os\nif not os.path.exists({str(flag)!r}): clock.sleep(100)")
    cut_off = manager.sweep(script, GRID, runtimes=2, follow=False)
    world.settle()
    for machine in world.live:
        machine.end("reclaimed")
    flag.touch()
    done = manager.sweep(script, GRID, runtimes=2)
    assert [(trial.project, trial.status) for trial in done.trials] == [
        (trial.project, "completed") for trial in cut_off.trials
    ]


@pytest.mark.parametrize("stop", [True, False])
def test_outputs_that_were_deleted_are_not_pointed_to(world, script, stop):
    manager = world.manager()
    set_data(manager, 1)
    first, second = manager.sweep(script, GRID).trials
    manager.run_cell(f"import shutil; shutil.rmtree(workspace / {first.folder!r})", stop=stop)
    assert manager.sweep(script, GRID).trials == (first.without_outputs(), second)


def test_nor_are_those_of_a_copy_that_was_removed(world, script):
    manager = world.manager()
    set_data(manager, 1)
    first, second = manager.sweep(script, GRID, runtimes=2).trials
    manager.remove_project(second.project)
    assert manager.sweep(script, GRID, runtimes=2).trials == (first, second.without_outputs())


def test_a_loss_that_diverged_is_shown(world, script):
    manager = world.manager()
    set_data(manager, "NaN")
    done = manager.sweep(script, {"n": [1]})
    assert (str(done.rows[0]["version"]), "NaN" in trials_table(done.trials).text) == ("nan", True)
    json.dumps(asdict(done), allow_nan=False)


def test_argparse_gets_each_value_of_the_grid(script):
    parser, values = argparse.ArgumentParser(), ["-1e-3", "--fast", "-", "1", "a=b"]
    parser.add_argument("--v")
    trials = Grid(Order(script=str(script), grid={"v": values}), None).trials
    assert [parser.parse_args(trial.arguments).v for trial in trials] == values
