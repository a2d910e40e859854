"""Libraries' models in a resumable loop, and their own training calls, cut off in this process."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from colab_persist_ext.vm.loops import folders, imports, runs
from colab_persist_ext.vm.values import Limits, Snapshot
from tests import device
from tests.loops.test_logbook import course_of, curves_of
from tests.loops.test_loops import assert_goes_on
from tests.support.environments import unavailable

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("_torch")]

KERAS = """
import keras, numpy as np
keras.utils.set_random_seed(0)
x, y = np.random.rand(24, 4).astype("float32"), np.random.rand(24, 1).astype("float32")
model = keras.Sequential([keras.layers.Dense(8), keras.layers.Dropout(0.3), keras.layers.Dense(1)])
model.compile("adam", "mse")
"""
MODELS = {
    "keras": KERAS
    + """
for n in resumable(range(6), model):
    tick(); model.train_on_batch(x, y)
result = [w.tolist() for w in model.get_weights()]
""",
    "flax": """
import jax, optax
from flax import nnx
rngs = nnx.Rngs(0)
model = alias = nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.Dropout(0.3, rngs=rngs))
optimizer, key = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param), jax.random.key(0)
@nnx.jit
def step(model, optimizer, x):
    optimizer.update(model, nnx.grad(lambda model: (model(x) ** 2).sum())(model))
for n in resumable(range(6), model, optimizer):
    tick(); key, own = jax.random.split(key)
    step(model, optimizer, jax.random.normal(own, (2, 4)))
result = alias.layers[0].kernel[...].tolist()
""",
    "bitsandbytes": """
import bitsandbytes as bnb, torch
torch.manual_seed(0)
frozen = bnb.nn.Linear4bit(64, 64, quant_type="nf4", compute_dtype=torch.float32).to("cpu")
model = torch.nn.Sequential(frozen.requires_grad_(False), torch.nn.Linear(64, 1))
optimizer = torch.optim.Adam(model[1].parameters())
assert frozen.weight.dtype == torch.uint8
for n in resumable(range(6), model, optimizer):
    tick(); model(torch.rand(2, 64)).sum().backward(); optimizer.step(); optimizer.zero_grad()
result = model(torch.ones(1, 64)).tolist()
""",
}
TRANSFORMERS = """
import tempfile, torch, transformers
transformers.set_seed(0)
config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1)
model = transformers.GPT2LMHeadModel(config)
data = [{{"input_ids": row, "labels": row}} for row in torch.randint(32, (12, 8))]
class Ticking(transformers.TrainerCallback):
    steps = 0
    def on_step_end(self, *_, **__): self.steps += 1; tick()
def masking(rows):
    batch = transformers.default_data_collator(rows)
    return batch | {{"input_ids": batch["input_ids"] * (torch.rand(8) > 0.3)}}
arguments = transformers.TrainingArguments(
    output, max_steps=18, per_device_train_batch_size=1, gradient_accumulation_steps=2,
    learning_rate=1e-2, report_to=[], disable_tqdm=True, use_cpu=True, logging_steps=4, {settings}
)
callbacks = [ticking := Ticking(), {callback}]
trainer = transformers.Trainer(model, arguments, {collator}, data, data[:2], callbacks=callbacks)
out = {subject}.train()
losses = [entry.get("loss") for entry in trainer.state.log_history]
result = model.lm_head.weight.tolist(), out.global_step, out.training_loss, losses, ticking.steps
"""
EARLY = {
    "settings": "eval_strategy='steps', eval_steps=2, save_steps=2, load_best_model_at_end=True",
    "callback": "transformers.EarlyStoppingCallback(4, 100)",
}
LIGHTNING = """
import lightning, torch
lightning.seed_everything(0)
class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.seen = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1)), []
    def training_step(self, batch):
        tick(); self.seen.append(batch.sum().item())
        return self.net(batch).square().mean()
    def validation_step(self, batch): self.log("loss", 1.0)
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.1)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)
        return {{"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "loss"}}
rows, model = torch.rand(6, 4), Net()
loader = torch.utils.data.DataLoader(rows, 2, shuffle=True, generator=torch.Generator())
trainer = lightning.Trainer({limit}, logger=False, enable_checkpointing=False, accelerator="cpu")
{subject}.fit(model, loader, torch.utils.data.DataLoader(rows, 6))
result = model.net[1].weight.tolist(), model.seen, trainer.global_step, len(trainer.callbacks)
"""
KERAS_FIT = (
    KERAS
    + """
class Ticking(keras.callbacks.Callback):
    def on_train_batch_begin(self, *_, **__): tick()
    # Or Keras reports a batch's end on a thread, and a save may come some ticks later.
    def on_train_batch_end(self, *_, **__): pass
stop = keras.callbacks.EarlyStopping(min_delta=100, patience=5, restore_best_weights={restores})
history = {subject}.fit(x, y, 6, 9, 0, [Ticking(), stop], validation_split=0.25)
result = [w.tolist() for w in model.get_weights()], history.history
"""
)


def transformers(**parts):
    usual = {"settings": "save_strategy='no'", "callback": "", "collator": None}
    return TRANSFORMERS.format(**usual | {"subject": "trainer"} | parts)


TRAININGS = {
    "transformers": transformers(),
    "transformers that stops early": transformers(**EARLY, subject="resumable(trainer)"),
    "lightning": LIGHTNING.format(limit="max_epochs=6", subject="trainer"),
    "lightning by steps": LIGHTNING.format(limit="max_steps=17", subject="resumable(trainer)"),
    "keras": KERAS_FIT.format(restores=False, subject="model"),
    "keras with its best weights": KERAS_FIT.format(restores=True, subject="resumable(model)"),
}


@pytest.fixture(autouse=True)
def _libraries(monkeypatch):
    if not importlib.util.find_spec("lightning"):
        unavailable("needs the libraries extra")
    monkeypatch.setenv("KERAS_BACKEND", os.environ.get("KERAS_BACKEND", "jax"))
    imports.hook_libraries()


@pytest.mark.parametrize("library", MODELS)
def test_a_model_is_restored_in_place(bench, library):
    assert_goes_on(bench, MODELS[library])


@pytest.mark.parametrize("name", TRAININGS)
def test_a_training_that_is_cut_off_three_times_ends_as_an_unbroken_one(bench, name, tmp_path):
    cells = f"output = '{tmp_path}/out'", TRAININGS[name]
    unbroken, total = (
        bench.run(f"output = '{tmp_path}/plain'", cells[1], is_plain=True),
        bench.ticks,
    )
    has_retries = "resumable(" not in cells[1]
    assert bench.run(*cells, cut=total // 3) is None  # Nobody has asked for retries yet.
    for cut in (total // 3, total // 3, None):
        (standing,) = folders.standings(bench.loops).values()
        result = bench.run(*cells, cut=cut, has_retries=has_retries)
        told = re.findall(r"resumable: (?:`\w+\(\)` )?(.*)", bench.said)
        assert told == [f"goes on at {standing}, as saved."], bench.said
    assert result == unbroken
    assert bench.ticks <= total * 2 / 3
    assert course_of(bench).went_on_from == standing
    assert_curves_are_the_librarys_own(bench, name.split()[0])


def assert_curves_are_the_librarys_own(bench, library):
    step, loss = course_of(bench).step, curves_of(bench)["loss"]
    trainer = bench.variables.get("trainer")
    if library == "transformers":
        own = {log["step"]: log["loss"] for log in trainer.state.log_history if "loss" in log}
        assert step == f"step {trainer.state.global_step} of 18"
        assert not {"epoch", "train_runtime", "eval_runtime"} & curves_of(bench).keys()
    elif library == "keras":
        own = dict(enumerate(bench.variables["history"].history["loss"], 1))
        assert step == f"epoch {len(own)} of 9"
    else:  # It logs one value, and keeps no history.
        own = {loss.x[0]: 1.0}
        assert step.endswith(f", step {trainer.global_step}")
    assert dict(zip(loss.x, loss.y, strict=True)) == pytest.approx(own, rel=1e-4)


@pytest.mark.parametrize("name", ["transformers", "lightning", "keras"])
def test_without_retries_a_training_starts_afresh_and_its_saves_change_nothing(
    bench, name, tmp_path
):
    cells = f"output = '{tmp_path}'", TRAININGS[name]
    unbroken, total = bench.run(*cells, is_plain=True), bench.ticks
    bench.run(*cells, cut=total - 1)
    assert folders.standings(bench.loops)
    assert (bench.run(*cells), bench.ticks) == (unbroken, total)
    assert "resumable" not in bench.said
    assert not folders.standings(bench.loops)


def test_a_collator_that_draws_random_numbers_is_found_out(bench, tmp_path):
    cells = f"output = '{tmp_path}'", transformers(collator="masking")
    bench.run(*cells, cut=4, has_retries=True)
    bench.run(*cells, has_retries=True)
    assert "not exact: its next batch or its random numbers" in bench.said


def test_a_training_without_retries_adds_few_bytes_to_those_of_the_variables(
    bench, tmp_path, monkeypatch
):
    def capture():
        variables = {"trainer": bench.variables["trainer"]}
        Snapshot(variables, tmp_path / "variables", Limits()).commit()

    def contents(folder):
        return {file.read_bytes() for file in folder.rglob("*") if file.is_file()}

    cells = f"output = '{tmp_path}'", transformers().replace("n_embd=8", "n_embd=256")
    monkeypatch.setattr(runs, "followers", [capture])
    bench.run(*cells, cut=3, saves={2})
    state, variables = contents(bench.loops), contents(tmp_path / "variables")
    assert sum(map(len, state - variables)) < 0.1 * sum(map(len, state))
    assert bench.run(*cells, saves=(), has_retries=True) == bench.run(*cells, is_plain=True)


ON_THE_DEVICE = """
import capped, torch
model = torch.nn.ParameterList(torch.full((1 << 21,), n * 1.0).to("capped") for n in range(12))
model[:10].requires_grad_(False)
capped.capacity.value = capped.allocated.value + (18 << 20)  # Room for a checksum, and no more.
for n in resumable(range(4), model):
    tick()
    for weight in model[10:]: weight.data.add_(1)
result = [weight.detach().cpu()[-1].item() for weight in model]
"""
DRIVER = """
import gc, sys, capped
from pathlib import Path
from tests.loops.bench import Bench
bench = Bench(Path(sys.argv[1]))
bench.run(sys.argv[2], cut=3)
print(sum(file.stat().st_size for file in bench.loops.rglob("*")) >> 20)
bench.variables.clear(); gc.collect()
capped.capacity.value = 1 << 30
print(bench.run(sys.argv[2])[8:], bench.ticks, bench.said)
"""


def test_frozen_weights_are_neither_saved_nor_copied_on_the_device(tmp_path):
    paths = os.pathsep.join([str(device.build()), os.environ.get("PYTHONPATH", "")])
    printed = subprocess.check_output(
        [sys.executable, "-c", DRIVER, tmp_path, ON_THE_DEVICE],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONPATH": paths},
        text=True,
    )
    assert (
        printed == "16\n[8.0, 9.0, 14.0, 15.0] 2 resumable: going on at turn 3 of 4, as saved.\n\n"
    )
