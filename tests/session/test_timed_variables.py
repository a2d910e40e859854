"""A reclaim costs one interval of a session at most, with no change to the user's code."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from colab_persist_ext import KernelCrashedError, RuntimeLostError
from colab_persist_ext.protocol.records import label_of
from tests.session import saved
from tests.support.sites import printed
from tests.support.waiting import until

pytestmark = pytest.mark.slow

TRAIN = """
def train():
    model = {"weight": 0, "bias": 0}
    for step in range(1, 10**9):
        model["weight"] += 1
        for _ in range(3):
            time.sleep(0.002)
        model["bias"] += 1
        history.append(step)
"""


def reclaim_during(site, manager, code, when):
    with ThreadPoolExecutor() as pool:
        running = pool.submit(manager.run_cell, code)
        try:
            until(lambda: running.done() or when(), 200)
        finally:
            site.reclaim()
        with pytest.raises(RuntimeLostError):
            running.result()


def test_a_loop_is_captured_between_two_turns_with_its_functions_locals(site, events):
    manager = site.manager(checkpoint_seconds=1)
    manager.run_cell(f"import time; history = []{TRAIN}")
    reclaim_during(site, manager, "train()", lambda: "train.model" in saved.names(site))

    code = "print(len(history), *colab_locals['train']['model'].values())"
    manager.run_cell(code, listener=events)
    steps, weight, bias = map(int, events.printed.split())
    assert steps == weight == bias > 0
    assert re.search(
        r"`train\(\)` was cut off, and the variables are from \d+ s into it", events.told
    )
    assert "colab_locals['train']['model']" in events.told


def test_an_idle_kernel_is_captured_and_later_cells_are_named(local, events):
    manager = local.manager(checkpoint_seconds=0.3)
    manager.run_cell("early = 1")
    until(lambda: "early" in saved.names(local))
    manager.checkpoint_seconds = 600
    manager.run_cell("late = 2")
    local.reclaim()
    manager.run_cell("print(early, 'late' in dir())", listener=events)
    assert events.printed == "1 False\n"
    assert "lack the work of these cells, so run them again: `late = 2`." in events.told


@pytest.mark.parametrize("wait", ["!sleep 600", "__import__('time').sleep(600)"])
def test_a_cell_that_waits_does_not_hold_back_what_came_before(local, wait):
    manager = local.manager(checkpoint_seconds=0.3)
    reclaim_during(local, manager, f"kept = 5\n{wait}", lambda: "kept" in saved.names(local))
    assert printed(manager, "print(kept)") == "5\n"


def test_a_crashed_kernel_says_what_it_has_and_which_cell_it_lost(local, events):
    manager = local.manager(checkpoint_seconds=0.3)
    manager.run_cell("kept = 5")
    until(lambda: "kept" in saved.names(local))
    with pytest.raises(KernelCrashedError):
        manager.run_cell("kept = 6; __import__('os')._exit(1)")
    manager.run_cell("print(kept)", listener=events)
    assert events.printed == "5\n"
    assert "os…` was cut off, and the variables are from before it." in events.told


def test_a_restart_without_variables_is_not_undone_by_a_late_capture(local):
    manager = local.manager(checkpoint_seconds=0.1)
    manager.run_cell("gone = 1")
    manager.restart(fresh=True)
    manager.restart()
    assert printed(manager, "print('gone' in dir())") == "False\n"


def test_a_limit_is_told_after_the_cell_that_crosses_it(local, events):
    manager = local.manager(max_variables_gib=0.001)
    manager.run_cell("small = bytes(1000)", listener=events)
    assert "leave out" not in events.told
    manager.run_cell("large = bytes(2_000_000)", listener=events)
    manager.run_cell("pass", listener=events)
    assert events.told.count("Checkpoints will leave out large, since") == 1

    manager.max_variables_gib = None
    (checkpoint,) = manager.save(listener=events)
    assert "0 files, 2 variables of 1.9 MiB" in events.told
    assert checkpoint.session_size > 2_000_000


def test_a_value_that_will_not_load_is_named_at_the_save_and_does_no_harm(local, events):
    code = """
class Picky(Exception):
    def __init__(self, a, b): super().__init__(a)
class Log:
    def __init__(self): self.name = "log"; open("log", "w").write("kept")
    def __setstate__(self, state): open("log", "w")
error, log = Picky(1, 2), Log()
"""
    manager = local.manager()
    manager.run_cell(code)
    manager.save(listener=events)
    assert re.search(r"failed a trial load: error \(TypeError: [^;]*'b'\)\.", events.told)
    assert (local.workspace() / "log").read_text() == "kept"


@pytest.mark.parametrize(
    "line",
    [
        "login('hunter2-key')",
        "%env KEY=hunter2",
        "!git clone https://me:hunter2@host/x",
        "!X=hunter2 y",
    ],
)
def test_what_names_a_cell_in_a_checkpoint_holds_no_typed_in_key(line):
    assert "hunter2" not in label_of(line)
    assert label_of(line).startswith(line[:2])
