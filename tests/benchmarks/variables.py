"""Saving variables against dill, how that grows, and what timed captures cost a training loop."""

import statistics
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import dill
import numpy as np

from colab_persist_ext.vm.values import save_namespace
from tests.support.sites import Site, printed

TRAINING = """
import time, torch
torch.set_num_threads(1)
model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(8)))
optimizer, batch = torch.optim.Adam(model.parameters()), torch.randn(32, 1024)
def steps_in(seconds):
    steps, end = 0, time.monotonic() + seconds
    while time.monotonic() < end:
        optimizer.zero_grad(); model(batch).square().mean().backward(); optimizer.step()
        steps += 1
    return steps
"""


def seconds(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def saver(variables, folder):
    shell = SimpleNamespace(user_ns=variables, user_ns_hidden={})
    return lambda: save_namespace(shell, folder, max_bytes=None, secrets=["hf_0123456789"])


def unchanged_arrays(folder):
    variables = {f"a{n}": np.random.rand(8 << 20) for n in range(16)}
    save, ours, theirs = saver(variables, folder / "arrays"), [], []

    def dump():
        with (folder / "dill").open("wb") as file:
            dill.dump(variables, file)

    save()
    for variables["step"] in range(5):
        ours.append(seconds(save))
        theirs.append(seconds(dump))
    ours, theirs = statistics.median(ours), statistics.median(theirs)
    print(f"1 GiB unchanged: {ours:.2f} s, dill {theirs:.2f} s, ratio {ours / theirs:.2f}")


def growth(folder):
    few, many = (
        min(
            seconds(saver({f"v{n}": [n] for n in range(count)}, folder / f"{count}-{run}"))
            for run in range(3)
        )
        for count in (1600, 16000)
    )
    print(f"1,600 variables: {few:.2f} s, 16,000: {many:.2f} s, ratio {many / few:.1f}")


def slowdown(folder):
    steps = {True: [], False: []}
    with Site(folder / "home") as site:
        manager = site.manager(checkpoint_gib_per_hour=1000)
        manager.run_cell(TRAINING)
        for is_on in (False, True) * 3:
            manager.save_variables, manager.checkpoint_seconds = is_on, 10
            steps[is_on].append(int(printed(manager, "print(steps_in(30))")))
        count = len(manager.checkpoints().checkpoints)
    lost = 1 - sum(steps[True]) / sum(steps[False])
    print(f"Training with a capture every 10 s: {lost:.1%} slower ({steps}, {count} checkpoints)")


if __name__ == "__main__":
    for measure in (unchanged_arrays, growth, slowdown):
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(scratch))
