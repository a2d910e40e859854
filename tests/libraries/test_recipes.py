"""Each library's usual recipe does the same across a stop as it does in plain Python.

A recipe is a script. `# The runtime stops here.` cuts it into cells, each for a new runtime, and
its `show` prints the results that must be equal. Timed captures are taken all the while.
"""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.environments import unavailable
from tests.support.hub import Hub, small_llama

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

RECIPES = Path(__file__).with_name("recipes")
STOP = "# The runtime stops here.\n"
PRELUDE = '''
import hashlib
def show(label, *values):
    print("result:", label, *values, flush=True)
def digest(arrays):
    """Of tensors or arrays, bit for bit."""
    plain = (a.detach().double().numpy() if hasattr(a, "detach") else a for a in arrays)
    data = b"".join(__import__("numpy").asarray(array).tobytes() for array in plain)
    assert data
    return hashlib.sha256(data).hexdigest()[:16]
def write_passages(file):
    """Sentences of the Python Language Reference, which ships with Python."""
    import csv, pydoc_data.topics
    sentences = " ".join(pydoc_data.topics.topics["specialnames"].split()).split(". ")
    with open(file, "w", newline="") as out:
        csv.writer(out).writerows([["text"], *([s] for s in sentences if len(s) > 80)][:33])
'''
TROUBLE = r"not saved|not restored|trial load|May not be|not whole|keep older"


def results(text):
    return re.findall(r"result: .*", text)


def require(code):
    for package in set(re.findall(r"(?m)^(?:import|from) (\w+)", code)):
        if not importlib.util.find_spec(package):
            unavailable(f"needs {package}")


def in_plain_python(code, folder):
    folder.mkdir()
    (folder / "recipe.py").write_text(code)
    environment = os.environ | {"HF_HOME": str(folder / "cache")}
    done = subprocess.run(
        [sys.executable, "recipe.py"], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return results(done.stdout)


@pytest.fixture
def _hub(monkeypatch):
    require("import torch\nimport transformers")
    with Hub("small/llama", small_llama()) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        yield


@pytest.mark.usefixtures("_hub")
@pytest.mark.parametrize("name", sorted(path.stem for path in RECIPES.glob("*.txt")))
def test_a_recipe_gives_the_results_of_plain_python(name, local, events, tmp_path):
    code = PRELUDE + (RECIPES / f"{name}.txt").read_text()
    require(code)
    expected = in_plain_python(code, tmp_path / "plain")
    manager = local.manager(checkpoint_seconds=1)
    *first, last = code.split(STOP)
    try:
        for cell in first:
            manager.run_cell(cell, listener=events, stop=True)
            assert local.machines() == []
        manager.run_cell(last, listener=events)
    finally:
        print(events.told, events.printed[-3000:], sep="\n")
    assert results(events.printed) == expected != []
    assert events.told.count("Restored ") == len(first)
    allowed = re.findall(r"# The user is told: (.*)", code)
    assert all(words in events.told for words in allowed)
    troubles = [line for line in events.told.splitlines() if re.search(TROUBLE, line)]
    assert [line for line in troubles if not any(words in line for words in allowed)] == []
