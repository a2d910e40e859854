"""What only a real GPU can show, on the local provider: `pytest -m cuda`."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.session import saved
from tests.session.test_timed_variables import reclaim_during
from tests.support.hub import Hub
from tests.support.sites import printed
from tests.support.waiting import until
from tests.test_notebooks import execute

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("_torch")]

MODEL = """
import hashlib, time, torch
from colab_persist_ext import resumable
torch.manual_seed(0)
layers = torch.nn.Linear(64, 256), torch.nn.Dropout(0.1), torch.nn.Linear(256, 1)
model, losses = torch.nn.Sequential(*layers).to("cuda"), []
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
def step():
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(torch.randn(32, 64, device="cuda")).square().mean()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
    time.sleep(0.01)
def train(steps):
    for _ in range(steps):
        step()
def digest():
    weights = (p.detach().cpu().numpy().tobytes() for p in model.parameters())
    return hashlib.sha256(b"".join(weights) + repr(losses).encode()).hexdigest()
"""


def unbroken(manager, steps):
    return printed(manager, f"{MODEL}train({steps}); print(digest())", project="unbroken")


def test_training_goes_on_bit_for_bit_after_a_stop(local, events):
    manager = local.manager()
    manager.run_cell(f"{MODEL}train(20)", stop=True, listener=events)
    assert "not saved" not in events.told
    assert printed(manager, "train(20); print(digest())") == unbroken(manager, 40)


def test_a_capture_inside_a_cell_is_of_one_step(local):
    manager = local.manager(checkpoint_seconds=1)
    manager.run_cell(MODEL)
    reclaim_during(local, manager, "train(10**9)", lambda: "train.steps" in saved.names(local))
    steps = int(printed(manager, "print(len(losses))"))
    assert steps > 0
    assert printed(manager, "train(5); print(digest())") == unbroken(manager, steps + 5)


def test_a_resumable_loop_ends_bit_for_bit_after_a_reclaim(local, events):
    manager = local.manager(checkpoint_seconds=1)
    code = f"{MODEL}for _ in resumable(range(900), model, optimizer, losses): step()\n"
    with ThreadPoolExecutor() as pool:
        running = pool.submit(manager.run_cell, code, retries=1, listener=events)
        (kept,) = until(lambda: list(local.home.glob("**/running-*/*/*/position.json"))[:1])
        made = kept.stat().st_mtime
        until(lambda: any(c.created_at > made for c in manager.checkpoints().checkpoints))
        local.reclaim()
        running.result()
    assert "as saved." in events.printed
    assert printed(manager, "print(digest())") == unbroken(manager, 900)


def test_a_session_from_a_gpu_opens_on_a_runtime_without_one(local, monkeypatch):
    manager = local.manager()
    look = "print(model[0].weight.device.type, digest())"
    device, digest = printed(manager, f"{MODEL}train(3); {look}", stop=True).split()
    assert device == "cuda"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert printed(manager, look).split() == ["cpu", digest]


def test_a_tensor_that_changed_only_on_the_gpu_is_saved_again(local):
    manager = local.manager()
    manager.run_cell('import torch; large = torch.zeros(1 << 26, device="cuda")')
    manager.save()
    manager.run_cell("large.data[12_345_678] = 7", stop=True)
    assert printed(manager, "print(large.sum().item(), large.device.type)") == "7.0 cuda\n"


LARGE = """
import torch
weights = [torch.rand(1 << 26, device="cuda") for _ in range(16)]  # 4 GiB.
sums = [weight.sum().item() for weight in weights]
"""
PEAK = "print(int(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0]) >> 10)"


def test_a_large_model_is_saved_and_restored_with_little_of_the_hosts_memory(local):
    manager = local.manager(checkpoint_seconds=3600)
    idle = int(printed(manager, LARGE + PEAK))
    manager.save()
    assert int(printed(manager, PEAK, stop=True)) < idle + 256 + 1024
    assert printed(manager, "print([w.sum().item() for w in weights] == sums)") == "True\n"
    assert int(printed(manager, PEAK)) < idle + 256 + 1024


def test_a_frozen_tensor_crosses_to_the_host_once(local):
    count = """
import sys
sys.crossed, to_host = [], torch.UntypedStorage.cpu
torch.UntypedStorage.cpu = lambda self: sys.crossed.append(self.nbytes()) or to_host(self)
"""
    manager = local.manager(checkpoint_seconds=3600)
    manager.run_cell(LARGE + count)
    for _ in range(3):
        manager.save()
        manager.run_cell("pass")
    assert 4 <= float(printed(manager, "print(sum(sys.crossed) / 2**30)")) < 4.1


def test_a_paged_optimizer_steps_on_after_a_stop(local):
    code = """
import bitsandbytes, torch
torch.manual_seed(0)
model = torch.nn.Linear(512, 512).cuda()
optimizer = bitsandbytes.optim.PagedAdamW8bit(model.parameters())
def step():
    model(torch.randn(4, 512, device="cuda")).square().mean().backward(); optimizer.step()
    return model.weight.sum().item(), optimizer.state[model.weight]["state1"].is_paged
step()
"""
    manager = local.manager()
    expected = printed(manager, f"{code}print(step())", project="unbroken")
    manager.run_cell(code, stop=True)
    assert printed(manager, "print(step())") == expected


@pytest.mark.timeout(1500)
def test_the_fine_tune_ends_as_an_unbroken_one(local, tmp_path, monkeypatch):
    with Hub("HuggingFaceTB/SmolLM2-135M") as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        text, _ = execute("finetune", local, tmp_path)
    assert "merged weights is 0.0." in text
