"""The step and the curves that a run writes down, against the numbers that it kept itself."""

import math
import signal

import pytest

from colab_persist_ext.protocol.courses import live_file, read_course
from colab_persist_ext.vm.loops import logbook

LOSSES = """
import math
losses, history = [], {"accuracy": [], "names": []}
for epoch in resumable(range(3), losses, history):
    for n in resumable(range(4)):
        tick(); losses.append(1 / (len(losses) + 1))
    history["accuracy"].append(epoch / 4); history["names"].append("epoch")
result = losses
"""


def course_of(bench):
    return read_course(live_file(bench.layout, "p", "run"))


def curves_of(bench):
    return {curve.name: curve for curve in course_of(bench).curves}


@pytest.fixture
def at_each_turn(monkeypatch):
    monkeypatch.setattr(logbook, "_WRITE_SECONDS", 0)


def test_lists_of_numbers_become_curves_under_their_own_names(bench):
    losses = bench.run(LOSSES)
    curves = curves_of(bench)
    assert list(curves) == ["losses", "accuracy"]
    assert curves["losses"].x == tuple(range(1, 13))
    assert curves["losses"].y == pytest.approx(losses, rel=1e-4)
    assert curves["accuracy"].y == (0, 0.25, 0.5)
    assert (course_of(bench).step, course_of(bench).went_on_from) == ("turn 3 of 3", "")


@pytest.mark.usefixtures("at_each_turn")
def test_the_step_names_each_loop_that_is_running(bench):
    bench.run(
        "from tests.loops.test_logbook import read_course; import os, pathlib",
        "file = pathlib.Path(os.environ['COLAB_STATE']).parent / 'courses/run.json'",
        "result = []\nfor a in resumable('xy'):\n for b in resumable('xy'):\n"
        "  emit(read_course(file).step)",
    )
    assert bench.effects == [f"turn {a} of 2, turn {b} of 2" for a in (1, 2) for b in (1, 2)]


def test_a_run_that_goes_on_says_from_where(bench):
    bench.run(LOSSES, cut=7)
    losses = bench.run(LOSSES)
    course, curve = course_of(bench), curves_of(bench)["losses"]
    assert f"going on at {course.went_on_from}, as saved" in bench.said
    assert curve.went_on_at == (len(losses) - bench.ticks,) != (0,)
    assert curve.y == pytest.approx(losses, rel=1e-4)


def test_a_break_leaves_the_turn_that_it_was_in(bench):
    bench.run("for result in resumable(range(9)):\n if result == 4: break")
    assert course_of(bench).step == "turn 5 of 9"


def test_odd_lists_do_no_harm_and_run_none_of_the_programs_code(bench):
    bench.run(
        """
import numpy as np
class Loud(float):
    def __float__(self): emit("read"); return 0.0
odd = [float("nan"), float("inf"), 10**400, np.float32(0.5), np.int8(3)]
loud, mixed, empty, flags = [Loud(1)], [1, "a"], [], [True]
for result in resumable(range(2), odd, loud, mixed, empty, flags, [2.5]): pass
"""
    )
    assert {name: curve.y for name, curve in curves_of(bench).items()} == {
        "odd": (None, None, None, 0.5, 3),
        "list 6": (2.5,),
    }
    assert not bench.effects


@pytest.mark.parametrize("count", [1, 2, 160, 161, 162, 323, 100_001])
def test_a_curve_is_a_bounded_even_sample_with_both_ends(count):
    numbers, traces = [math.sin(n) for n in range(count)], logbook.Traces()
    for n, number in enumerate(numbers, 1):
        traces.add("step", n, {"loss": number})
    for (curve,) in traces.curves(), logbook.curves_in({"loss": numbers}):
        assert min(count, 80) <= len(curve.x) <= 162
        assert (curve.x[0], curve.x[-1]) == (1, count)
        assert len({b - a for a, b in zip(curve.x, curve.x[1:-1], strict=False)}) <= 1
        assert curve.y == pytest.approx([numbers[x - 1] for x in curve.x], rel=1e-4)


def test_a_disk_that_fails_does_not_reach_the_program(bench):
    live_file(bench.layout, "p", "run").parent.write_text("in the way")
    assert len(bench.run(LOSSES)) == 12


def test_a_timeout_of_the_programs_own_is_not_swallowed(bench, monkeypatch):
    def on_alarm(*_):
        raise TimeoutError("too slow")

    before = signal.signal(signal.SIGUSR1, on_alarm)
    monkeypatch.setattr(logbook, "write_atomically", lambda *_: signal.raise_signal(signal.SIGUSR1))
    try:
        with pytest.raises(TimeoutError):
            bench.run(LOSSES)
    finally:
        signal.signal(signal.SIGUSR1, before)
