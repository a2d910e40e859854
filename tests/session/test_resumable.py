"""`resumable` in this process: a run is cut off by an exception, and its folder is kept."""

import random

import numpy as np
import pytest

from colab_persist_ext import InvalidRequestError, resumable
from colab_persist_ext.protocol.layout import Layout
from colab_persist_ext.protocol.records import Policy, Setup
from colab_persist_ext.protocol.terms import Terms
from colab_persist_ext.vm import captures
from colab_persist_ext.vm.loops import folders, loop, trail


class Reclaim(BaseException):
    pass


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs `program(tick)`. Every turn is saved, and the tick numbered `cut` never returns."""
    layout = Layout(tmp_path)
    layout.create()
    Terms.propose(layout.setup, Setup("folder", None, Policy(), 0))
    layout.loops("p").mkdir(parents=True)
    monkeypatch.setenv("COLAB_STATE", str(layout.state("p")))
    monkeypatch.setenv("COLAB_RUN_ID", "run")
    monkeypatch.setattr(loop, "_LOOK_SECONDS", -1)
    for name in ("is_due", "is_rested"):
        monkeypatch.setattr(captures.CapturePace, name, True)

    def run(program, cut=None):
        def tick():
            run.ticks += 1
            if run.ticks == cut:
                raise Reclaim

        run.ticks, was_cut_off = 0, False
        try:
            return program(tick)
        except Reclaim:
            was_cut_off = True
        finally:
            trail.end_cell(None)
            if folders.running(layout.loops("p"), "run").exists():
                folders.end(layout.loops("p"), "run", was_cut_off)

    return run


def phases(tick):
    random.seed(1)
    np.random.seed(1)
    weights, log = np.zeros(3), []
    for _ in resumable(range(3), weights):
        tick()
        weights += random.random()
    best = weights.copy()
    for epoch in resumable(range(3), weights, log):
        order = np.random.permutation(4)
        log.append([epoch])
        for n in resumable(order, weights):
            tick()
            weights *= 1 + n * random.random()
        for _ in resumable(range(9), log):
            tick()
            log[-1].append(random.random())
            if len(log[-1]) == 3:
                break
    for _ in range(2):
        for _ in resumable("ab", log):
            tick()
            log.append(np.random.rand())
    tick()
    return weights.tolist(), best.tolist(), log, random.random()


@pytest.mark.parametrize("cut", range(1, 27))
def test_a_run_that_is_cut_off_anywhere_ends_as_an_unbroken_one(run, cut):
    unbroken, total = run(phases), run.ticks
    assert run(phases, cut) is None
    assert run(phases) == unbroken
    assert run.ticks <= total - cut + 2  # The turn that was cut, and one that ended in a break.


def test_it_goes_on_again_and_again_and_says_so_once_each_time(run, capsys):
    unbroken, runs = run(phases), 1
    while (result := run(phases, cut=5)) is None:
        runs += 1
    assert result == unbroken
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == runs - 1 > 4
    assert lines[0] == "resumable: going on at turn 1 of 3, turn 2 of 4, as saved."
    assert (run(phases), run.ticks) == (unbroken, 26)


def test_a_loop_of_another_length_starts_afresh_and_says_so(run, capsys):
    def counting(length):
        def program(tick):
            seen = []
            for n in resumable(range(length), seen):
                tick()
                seen.append(n)
            return seen

        return program

    run(counting(5), cut=4)
    assert (run(counting(6)), run.ticks) == ([*range(6)], 6)
    assert "was cut off at turn 4 of 5, but its code or length" in capsys.readouterr().err
    assert (run(counting(5)), run.ticks) == ([*range(5)], 5)


def test_a_loop_that_had_completed_leaves_another_ones_state_alone(run, capsys):
    def first(tick):
        for _ in resumable(range(4)):
            tick()

    def second(tick):
        for _ in resumable(range(4)):
            tick(), "another body"

    run(first)
    run(second, cut=4)
    run(first)
    assert (run.ticks, capsys.readouterr().err) == (4, "")
    run(second)
    assert run.ticks == 1


def test_off_a_runtime_it_is_the_iterable_and_still_checks_its_state():
    steps = range(3)
    assert resumable(steps, [], {}, np.zeros(1), random.Random(), np.random.default_rng()) is steps
    with pytest.raises(InvalidRequestError, match="of type int in place"):
        resumable(steps, 0)


@pytest.mark.usefixtures("_torch")
@pytest.mark.parametrize("options", [{}, {"generator": 7}, {"num_workers": 1}], ids=str)
def test_a_shuffled_loader_with_dropout_and_accumulation_goes_on_bit_for_bit(run, options):
    import torch

    def training(tick):
        torch.manual_seed(0)
        data = torch.utils.data.TensorDataset(torch.randn(12, 4))
        own = {"generator": torch.Generator().manual_seed(7)} if "generator" in options else options
        loader = torch.utils.data.DataLoader(data, 2, shuffle=True, **own)
        model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1))
        optimizer, losses = torch.optim.Adam(model.parameters()), []
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        for _ in resumable(range(3), model, optimizer, scheduler):
            for (batch,) in resumable(loader, losses):
                tick()
                (loss := model(batch).square().mean()).backward()
                losses.append(loss.item())
                if len(losses) % 2 == 0:
                    optimizer.step()
                    optimizer.zero_grad()
            scheduler.step()
        return model[1].weight.tolist(), losses

    unbroken = run(training)
    for cut in (4, 7, 6):
        assert run(training, cut) is None
    assert (run(training), run.ticks) == (unbroken, 4)
