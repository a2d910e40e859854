"""The whole promise: one line above an unchanged notebook, a bad night, and the morning after."""

import importlib.util
import os
import subprocess
import sys

import psutil
import pytest

from colab_persist_ext.checkpoints import Repository
from colab_persist_ext.protocol.courses import read_stored_course
from tests.promises.evidence import leaks
from tests.standin import Consent, image
from tests.support.environments import unavailable
from tests.support.hub import Hub, small_llama
from tests.support.notebook import open_notebook
from tests.support.run_all import RunAll
from tests.support.waiting import until

LIBRARIES = ("torch", "transformers", "peft", "datasets")
STEPS = 120
pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]

SET_UP = """
import os, time
from pydoc_data.topics import topics

from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling, Trainer, TrainerCallback,
    TrainingArguments, set_seed,
)

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained("tiny/llama")
tokenizer.pad_token = tokenizer.eos_token
rows = Dataset.from_dict({{"text": topics["specialnames"].split("\\n\\n")[:40]}})
dataset = rows.map(lambda row: tokenizer(row["text"], truncation=True, max_length=8))
lora = LoraConfig(task_type="CAUSAL_LM", r=4, lora_dropout=0.05, target_modules="all-linear")
base = AutoModelForCausalLM.from_pretrained("tiny/llama", dtype="float32")
model = get_peft_model(base, lora)

class TakeAllNight(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        with open("{outside}/steps", "a") as steps:
            print(state.global_step, file=steps)
        time.sleep(0 if os.path.exists("{outside}/dawn") else 1)
"""
TRAIN = """
arguments = TrainingArguments(
    "outputs", max_steps={steps}, per_device_train_batch_size=2, learning_rate=1e-3, use_cpu=True,
    logging_steps=1, save_strategy="no", report_to="none",
)
collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
trainer = Trainer(model, arguments, collator, dataset, callbacks=[TakeAllNight()])
trainer.train()
"""
SAVE = 'model.save_pretrained("adapter")'
WEIGHTS = "adapter/adapter_model.safetensors"


@pytest.fixture
def hub(tmp_path_factory):
    if not all(map(importlib.util.find_spec, LIBRARIES)):
        unavailable(f"needs {', '.join(LIBRARIES)}")
    with (
        image.borrowing(LIBRARIES, tmp_path_factory.mktemp("borrowed")),
        Hub("tiny/llama", small_llama()) as hub,
    ):
        yield hub


def cells_for(outside):
    outside.mkdir()
    return [cell.format(outside=outside, steps=STEPS) for cell in (SET_UP, TRAIN, SAVE)]


def unbroken_weights(hub, folder):
    code = "\n".join(cells_for(folder))
    (folder / "dawn").touch()
    environment = os.environ | {"HF_ENDPOINT": hub.url, "HF_HOME": str(folder / "cache")}
    subprocess.run(
        [sys.executable, "-c", code], cwd=folder, env=environment, check=True, capture_output=True
    )
    return (folder / WEIGHTS).read_bytes()


def test_a_night_with_a_dead_kernel_and_two_reclaims(
    hub, bucket_cloud, bucket, ntfy, command, tmp_path
):
    def saved_step():
        """How far the newest checkpoint saw the running try. Its saved position may lag."""
        repository = Repository(bucket.store, "night")
        for newest in repository.listing().checkpoints[:1]:
            running = [job for job in look.jobs(cells=True) if job.status == "running"]
            if course := running and read_stored_course(repository, newest.snapshot, running[0].id):
                return int(course.step.split()[1])
        return 0

    cloud, outside = bucket_cloud, tmp_path / "outside"
    cloud.colab.faults.consent = Consent.WITHHELD
    cloud.colab.vm_environment |= {"HF_ENDPOINT": hub.url, "STANDIN_FULL_IMPORTS": "1"}
    settings = {"store": bucket.location, "project": "night"}
    evening = {"notify": ntfy.address, "checkpoint_seconds": 2, "idle_seconds": 20}
    look = cloud.manager(**settings)
    with open_notebook(cloud, tmp_path, start_watcher=True, **settings, **evening) as notebook:
        RunAll(notebook, "%colab_auto --gpu L4 --retries 3", *cells_for(outside))
        until(lambda: saved_step() >= 8, timeout=600)
        psutil.Process(notebook.kernel.provisioner.pid).kill()
    first = saved_step()
    cloud.reclaim()
    until(lambda: cloud.colab.allocations == 2 and saved_step() >= first + 8, timeout=600)
    cloud.reclaim()
    (outside / "dawn").touch()
    until(lambda: not cloud.watcher(), timeout=600)
    assert (cloud.machines(), cloud.colab.allocations) == ([], 3)

    steps = list(map(int, (outside / "steps").read_text().split()))
    assert (set(steps), steps.count(1)) == (set(range(1, STEPS + 1)), 1)
    assert ntfy.titles()[-1] == "night: completed"
    assert ntfy.titles().count("night: going on") == 2
    assert not ntfy.postponed()

    story = command(cloud, "job last", **settings).out
    print(story)
    assert f"step {STEPS} of {STEPS}" in story
    assert "not exact" not in story
    assert len(look.job("last").cell_before.reclaims) == 2
    assert command(cloud, f"get {WEIGHTS} weights", **settings).code == 0
    assert (tmp_path / "weights").read_bytes() == unbroken_weights(hub, tmp_path / "plain")
    assert cloud.colab.allocations == 3
    assert not leaks([ntfy.name, *bucket.keys.secrets], cloud.home)
