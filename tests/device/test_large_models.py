"""A model on a device whose memory is not the host's: what crosses, and what the host must hold."""

import os
import sys

import pytest

from tests import device
from tests.device.lora_session import measure
from tests.values.notebooks import Notebook

pytestmark = pytest.mark.slow

SIZE = 1024, 16  # About 500 MiB.
MIB = 1 << 20


def test_frozen_weights_cross_once_and_the_host_never_holds_the_model(tmp_path):
    steps = "build capture write train capture write touch_frozen save digest"
    built, first, written, _, second, _, _, saved, before = measure(tmp_path, *SIZE, *steps.split())
    frozen, room = built["weights"] - built["trained"] / 3, built["largest"] + built["trained"]
    assert frozen < first["sent"] < 1.02 * frozen + built["trained"]
    assert second["sent"] < 0.02 * frozen + built["trained"]
    assert first["read"] < 0.05 * frozen  # The Hub's files are read after the pause.
    assert written["stored"] < built["trained"] + 10 * MIB

    _, restored, after = measure(tmp_path, *SIZE, "imports", "restore_whole", "digest")
    assert (after["digest"], after["device"]) == (before["digest"], "capped")
    _, from_hub = measure(tmp_path, *SIZE, "imports", "restore")
    assert restored["skipped"] == from_hub["skipped"] == {}
    assert room + 100 * MIB < 0.6 * frozen
    for step in (first, written, second, saved, restored, from_hub):
        assert step["host"] < room + 100 * MIB


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    monkeypatch.setenv(
        "PYTHONPATH", os.pathsep.join([os.environ["PYTHONPATH"], str(device.build())])
    )
    with Notebook(sys.executable, tmp_path) as notebook:
        notebook.run("import capped, torch", "weight = torch.rand(1 << 20).to('capped')")
        yield notebook


@pytest.mark.parametrize(
    "change",
    [
        "weight.data[777_777:777_778].add_(1e-6)",
        "weight.data.neg_()",
        "weight.data[:2].copy_(weight[:2].cpu().flip(0))",
        "weight.data.view(2, -1).copy_(weight.view(2, -1).cpu().flip(0))",
    ],
)
def test_any_change_on_the_device_is_saved(notebook, tmp_path, change):
    notebook.save(tmp_path / "saved")
    notebook.run(change, "on_host = weight.cpu()")
    notebook.save(tmp_path / "saved")
    notebook.reset().load(tmp_path / "saved")
    assert notebook["weight.device.type, torch.equal(weight.cpu(), on_host)"] == ["capped", True]


def test_a_device_that_has_failed_leaves_the_last_saved_weights_in_place(notebook, tmp_path):
    notebook.run("total, step = weight.cpu().sum().item(), 1")
    notebook.save(tmp_path / "saved")
    notebook.run("capped.has_failed.value, step = 1, 2")
    caveat = notebook.save(tmp_path / "saved").caveats["weight"]
    assert caveat.startswith("it is from an earlier save, since capped:0 has failed")
    notebook.run("capped.has_failed.value = 0")
    assert notebook.reset().load(tmp_path / "saved").caveats == {"weight": caveat}
    assert notebook["weight.cpu().sum().item() == total, step"] == [True, 2]


def test_a_model_that_does_not_fit_the_device_stays_in_the_checkpoint(notebook, tmp_path):
    notebook.save(tmp_path / "saved")
    notebook.run("del weight; capped.capacity.value = 1 << 20")
    assert "OutOfMemoryError" in notebook.load(tmp_path / "saved").skipped["weight"]
    notebook.save(tmp_path / "saved")
    notebook.run("capped.capacity.value = 1 << 30")
    assert "weight" in notebook.load(tmp_path / "saved").names
