"""A pickle names the functions that rebuild it, so each has a sample that a release wrote.

To add one, save a namespace that needs the new function, with the code that is to be released,
into a new folder of `samples`. Never write a folder again.
"""

import ast
import importlib.util
import json
import pickletools
import sys
from pathlib import Path

import pytest

from colab_persist_ext.vm import values
from tests.libraries.test_recipes import require
from tests.support.environments import unavailable
from tests.values.notebooks import Notebook

SAMPLES = Path(__file__).with_name("samples")


@pytest.fixture
def with_torch(tmp_path):
    """A shell of its own, since one that has imported PyTorch saves its generator ever after."""
    if not importlib.util.find_spec("torch"):
        unavailable("needs PyTorch")
    with Notebook(sys.executable, tmp_path) as notebook:
        yield notebook


def rebuild_functions():
    """Those that a reduction or a `Call` holds, rather than calls."""
    vm = Path(values.__file__).parents[1]
    files = [*vm.glob("values/*.py"), *vm.glob("libraries/*.py"), vm / "value_files.py"]
    trees = [ast.parse(path.read_text()) for path in files]
    defined = {n.name for tree in trees for n in tree.body if isinstance(n, ast.FunctionDef)}
    held = set()
    for node in (node for tree in trees for node in ast.walk(tree)):
        is_call = isinstance(node, ast.Call) and ast.unparse(node.func) in ("Call", "Recipe")
        parts = node.elts if isinstance(node, ast.Tuple) else node.args if is_call else ()
        held |= {part.id for part in parts if isinstance(part, ast.Name)}
    return held & defined


def words_in_samples():
    for file in SAMPLES.parents[1].glob("*/samples/**/manifest.json"):
        sections = [
            part for part in json.loads(file.read_text()).values() if isinstance(part, dict)
        ]
        for record in (record for part in sections for record in part.get("records", ())):
            data = (file.parent / "records" / record["file"]).read_bytes()[-record["pickle"] :]
            yield from (word for _, word, _ in pickletools.genops(data) if isinstance(word, str))


def test_every_rebuild_function_has_a_sample():
    assert len(rebuild_functions()) >= 55
    assert rebuild_functions() - set(words_in_samples()) == set()


def test_the_first_releases_rarer_values_load(here, colab):
    for notebook in (here, colab):
        skipped = notebook.load(SAMPLES / "rarer-v1").skipped
        assert skipped.keys() <= {"made"}  # It is bytecode, of Python 3.11.
        assert ("made" in skipped) == (notebook.python != [3, 11])
        assert notebook["series.to_dict(), series.name"] == [{"a": 1.5, "b": 2.5}, "loss"]
        assert notebook["str(moment), str(zoned)"] == ["2024-01-01 00:00:00+09:00"] * 2
        assert notebook["str(spans[1]), text.tolist()"] == ["(1, 2]", ["x", "y"]]
        assert notebook["kind(1), kind(''), cached(3), counter(), counter()"] == [
            *("int", "any", 9, 2, 3)
        ]
        assert notebook["isinstance([], Sized), Row(n=1), T.__name__"] == [True, {"n": 1}, "T"]
        assert notebook["scope().__enter__(), list(hinted.__annotations__)"] == [None, ["x"]]


def test_the_first_releases_tensors_load(with_torch):
    assert with_torch.load(SAMPLES / "torch-v1").skipped == {}
    with_torch.run("row += 1")
    assert with_torch["grid.tolist(), str(device)"] == [[[1, 2], [2, 3]], "cpu"]
    assert with_torch["optimizer.param_groups[0]['params'][0] is layer.weight"]
    assert with_torch["layer(torch.ones(2)).tolist()"] == [2]


def test_the_second_formats_gradients_and_large_buffers_load(with_torch):
    assert with_torch.load(SAMPLES / "torch-v2").skipped == {}
    assert with_torch["weight.grad.tolist(), gone(), alive() is weight"] == [[2, 4], None, True]
    assert with_torch["int(large.sum()) == len(large)"]


def test_the_third_formats_placeholders_and_files_load(here, colab):
    for notebook in (here, colab):
        loaded = notebook.load(SAMPLES / "parts-v3")
        assert loaded.missing_parts.keys() == {"run.log", "run.foreign", "run.large"}
        assert loaded.caveats["dropping"] == "its own pickling leaves out rate"
        assert notebook["run.guard.locked(), run.mapped.tolist()"] == [False, [1, 2]]
        assert notebook["colab_salvage['run.foreign']['weights'].tolist()"] == [0, 1, 2]
        assert notebook["repr(Point(1))"] == "Point(x=1, y=2)"


@pytest.mark.slow
def test_the_third_formats_objects_of_libraries_load(tmp_path, monkeypatch):
    require("import accelerate\nimport bitsandbytes\nimport flax\nimport keras\nimport xgboost")
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    with Notebook(sys.executable, tmp_path) as notebook:
        loaded = notebook.load(SAMPLES / "libraries-v3")
        assert loaded.skipped == loaded.missing_parts == {}
        assert notebook["type(layer.weight).__name__, double(torch.ones(1)).item()"] == [
            "Marked",
            2,
        ]
        assert notebook["paged.tolist(), hasattr(paged, 'is_paged')"] == [[1, 1], False]
        assert notebook["[int(batch) for batch in loader], state.num_processes"] == [[4, 5], 1]
        assert notebook["bare.inner is dense, bare.optimizer.built"] == [True, True]
        assert notebook["wide.tolist(), matrix.num_row()"] == [[2**40], 2]
        assert notebook["jax.tree.leaves(Pair(1, 2)), dense.get_weights()[1].tolist()"] == [
            *([1, 2], [3])
        ]
