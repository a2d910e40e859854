"""Colab's notebooks run unchanged: in the kernel, after one line, and as a job."""

import importlib.util
import subprocess
import sys

import pytest

from tests.support.environments import unavailable
from tests.unchanged import published

WAYS = ("kernel", "line", "job")
CASES = [
    pytest.param(
        site, name, way, marks=() if (name, way) == ("plots", "kernel") else pytest.mark.slow
    )
    for name in published.NOTEBOOKS
    for way in WAYS
    for site in (
        ["local"] if name == "trainer" else ["local", "cloud"] if way == "job" else ["cloud"]
    )
]


@pytest.mark.parametrize(("place", "name", "way"), CASES)
def test_a_published_notebook_runs(request, place, name, way, colab_kernel, here, tmp_path):
    if name == "trainer" and not importlib.util.find_spec("transformers"):
        unavailable("needs transformers")
    site, (cells, proof) = request.getfixturevalue(place), published.NOTEBOOKS[name]
    published.write_assets(tmp_path / "assets")
    cells = [cell.replace("{assets}", str(tmp_path / "assets")) for cell in cells]
    kernel = ["papermill", "in.ipynb", "out.ipynb", "--language=python", "-k"]
    if way == "line":
        cells = ["%colab_auto --gpu T4 --secret MY_TOKEN", *cells]
        command = [*kernel, "python3"]
    elif way == "kernel":
        cells = ["%colab_use --secret MY_TOKEN"] * (name == "forms") + cells
        command = [*kernel, colab_kernel]
    else:
        command = ["colab_persist_ext", "run", "--secret=MY_TOKEN", "-o", "out.ipynb", "in.ipynb"]
    published.write(here / "in.ipynb", cells)
    (here / "note.txt").write_text("mine")

    environment = site.environment() | {"MY_TOKEN": "hf_123456789"}
    done = subprocess.run(
        [sys.executable, "-m", *command], cwd=here, env=environment, text=True, capture_output=True
    )

    assert done.returncode == 0, done.stdout + done.stderr
    assert proof in published.text_of(here / "out.ipynb")
    made = {path.name for path in here.iterdir()} - {"in.ipynb", "out.ipynb", "note.txt"}
    if name == "plots":
        assert any(
            "image/png" in o.get("data", ()) for o in published.outputs_of(here / "out.ipynb")
        )
        assert (here / "curve.png").read_bytes().startswith(b"\x89PNG")
        assert (here / "note.txt").read_text() == "mine"
        assert sorted((here / note).read_text() for note in made - {"curve.png"}) == ["one", "two"]
    else:
        assert made == set()
    if way == "job":
        assert (site.machines(), bool(site.manager().checkpoints(project="in").checkpoints)) == (
            [],
            True,
        )
    else:
        assert [saved.project for saved in site.manager().stop().checkpoints] in (["thesis"], [])
