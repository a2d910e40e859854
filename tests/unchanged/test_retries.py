"""`--retries` and `resume` from each front end, with real kernels and a Drive that loses writes."""

import json
from pathlib import Path

import pytest

from tests.support.notebook import open_notebook
from tests.support.waiting import until

CUT_OFF_ONCE = """
import os, time
if not os.path.exists({flag!r}):
    open({flag!r}, "w").close()
    print("reclaim now", flush=True)
    time.sleep(600)
print("steps", steps)
"""


def cut_off_once(notebook, site, flag, line=""):
    reclaimed = []

    def reclaim(cell):
        if "reclaim now" in cell.text and not reclaimed:
            reclaimed.append(site.reclaim())

    return notebook.run(line + CUT_OFF_ONCE.format(flag=str(flag)), on_output=reclaim)


@pytest.mark.slow
def test_one_line_takes_a_notebook_through_a_reclaim_and_resume_takes_it_on(cloud, tmp_path):
    with open_notebook(cloud, tmp_path) as notebook:
        assert "up to 2 retries" in notebook.check("%colab_auto --gpu T4 --retries 2").text
        notebook.check("steps = [1]")
        notebook.check("steps.append(2); print('appended')")
        retried = cut_off_once(notebook, cloud, tmp_path / "first")
        assert retried.ok, retried.text
        assert retried.text.endswith("steps [1, 2]\n")
        assert ("resumable()" in retried.text, "appended\n" in retried.text) == (True, False)

        notebook.check("%colab_save")
        lost = cut_off_once(notebook, cloud, tmp_path / "second", "%%colab_run --retries 0")
        assert (lost.ok, cloud.machines()) == (False, [])
        assert "%colab_resume goes on" in lost.text

    with open_notebook(cloud, tmp_path) as morning:
        resumed = morning.check("%colab_resume")
        assert resumed.text.endswith("steps [1, 2]\n")
        assert "T4" in resumed.text


@pytest.mark.slow
def test_a_script_is_resumed_from_a_terminal(local, command, tmp_path):
    flag = str(tmp_path / "flag")
    (tmp_path / "job.py").write_text(
        "import sys; steps = sys.argv[1:]" + CUT_OFF_ONCE.format(flag=flag)
    )
    assert command(local, "resume").code == 2
    assert command(local, "run --detach --fetch outputs/run.log job.py -- 7").code == 0
    until(Path(flag).exists)
    local.reclaim()
    resumed = command(local, "resume")
    assert (resumed.code, resumed.out, local.machines()) == (0, "steps ['7']\n", [])
    assert "Brought back" in resumed.err


def test_an_installed_kernel_keeps_its_retries(local, command, monkeypatch, tmp_path):
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path))
    assert command(local, "kernel install --cpu --retries -1").code == 2
    name = command(local, "kernel install --cpu --retries 3 --json").json["name"]
    spec = json.loads((tmp_path / "kernels" / name / "kernel.json").read_text())
    assert "--retries=3" in spec["argv"]
    with open_notebook(local, tmp_path, kernel=name) as notebook:
        assert "up to 3 retries" in notebook.check("%colab_use -p study").text
