"""Notifications and the story of a night, with real runtimes, kernels, commands and agents."""

import psutil
import pytest

from colab_persist_ext import Caller
from tests.mcp_server.agent import serve
from tests.promises.evidence import kill_supervisor
from tests.support.notebook import open_notebook
from tests.support.run_all import RunAll
from tests.support.sites import printed
from tests.support.waiting import until

pytestmark = pytest.mark.slow

TRAIN = """
import os, time
from colab_persist_ext import resumable
losses = []
for step in resumable(range(1, 10_001), losses):
    losses.append(1 / step)
    if not os.path.exists({go!r}):
        time.sleep(0.05)
"""


def reclaim_after_a_save(site, project, go):
    """Once a checkpoint holds the loop's place. The next try then runs at full speed."""
    loops = site.content() / "colab-persist/projects" / project / "state/loops"
    until(lambda: list(loops.glob("*/*/*/state-*")))
    manager = site.manager(project=project)
    known = len(manager.checkpoints().checkpoints)
    until(lambda: len(manager.checkpoints().checkpoints) > known + 1)
    site.reclaim()
    go.touch()


def test_the_address_stays_in_the_supervisors_memory_and_outlives_its_death(
    cloud, ntfy, command, tmp_path, monkeypatch
):
    monkeypatch.setenv("COLAB_PERSIST_NOTIFY", ntfy.address)
    monkeypatch.setenv("COLAB_PERSIST_NOTIFY_SECONDS", "0.001")
    assert "has taken a test message" in command(cloud, "doctor").out
    manager = cloud.manager()
    (tmp_path / "endless.py").write_text("import time; time.sleep(9000)")
    job = manager.run_script(tmp_path / "endless.py", follow=False)
    until(lambda: manager.job(job.id).status == "running")
    until(lambda: list(cloud.content().glob("*/projects/default/state/jobs/*.json")))
    kill_supervisor(cloud.colab.vm)
    until(lambda: "default: interrupted" in ntfy.titles())
    assert ntfy.name not in printed(manager, "import os; print(os.environ)")
    (tmp_path / "go").touch()
    manager.run_cell(TRAIN.format(go=str(tmp_path / "go")))
    until(lambda: "Reached turn 10,000 of 10,000." in ntfy.messages()[-1]["message"])
    assert ntfy.titles()[-1] == "default: completed"
    until(lambda: not ntfy.postponed())

    for process in psutil.process_iter(["cmdline"]):
        assert ntfy.name not in str(process.info["cmdline"])
    for folder in cloud.home, cloud.content():
        for file in filter(lambda path: path.is_file(), folder.rglob("*")):
            assert ntfy.name.encode() not in file.read_bytes(), file


def test_an_agents_script_goes_on_after_a_reclaim_and_its_result_tells_of_it(
    local, webhook, tmp_path, monkeypatch
):
    monkeypatch.setenv("WAKEPY_FAKE_SUCCESS", "yes")
    (tmp_path / "train.py").write_text(TRAIN.format(go=str(tmp_path / "go")))
    with serve(local, tmp_path, notify=webhook.address, start_watcher=True) as agent:
        agent.finish("start_runtime")
        options = {"script_path": "train.py", "retries": 1, "checkpoint_seconds": 1}
        first = agent.run_script(**options, wait_seconds=0)["job_id"]
        reclaim_after_a_save(local, "default", tmp_path / "go")
        last = agent.finish("colab_compute_job", job_id=first, cursor=1, wait_seconds=45)
        assert (last["status"], last["job_id"] != first) == ("completed", True)
        assert last["story"][1] == "Reached turn 10,000 of 10,000, with losses 0.0001."
        assert "It went on from turn " in last["story"][2]
        assert last["story"][3] == 'list_files(project="default") lists what it left.'
    until(lambda: len(webhook.messages()) == 3)
    assert sorted(m["event"] for m in webhook.messages()) == ["ended", "lost", "retried"]
    assert not local.machines()


def test_an_agent_is_told_of_a_run_all_in_its_own_tools(local, tmp_path):
    manager = local.manager()
    (tmp_path / "go").touch()
    manager.wait(manager.detach_cell(TRAIN.format(go=str(tmp_path / "go"))).id)
    manager.run_cell("x = 1", caller=Caller(tmp_path))
    manager.stop()
    with serve(local, tmp_path) as agent:
        story = agent.finish("colab_compute_job", job_id="last")["story"]
        assert agent.finish("colab_compute_job", job_id="last", wait_seconds=45)["story"] == story
    assert story[0].startswith("Before it, job ")
    assert story[-1] == '  list_files(project="default") lists what it left.'


def test_a_variable_that_holds_the_address_costs_no_other_variable(local, webhook, events):
    manager = local.manager(notify=webhook.address)
    manager.run_cell(f"kept = 5; address = {webhook.address!r}")
    manager.stop(listener=events)
    assert "address (" in events.told
    assert printed(manager, "print(kept, 'address' in dir())") == "5 False\n"


def test_a_notebook_draws_the_curves_of_the_training_before_its_last_cell(local, tmp_path):
    (tmp_path / "go").touch()
    with open_notebook(local, tmp_path) as notebook:
        notebook.check(f"%%colab_run\n{TRAIN.format(go=str(tmp_path / 'go'))}")
        notebook.check("%%colab_run\nx = 1")
        shown = notebook.check("%colab_job last")
    assert "Reached turn 10,000 of 10,000, with losses 0.0001." in shown.text
    chart = shown.contents("display_data")[-1]["data"]["text/html"]
    assert ("<b>losses</b>" in chart, chart.count("<svg")) == (True, 1)


def test_a_run_all_whose_notebook_is_gone_gives_one_ending_and_a_morning(
    local, ntfy, command, tmp_path, monkeypatch
):
    monkeypatch.setenv("WAKEPY_FAKE_SUCCESS", "yes")
    settings = {"notify": ntfy.address, "start_watcher": True, "checkpoint_seconds": 1}
    with open_notebook(local, tmp_path, **settings) as notebook:
        train = TRAIN.format(go=str(tmp_path / "go"))
        run = RunAll(notebook, "%colab_auto -p thesis --retries 1", train, "x = 1", "y = 2")
        run.until_shown("The runtime has the 2 cells queued next")
        notebook.kernel.shutdown_kernel(now=True)
    reclaim_after_a_save(local, "thesis", tmp_path / "go")
    until(lambda: "thesis: completed" in ntfy.titles())
    assert sorted(ntfy.titles()) == [
        "thesis: completed",
        "thesis: going on",
        "thesis: runtime lost",
    ]
    assert ntfy.messages()[-1]["message"].startswith("3 cells ran for ")
    assert "Reached turn 10,000 of 10,000." in ntfy.messages()[-1]["message"]
    morning = command(local, "job last").out
    assert "(y = 2): completed" in morning
    assert "Reached turn 10,000 of 10,000" in morning
    assert morning.count("Reclaimed") == 1
