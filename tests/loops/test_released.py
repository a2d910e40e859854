"""Loops that were cut off under each stored format, from frozen samples. Never write one again.

For `released`, commit 228d644 ran `PROGRAM` as `program.py`, saved at every turn, and was cut off
at tick 10. For `format-2`, the bench ran `WITH_TENSORS` in the same way.
"""

import shutil
from pathlib import Path

import pytest

from colab_persist_ext.vm.loops import folders

SAMPLE = Path(__file__).with_name("samples") / "released"
PROGRAM = """
import random
random.seed(1)
model, log = {"w": 1.0}, []
for _ in resumable(range(3), model):
    tick(); model["w"] += random.random()
first = model["w"]
for epoch in resumable(range(3), model, log):
    log.append([epoch])
    for n in resumable(range(4), model, log):
        tick(); model["w"] *= 1 + n * random.random(); log[-1].append(n)
result = first, model, log
"""
WITH_TENSORS = """
import torch
weight, log = torch.ones(1, requires_grad=True), []
for epoch in resumable(range(3)):
    for n in resumable(range(4)):
        tick(); (loss := weight * (n + epoch)).backward(); log.append(weight.grad.item())
result = log, loss.item()
"""


def test_it_goes_on_and_says_that_it_could_not_check(bench):
    unbroken, total = bench.run(PROGRAM, is_plain=True), bench.ticks
    shutil.copytree(SAMPLE, bench.loops, dirs_exist_ok=True)
    folders.cut_off_all(bench.loops)
    assert (bench.run(PROGRAM), bench.ticks) == (unbroken, total - 9)
    assert "`for n in resumable(range(4), model, log)` goes on at turn 3." in bench.said
    assert "not exact: an earlier release saved this loop" in bench.said
    assert (bench.run(PROGRAM), bench.ticks) == (unbroken, total)


def test_it_can_be_cut_off_again_before_and_after_its_first_new_save(bench):
    unbroken = bench.run(PROGRAM, is_plain=True)
    shutil.copytree(SAMPLE, bench.loops, dirs_exist_ok=True)
    folders.cut_off_all(bench.loops)
    assert bench.run(PROGRAM, cut=1) is bench.run(PROGRAM, cut=5) is None
    assert (bench.run(PROGRAM), bench.ticks) == (unbroken, 2)


@pytest.mark.usefixtures("_torch")
def test_the_second_format_goes_on_exactly(bench):
    unbroken = bench.run(WITH_TENSORS, is_plain=True)
    shutil.copytree(SAMPLE.with_name("format-2"), bench.loops, dirs_exist_ok=True)
    assert (bench.run(WITH_TENSORS), bench.ticks) == (unbroken, 3)
    assert "as saved" in bench.said
    assert "not exact" not in bench.said
