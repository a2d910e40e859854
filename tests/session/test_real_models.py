"""A real model from the Hub: what its session costs, and that its training survives reclaims."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.hub import Hub
from tests.support.sites import printed
from tests.support.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), pytest.mark.usefixtures("_torch")]

LORA = """
import hashlib, peft, torch, transformers
from colab_persist_ext import resumable
transformers.set_seed(0)
name = "distilbert/distilgpt2"
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.{dtype})
model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_dropout=0.1, fan_in_fan_out=True))
prose = __import__("pydoc_data.topics").topics.topics["lambda"] * 9
text = transformers.AutoTokenizer.from_pretrained(name)(prose)
rows = torch.tensor(text.input_ids[: 16 * 12]).view(-1, 12)
def digest():
    weights = (p.detach().float().numpy().tobytes() for p in model.parameters())
    return hashlib.sha256(b"".join(weights)).hexdigest()
"""
LOOP = """
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
scheduler, losses = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, 40), []
loader = torch.utils.data.DataLoader(rows, 2, shuffle=True)
model.train()
for epoch in resumable(range(8), model, optimizer, scheduler, losses):
    for batch in resumable(loader, model, optimizer, scheduler, losses):
        (loss := model(batch, labels=batch).loss).backward()
        optimizer.step(); scheduler.step(); optimizer.zero_grad()
        losses.append(loss.item())
        print("step", len(losses), flush=True)
"""
TRAINER = """
class Counting(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_): print("step", state.global_step, flush=True)
arguments = transformers.TrainingArguments(
    "out", max_steps={steps}, per_device_train_batch_size=1, gradient_accumulation_steps=2,
    learning_rate=1e-3, save_strategy="no", report_to=[], disable_tqdm=True, use_cpu=True,
)
data = [{{"input_ids": row, "labels": row}} for row in rows]
trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Counting()])
trainer.train()
"""


@pytest.fixture
def hub(monkeypatch):
    with Hub("distilbert/distilgpt2") as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        yield hub


def steps_in(text):
    return [int(step) for step in re.findall(r"(?m)^step (\d+)", text)]


@pytest.mark.parametrize("training", [LOOP, TRAINER.format(steps=64)], ids=["loop", "trainer"])
def test_a_fine_tune_that_is_reclaimed_three_times_ends_bit_for_bit(local, hub, events, training):
    code = f"{LORA.format(dtype='float32')}{training}\nprint(digest())"
    manager = local.manager(checkpoint_seconds=2)
    unbroken = printed(manager, code, project="unbroken").split()[-1]
    manager.stop(discard=True)

    def wait_for_a_newer_save():
        since = len(steps_in(events.printed))
        until(lambda: len(steps_in(events.printed)) > since or running.done(), 300)
        state = local.content() / "colab-persist/projects/default/state"
        until(lambda: list(state.glob("loops/running-*/*/*/position.json")) or running.done(), 300)
        made = max(file.stat().st_mtime for file in state.glob("loops/*/*/*/position.json"))
        until(lambda: any(c.created_at > made for c in manager.checkpoints().checkpoints))

    with ThreadPoolExecutor() as pool:
        running = pool.submit(manager.run_cell, code, retries=3, listener=events)
        for reclaims in range(3):
            until(lambda: events.told.count("Getting a new one") == reclaims, 300)  # noqa: B023
            wait_for_a_newer_save()
            assert not running.done(), events.printed
            local.reclaim()
        running.result()

    steps = steps_in(events.printed)
    print(events.told, steps, events.printed[-3000:])
    assert events.printed.split()[-1] == unbroken
    assert (steps[-1], events.printed.count("as saved.")) == (64, 3)
    assert len(steps) - 64 < 32


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_lora_session_costs_megabytes_and_outlasts_a_hub_that_is_down(local, hub, events, dtype):
    manager = local.manager(max_variables_gib=0.05)
    code = f"{LORA.format(dtype=dtype)}rows = rows[:4, :3]{TRAINER.format(steps=2)}"
    # A frozen weight that is changed, and whose first bytes are not, must be stored.
    code += "model.transformer.h[0].mlp.c_fc.weight.data[-1] += 1\n"
    code += "model(rows, labels=rows).loss.backward()"
    manager.run_cell(code, listener=events)
    look = "print(digest(), sum(p.grad.abs().sum() for p in model.parameters() if p.requires_grad))"
    before = printed(manager, look)
    (checkpoint,) = manager.stop(listener=events).checkpoints
    print(events.told)
    assert "Frozen weights of distilbert/distilgpt2" in events.told
    assert "not saved" not in events.told
    assert "trial load" not in events.told
    assert checkpoint.session_size < 20 << 20

    hub.model, name = "gone", hub.model
    manager.run_cell("assert 'model' not in dir()", stop=True, listener=events)
    assert "distilbert/distilgpt2 did not download" in events.told
    hub.model = name
    # On some CPUs bitsandbytes prints a warning when it is imported.
    assert printed(manager, look).splitlines()[-1] == before.strip()
    more = "trainer.evaluate(data); trainer.args.max_steps = 3; trainer.train()"
    assert steps_in(printed(manager, more)) == [1, 2, 3]

    manager.refer_to_hub, manager.max_variables_gib = False, None
    assert manager.save()[0].session_size > 150 << 20
