"""Where a running loop is stopped for a capture. This thread stands for the cell's."""

import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from colab_persist_ext.vm.agent.safe_points import SafePoints


@contextmanager
def captures(look, impatient=False):
    """Yields what `look()` saw at each safe point, while one is sought every few milliseconds."""
    seen, is_seeking = [], False

    def arrive(frame):
        nonlocal is_seeking
        seen.append(look())
        is_seeking = False

    def seek(number, frame):
        nonlocal is_seeking
        if impatient or not is_seeking:
            is_seeking = True
            points.seek(frame, impatient)

    points = SafePoints(lambda frame: frame.f_code.co_name.startswith("users_"), arrive)
    before = signal.signal(signal.SIGVTALRM, seek)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.003, 0.003)
    try:
        yield seen
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
        points.give_up()


def test_the_outermost_loop_is_preferred():
    cells = [0] * 2000

    def users_loop():
        while len(seen) < 40:
            for n in range(len(cells)):
                cells[n] += 1

    with captures(lambda: len(set(cells))) as seen:
        users_loop()
    assert set(seen) == {1}
    assert sys.gettrace() is None


def test_an_outer_loop_that_never_comes_round_gives_way_to_the_next():
    pair = [0, 0]

    def users_loop():
        for _ in range(1):
            while len(seen) < 10:
                pair[0] += 1
                sum(range(1000))
                pair[1] += 1

    with captures(lambda: pair[0] - pair[1], impatient=True) as seen:
        users_loop()
    assert set(seen) == {0}


def test_a_short_inner_loop_is_part_of_one_step_however_slow_it_is():
    pair = [0, 0]

    def users_loop():
        for _ in range(1):
            while len(seen) < 5:
                for _ in range(5):
                    pair[0] += 1
                    sum(range(200_000))
                pair[1] += 5

    with captures(lambda: pair[0] - pair[1], impatient=True) as seen:
        users_loop()
    assert set(seen) == {0}


def test_a_debuggers_trace_is_left_alone():
    def debugger(frame, event, argument):
        return None

    def users_loop():
        for _ in range(300):
            sum(range(10_000))

    sys.settrace(debugger)
    try:
        with captures(sys.gettrace):
            users_loop()
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(None)


@pytest.mark.usefixtures("_torch")
def test_a_librarys_loop_is_stopped_after_the_step_its_scheduler_and_its_counter():
    import torch

    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.Adam(model.parameters())
    scheduler, steps = torch.optim.lr_scheduler.StepLR(optimizer, 10), []

    def fit():
        while len(seen) < 40:
            for _ in range(2):
                model(torch.ones(4)).backward()
            optimizer.step()
            for parameter in model.parameters():
                parameter.grad = None
            scheduler.step()
            steps.append(1)

    def look():
        return {int(optimizer.state[model.weight]["step"]), scheduler.last_epoch, len(steps)}

    def users_cell():
        fit()

    unhooked = torch.optim.Optimizer._optimizer_step_code
    with captures(look) as seen:
        users_cell()
    assert {len(counts) for counts in seen} == {1}
    assert torch.optim.Optimizer._optimizer_step_code is unhooked


SECOND_CALL_DURING_THE_FIRST = """
import sys, threading
from colab_persist_ext.vm.agent.threads import MainThread

def callback(frame):
    if not calls:
        calls.append(threading.Thread(target=main.request_call))
        sys.settrace(lambda *_: None)
        calls[0].start(), calls[0].join()
        (lambda: None)()

calls, main = [], MainThread(callback)
threading.Thread(target=main.request_call).start()
while not calls:
    __import__("time").sleep(0.01)
"""


def test_a_call_that_is_requested_during_another_does_not_hang_a_traced_cell():
    subprocess.run([sys.executable, "-c", SECOND_CALL_DURING_THE_FIRST], check=True, timeout=60)
