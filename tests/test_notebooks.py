"""The notebooks that we ship run from top to bottom."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

pytestmark = pytest.mark.slow

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
LOCAL = '%config SessionManager.provider = "local"'


def execute(name, site, folder, edits=None):
    """`edits` maps text that the notebook has once to what replaces it."""
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", 4)
    for old, new in {LOCAL: "" if site.colab else LOCAL, **(edits or {})}.items():
        (cell,) = (cell for cell in notebook.cells if old in cell.source)
        cell.source = cell.source.replace(old, new)
    environment = site.environment()
    del environment["COLAB_PERSIST_PROVIDER"]
    NotebookClient(notebook, timeout=600).execute(env=environment, cwd=str(folder))
    assert site.machines() == []
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    text = "\n".join(o.get("text") or o.data.get("text/plain", "") for o in outputs)
    return text, sum("image/png" in output.get("data", {}) for output in outputs)


def test_the_quickstart_resumes_training_on_a_new_runtime(site, tmp_path):
    text, plots = execute("quickstart", site, tmp_path)
    first, resumed = map(float, re.search(r"rose from (.*)% to (.*)%", text).groups())
    assert 50 < first < resumed
    assert "30 epochs" in text
    assert (plots, text.count("Cleanup verified"), text.count("Restored ")) == (2, 2, 1)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("resume", r"13 epochs done.*Restored .*10 epochs done.*The weights are identical"),
        ("datasets", r"12 shards.*last shard: [89]\d.*held at most [1-4] of 12"),
    ],
)
def test_the_other_notebooks_show_what_they_claim(name, expected, local, tmp_path):
    assert re.search(expected, execute(name, local, tmp_path)[0], re.DOTALL)
