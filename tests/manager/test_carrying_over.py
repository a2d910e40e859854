"""What a new runtime gets back besides files: variables and packages."""

import importlib.metadata
import importlib.util
import os

import pytest

from tests.support.environments import unavailable
from tests.support.waiting import until
from tests.support.wheels import build_wheel, index_in


@pytest.mark.slow
def test_packages_come_back_before_the_variables_that_need_them(
    site, tmp_path, monkeypatch, events
):
    for name in ("staying", "vanishing"):
        build_wheel(tmp_path, name)
    index = index_in(tmp_path)
    for name, value in index.items():
        monkeypatch.setenv(name, value)
    if site.colab:
        site.colab.vm_environment = index
    manager = site.manager()
    manager.run_cell("%pip install -q staying vanishing")
    manager.run_cell("import staying, vanishing; kept, lost = staying.Thing(), vanishing.Thing()")
    code = "file = open('f', 'w')"
    manager.run_cell(code, stop=True, listener=events)
    assert "Variables not saved: file (" in events.told
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version("staying")

    (tmp_path / "vanishing-1.0-py3-none-any.whl").unlink()
    manager.run_cell("print(type(kept))", listener=events)
    assert events.printed == "<class 'staying.Thing'>\n"
    assert "Installed again: staying." in events.told
    assert "Package vanishing was not installed again" in events.told
    assert "lost (" in events.told.partition("Variables not restored")[2]


@pytest.mark.slow
def test_a_model_and_its_optimizer_still_train_together(local):
    if not importlib.util.find_spec("torch"):
        unavailable("needs PyTorch")
    manager = local.manager()
    begin = """
import torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
    def forward(self, x):
        return self.layer(x)
def step():
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
    return model.layer.weight.tolist()
model = Net()
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
before = step()
"""
    before = manager.run_cell(begin, outputs=["before"]).variables["before"]
    manager.save()
    unbroken = manager.run_cell("after = step()", outputs=["after"]).variables["after"]
    local.reclaim()
    assert manager.run_cell("after = step()", outputs=["after"]).variables["after"] == unbroken
    assert unbroken != before


@pytest.mark.slow
def test_a_timed_save_runs_beside_a_busy_cell_and_says_how_old_the_variables_are(local, events):
    manager = local.manager(checkpoint_seconds=0.3)
    manager.run_cell("n = 1")
    manager.save()
    # Inside one long call there is no safe point.
    busy = "def work():\n global n; n = 2; open('progress', 'w').write('half'); time.sleep(600)\n"
    busy += "import time; work()"
    manager.detach_cell(busy)
    until(lambda: [c for c in manager.checkpoints().checkpoints if c.kind == "timed" and c.files])
    local.reclaim()
    manager.run_cell("print(n, open('progress').read())", listener=events)
    assert events.printed == "1 half\n"
    assert "was cut off, and the variables are from" in events.told

    manager.save_variables = False
    manager.run_cell("n = 3", stop=True)
    assert manager.run_cell("has = 'n' in dir()", outputs=["has"]).variables == {"has": False}


def test_a_save_heals_the_damage_that_a_check_found_and_names_new_omissions(world, events):
    manager, data = world.manager(save_variables=False), os.urandom(100_000)
    manager.run_cell(f"(workspace / 'data').write_bytes({data!r})")
    manager.save()
    manager.run_cell("(workspace / '.env').touch()")
    manager.save(listener=events)
    assert "Left out: .env." in events.told

    pack = max(world.folder.glob("home/store/**/*.pack"), key=lambda file: file.stat().st_size)
    content = bytearray(pack.read_bytes())
    content[50_000] ^= 1
    pack.write_bytes(content)
    assert manager.checkpoints(verify=True).verification.damaged
    (healed,) = manager.save()
    manager.restore(healed.snapshot, to=world.folder / "copy")
    assert (world.folder / "copy" / "data").read_bytes() == data
