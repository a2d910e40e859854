"""Which tensors are saved as references to the files in a Hub cache."""

import sys

import pytest

from tests.libraries.test_recipes import require
from tests.values.notebooks import Notebook

pytestmark = pytest.mark.slow

CACHE = """
import json, os, pathlib, huggingface_hub.constants, torch
from safetensors.torch import save_file
files = pathlib.Path(os.environ["HF_HUB_CACHE"], "models--some--model", "snapshots", "3" * 40)
files.mkdir(parents=True)
def cached(name, tensor):
    save_file({"w": tensor}, files / f"{name}.safetensors")
    return tensor.clone()
"""


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    require("import torch\nimport safetensors")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with Notebook(sys.executable, tmp_path) as notebook:
        notebook.run(CACHE)
        yield notebook


def test_a_tensor_is_found_after_any_chain_of_casts_and_among_damaged_files(notebook, tmp_path):
    notebook.run("""
        headers = {"__metadata__": None}, [], {"w": None}, {"w": {"dtype": 1}}
        for name, header in enumerate(headers):
            text = json.dumps(header).encode()
            (files / f"{name}.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
        (files / "empty.safetensors").touch()
        brain = cached("brain", (torch.randn(1 << 16) * 1e-4).bfloat16())
        wide = cached("wide", torch.randn(1 << 16))
        weights = [brain.half(), brain.half().float(), brain.float()]
        weights += wide.bfloat16().float(), wide.half()
        assert not torch.equal(*weights[1:3])
        sums = [weight.double().sum().item() for weight in weights]
    """)
    size = notebook["sum(each.nbytes for each in (brain, wide, *weights))"]
    assert notebook.save(tmp_path / "saved").from_hub == {"some/model": size}
    assert notebook.reset().load(tmp_path / "saved").skipped == {}
    assert notebook["[weight.double().sum().item() for weight in weights] == sums"]


def test_a_tensor_that_only_begins_like_the_hubs_is_stored_by_the_next_capture(notebook, tmp_path):
    notebook.run("""
        from colab_persist_ext.vm.values import Limits, NotOnHubError, Snapshot
        weight = cached("w", torch.randn(1 << 16)); weight[-1] = 7
        def capture():
            taken = Snapshot({"weight": weight}, pathlib.Path("saved"), Limits(), trusts_hub=True)
            try: taken.commit()
            except NotOnHubError: return None
            return taken.report.from_hub
    """)
    assert notebook["capture(), os.path.exists('saved/manifest.json')"] == [None, False]
    assert notebook["capture()"] == {}
    notebook.reset().load(tmp_path / "saved")
    assert notebook["weight[-1].item()"] == 7


def test_trained_weights_can_be_reached_when_the_frozen_ones_are_gone(notebook, tmp_path):
    notebook.run("""
        model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Linear(256, 1))
        cached("w", model[0].weight.data); model[1].bias.data.fill_(5)
    """)
    notebook.save(tmp_path / "saved")
    (tmp_path / "hub").rename(tmp_path / "away")
    loaded = notebook.reset().load(tmp_path / "saved")
    assert (loaded.unloaded, loaded.salvaged, loaded.missing_parts) == (("model",), ("model",), {})
    assert notebook["sorted(colab_salvage['model'])"] == ["0.bias", "1.bias", "1.weight"]
    notebook.save(tmp_path / "saved")
    (tmp_path / "away").rename(tmp_path / "hub")
    assert "colab_salvage" not in notebook.reset().load(tmp_path / "saved").names
    assert notebook["model[1].bias.item(), list(model[0].weight.shape)"] == [5, [256, 256]]


def test_a_small_file_of_the_hubs_that_a_value_names_is_put_back(notebook, tmp_path):
    notebook.run(
        "(files / 'vocab').write_text('words'); one = two = [str(files / 'vocab')]; del files"
    )
    notebook.run("three = one[0]")
    assert notebook.save(tmp_path / "saved").caveats == {}
    (tmp_path / "hub").rename(tmp_path / "away")
    notebook.reset().load(tmp_path / "saved")
    assert notebook["open(one[0]).read(), three == one[0]"] == ["words", True]
