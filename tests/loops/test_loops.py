"""`resumable` in this process. A program that is cut off must end as it does in plain Python."""

import json
import random
import signal
import sys

import pytest

from colab_persist_ext import CheckpointError, InvalidRequestError, NewerFormatError, resumable
from colab_persist_ext.vm.loops import folders, progress, runs
from tests.loops.programs import try_out

PHASES = """
import random, numpy as np
random.seed(1); np.random.seed(1)
weights, log = np.zeros(3), []
for _ in resumable(range(3), weights):
    tick(); weights += random.random()
best = weights.copy()
for epoch in resumable(range(3), weights, log):
    log.append([epoch])
    for n in resumable(np.random.permutation(4), weights):
        tick(); weights *= 1 + n * random.random()
    for _ in resumable(range(9), log):
        tick(); log[-1].append(random.random())
        if len(log[-1]) == 3: break
for _ in range(2):
    for _ in resumable("ab", log):
        tick(); log.append(np.random.rand())
tick()
result = weights.tolist(), best.tolist(), log, random.random()
"""
TRAIN = """
def train(step):
    model = {"w": 0}
    for _ in resumable(range(6), model):
        tick(); model["w"] += step
    return model["w"]
"""
COUNTING = """
seen = []
for n in resumable(range({}), seen):
    tick(); seen.append(n)
result = seen
"""
EXACT = {
    "folds": TRAIN + "result = [train(fold + 1) for fold in range(4)]",
    "code between the runs of a loop": """
model, result = {"w": 0}, []
for epoch in range(4):
    for _ in resumable(range(6), model):
        tick(); model["w"] += 1
    result.append(model["w"])
""",
    "an order that the outer turn draws": """
import numpy as np
rng, result = np.random.default_rng(0), []
for epoch in resumable(range(3), rng, result):
    for n in resumable(rng.permutation(6), rng, result):
        tick(); result.append(int(n))
""",
    "a plain object in a list": """
class Model: steps = 0
model = Model()
for _ in resumable(range(20), [model]):
    tick(); model.steps += 1
result = model.steps
""",
    "numbers and objects that nobody named, in a function": """
def main():
    total, best, seen = 0, None, []
    for n in resumable(range(20)):
        tick(); total += n; seen.append(n)
        if n == 3: best = seen[:]
    return total, best, seen, n
result = main()
""",
    "a view that outlasts its turn": """
import numpy as np
table = np.zeros((2, 2))
for n in resumable(range(20)):
    if n == 1: row = table[1]
    if n > 0: row += n
    tick()
result = table.tolist()
""",
    "an object that the loop lets go of": """
first = [0]; waiting = [first]
for n in resumable(range(20)):
    tick()
    if waiting: waiting.pop().append(1)
result = first
""",
    "progress bars, logs and files": """
import io, logging, os
from tqdm import tqdm
log, result = logging.getLogger("training"), []
for epoch in tqdm(resumable(range(4)), file=io.StringIO()):
    bar = tqdm(range(5), file=io.StringIO())
    for i, n in resumable(enumerate(bar)):
        tick(); result.append((i, n)); bar.set_postfix(n=n); log.debug("step")
        with open(os.devnull, "w") as file: file.write("step")
""",
    "a frame and an estimator": """
import numpy as np, pandas as pd
from sklearn.linear_model import SGDRegressor
frame = pd.DataFrame({"x": np.arange(4.0), "y": np.arange(4.0)})
model = alias = SGDRegressor(random_state=0)
for n in resumable(range(12), model):
    tick(); model.partial_fit(frame[["x"]].to_numpy(), frame["y"]); frame.loc[n % 4, "y"] += 1
result = alias.coef_.tolist(), frame["y"].tolist()
""",
}
NEVER = {
    "result = [(tick(), x) for x in resumable(range(20))]": "Write a `for` statement",
    "result = [(tick(), x) for _ in 'a' for x in resumable(range(20))]": "Write a `for` statement",
    "for result in enumerate(zip(resumable(range(20)), range(20))): tick()": "Put it outermost",
    "def items():\n    for x in resumable(range(20)): yield tick(), x\n"
    "result = list(items())": "Loop over the generator",
}


def assert_goes_on(bench, *cells):
    """It is cut off two ticks before its end."""
    unbroken, total = bench.run(*cells, is_plain=True), bench.ticks
    assert bench.run(*cells, cut=total - 2) is None
    assert bench.said == ""
    assert bench.run(*cells) == unbroken, bench.said
    assert "not exact" not in bench.said
    assert bench.ticks == 3


@pytest.mark.parametrize("seeds", [range(n, n + 50) for n in range(0, 200, 50)], ids=str)
def test_no_random_program_differs_in_silence(bench, seeds):
    outcomes = {seed: try_out(bench, seed) for seed in seeds}
    assert {seed: verdict for seed, (verdict, _) in outcomes.items() if verdict.isupper()} == {}
    assert list(outcomes.values()).count(("exact", True)) > len(seeds) / 3


def test_random_programs_catch_a_loop_that_does_not_check(bench, monkeypatch):
    monkeypatch.setattr(progress.Progress, "doubt", lambda self, reason: None)
    assert any(try_out(bench, seed)[0] == "DIFFERED IN SILENCE" for seed in range(100))


@pytest.mark.parametrize("name", EXACT)
def test_it_goes_on_at_the_turn_that_was_cut_off(bench, name):
    assert_goes_on(bench, EXACT[name])


def test_it_goes_on_again_and_again_and_says_where(bench):
    unbroken, total, told = bench.run(PHASES, is_plain=True), bench.ticks, []
    while (result := bench.run(PHASES, cut=6)) is None:
        told.append(bench.said)
        assert len(told) < 10
    assert result == unbroken
    assert told[1].splitlines() == [
        "resumable: `for _ in resumable(range(3), weights)` had finished, and its results are "
        "back.",
        "resumable: going on at turn 1 of 3, turn 3 of 4, as saved.",
    ]
    assert (bench.run(PHASES), bench.ticks, bench.said) == (unbroken, total, "")


def test_the_supervisor_can_tell_where_a_run_stood(bench):
    bench.run(PHASES, cut=13)
    assert folders.standings(bench.loops) == {"run": "turn 2 of 3, turn 4 of 4"}
    bench.run(PHASES)
    assert folders.standings(bench.loops) == {}


@pytest.mark.parametrize("program", NEVER)
def test_a_form_that_cannot_go_on_is_told_so_at_once_and_still_runs(bench, program):
    bench.run(program, cut=18)
    assert "would start over after a reclaim" in bench.said
    assert NEVER[program] in bench.said
    assert (bench.run(program), bench.ticks) == (bench.run(program, is_plain=True), 20)


def test_another_call_of_a_function_neither_takes_nor_spoils_its_state(bench):
    bench.run(TRAIN, "result = train(1)", cut=5)
    assert bench.run(TRAIN, "result = train(1000)") == 6000
    assert "it began with another `step`" in bench.said
    assert (bench.run(TRAIN, "result = train(1)"), bench.ticks) == (6, 2)


def test_an_edit_above_the_loop_counts_and_one_in_an_earlier_cell_is_named(bench):
    loop = "result = 0\nfor _ in resumable(range(6)):\n    tick(); result += lr"
    bench.run(f"lr = 1\n{loop}", cut=5)
    assert bench.run(f"lr = 2\n{loop}") == 12
    assert "starting from the beginning" in bench.said
    assert (bench.run(f"lr = 1  # A comment.\nother = 3\n{loop}\nother = 4"), bench.ticks) == (6, 2)
    bench.run("lr = 1", loop, cut=5)
    bench.run("lr = 2", loop)
    assert "not exact: `lr` began with other values" in bench.said


def test_a_loop_that_seeds_a_generator_as_it_was_still_depends_on_it(bench):
    loop = "for _ in resumable(range(3)): random.seed(1)\ntick(); result = random.random()"
    bench.run("import random; random.seed(1)", loop, cut=1)
    assert bench.run("import random; random.seed(2)", loop) == random.Random(1).random()


def test_a_loop_of_another_length_starts_afresh_and_says_so(bench):
    bench.run(COUNTING.format(5), cut=4)
    assert (bench.run(COUNTING.format(6)), bench.ticks) == ([*range(6)], 6)
    assert "was cut off at turn 4 of 5, but its code or length" in bench.said


def test_an_unseeded_run_goes_on_as_the_one_that_was_cut_off(bench):
    program = (
        "import os\nmodel = {'fixed': os.urandom(8), 'w': 0}\nemit(model['fixed'])\n"
        "for _ in resumable(range(6), model):\n    tick(); model['w'] += 1\nresult = model"
    )
    bench.run(program, cut=5)
    (first,) = bench.effects
    assert (bench.run(program), bench.ticks) == ({"fixed": first, "w": 6}, 2)
    assert "`model` began with other values" in bench.said


def test_what_cannot_be_restored_is_named_in_every_run_from_the_first(bench):
    program = "items = (n for n in range(99))\nfor _ in resumable(range(9)):\n"
    program += "    tick(); result = next(items)"
    bench.run(program, cut=4)
    assert "`items` changes in `for _ in resumable(range(9))` and cannot be restored" in bench.said
    for cut in (3, None):
        bench.run(program, cut=cut)
        assert "not exact: `items` could not be brought back" in bench.said
    bench.set_interval(3600)
    bench.run(program, cut=4)
    assert (bench.run(program), bench.said) == (8, "")


def test_items_that_have_become_fewer_fail_once(bench, tmp_path):
    (file := tmp_path / "lines").write_text("a\n" * 9)
    program = f"with open('{file}') as file:\n    for result in resumable(file): tick()"
    bench.run(program, cut=6)
    file.write_text("b\n")
    with pytest.raises(CheckpointError, match="it had done 5 turns, and now has 1 items"):
        bench.run(program)
    assert bench.run(program) == "b\n"


def test_a_loop_that_starts_too_often_to_be_kept_says_so_and_stays_exact(bench, monkeypatch):
    monkeypatch.setattr(progress, "_REPEATED_BYTES", 1)
    program = EXACT["code between the runs of a loop"]
    bench.run(program, cut=23)
    assert "Make the loop around it resumable too" in bench.said
    assert (bench.run(program), bench.ticks) == ([6, 12, 18, 24], 12)


def test_trials_with_one_command_line_keep_their_own_state(bench, monkeypatch):
    program = "result = 0\nfor _ in resumable(range(9)):\n    tick(); result += step"
    for step in (1, 2, 3):
        monkeypatch.setattr(runs, "trial", [step])
        bench.run(f"step = {step}", program, cut=3 + step)
    for step in (1, 2, 3):
        monkeypatch.setattr(runs, "trial", [step])
        assert (bench.run(f"step = {step}", program), bench.ticks) == (9 * step, 7 - step)


@pytest.mark.skipif(sys.platform == "win32", reason="It has no such signal.")
def test_a_save_does_not_swallow_an_exception_from_a_signal(bench):
    program = """
import os, signal, time
class Ringing:
    def __getstate__(self):
        os.kill(os.getpid(), signal.SIGUSR1); time.sleep(0.3)
        return {}
def ring(*_): raise TimeoutError
signal.signal(signal.SIGUSR1, ring)
try:
    for result in resumable(range(9)):
        tick(); made = Ringing()
except TimeoutError: result = "rang"
"""
    before = signal.getsignal(signal.SIGUSR1)
    try:
        assert bench.run(program, saves={1}) == "rang"
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_newer_format_is_refused_and_left_alone(bench):
    bench.run(COUNTING.format(5), cut=4)
    (file,) = bench.loops.glob("*/*/*/position.json")
    file.write_text(newer := json.dumps({"version": 3}))
    with pytest.raises(NewerFormatError, match="Upgrade colab-persist-ext to go on"):
        bench.run(COUNTING.format(5))
    assert file.read_text() == newer


def test_off_a_runtime_it_is_the_iterable_and_still_checks_its_state():
    steps = range(3)
    assert resumable(steps, [], {}, object()) is steps
    with pytest.raises(InvalidRequestError, match="of type int in place"):
        resumable(steps, 0)


LOADER = """
import torch
torch.manual_seed(0)
class Noisy(torch.utils.data.Dataset):
    rows = torch.randn(12, 4)
    def __len__(self): return 12
    def __getitem__(self, n): return self.rows[n] + torch.rand(4)
loader = torch.utils.data.DataLoader(Noisy(), 2, shuffle=True, {options})
model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1))
optimizer, losses = torch.optim.Adam(model.parameters()), []
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
for _ in resumable(range(3), model, optimizer, scheduler):
    for n, batch in resumable(enumerate(loader), losses):
        tick()
        (loss := model(batch).square().mean()).backward()
        losses.append(loss.item())
        if n % 2: optimizer.step(); optimizer.zero_grad()
    scheduler.step()
result = model[1].weight.tolist(), losses
"""


@pytest.mark.usefixtures("_torch")
@pytest.mark.parametrize("options", ["", "generator=torch.Generator()", "num_workers=1"])
def test_a_shuffled_loader_with_dropout_and_accumulation_goes_on_bit_for_bit(bench, options):
    program = LOADER.format(options=options)
    unbroken = bench.run(program, is_plain=True)
    for cut in (4, 7, 6):
        assert bench.run(program, cut=cut) is None
    assert (bench.run(program), bench.ticks) == (unbroken, 4)
    assert bench.said == "resumable: going on at turn 3 of 3, turn 3, as saved.\n"


@pytest.mark.usefixtures("_torch")
def test_persistent_workers_are_named(bench):
    program = LOADER.format(options="num_workers=1, persistent_workers=True")
    bench.run(program, cut=9)
    bench.run(program)
    assert "not exact: a DataLoader has persistent workers" in bench.said
    assert "`loader` may have a state that cannot be seen" in bench.said


@pytest.mark.usefixtures("_torch")
def test_a_gradient_into_a_turn_before_the_cut_fails_rather_than_vanishes(bench):
    program = "import torch\nw, loss = torch.ones(1, requires_grad=True), 0\n"
    program += "for n in resumable(range(4)):\n    tick(); loss = loss + w * n\nloss.backward()"
    bench.run(program, cut=3)
    with pytest.raises(CheckpointError, match="whose graph could not be saved"):
        bench.run(program)
