"""A bad setting stops new work, and never the calls that save, fetch, look or stop."""

import json
import os
import subprocess
import sys

import pytest

from colab_persist_ext import InvalidRequestError
from tests.mcp_server.agent import serve
from tests.support.notebook import open_notebook
from tests.support.sites import Events

WRONG = {
    "idle_seconds": -1,
    "max_seconds": "soon",
    "release_seconds": float("nan"),
    "exclude": ["[z-a]"],
    "accelerator": "V100",
    "store": "gs://b/x",
    "project": "no such name",
}


def test_work_can_be_rescued_and_stopped_whatever_else_is_wrong(local, tmp_path):
    good = local.manager(idle_seconds=5000)
    (script := tmp_path / "job.py").write_text(
        "import time; open('result', 'w').write('kept'); print('up', flush=True); time.sleep(200)"
    )
    job = good.run_script(script, follow=False)
    good.run_cell("open('result', 'w').write('kept')")
    (local.home / "config.json").write_text('{"idel_seconds": 5}')
    bad = local.manager(**WRONG)

    def warned(call, *arguments, **options):
        result = call(*arguments, **options, listener=(heard := Events()))
        assert heard.told.count("No new work starts") == len(WRONG) + 1
        assert "Did you mean idle_seconds?" in heard.told
        return result

    for start in (bad.start, lambda: bad.run_cell("1"), lambda: bad.start_compute("1")):
        with pytest.raises(InvalidRequestError):
            start()
    with pytest.raises(InvalidRequestError, match="not a project name"):
        bad.get("result", tmp_path / "result")
    assert len(warned(bad.sessions)) == len(warned(bad.jobs)) == 1
    assert warned(bad.job, job.id).status == "running"
    assert warned(bad.cancel, job.id).status == "cancelled"
    warned(bad.get, "result", tmp_path / "result", project="default")
    assert (tmp_path / "result").read_text() == "kept"
    assert warned(bad.save)

    good.idle_seconds = True
    good.save()
    status = bad.status()
    assert len(status.warnings) == len(WRONG) + 1
    assert 4000 < status.runtimes[0].release_in <= 5000
    assert warned(bad.stop).runtime_cleanup == "verified"
    assert not local.machines()


@pytest.mark.slow
def test_every_front_end_stops_a_runtime_despite_a_bad_setting(local, tmp_path):
    local.manager().start()
    with open_notebook(local, tmp_path, max_units="plenty") as notebook:
        notebook.check("%config SessionManager.idle_seconds = -1")
        assert not notebook.run("%%colab_run\n1").ok
        shown = notebook.check("%colab_stop").text
    assert "COLAB_PERSIST_MAX_UNITS must be a number" in shown
    assert "idle_seconds must be a number above zero" in shown
    assert not local.machines()

    local.manager().start()
    with serve(local, tmp_path, max_units="plenty") as agent:
        assert "MAX_UNITS" in agent.refusal("run_code", code="1")
        assert "MAX_UNITS" in agent.finish("runtime_status")["warnings"][0]
        assert "MAX_UNITS" in agent.finish("safe_stop")["notes"][0]
    assert not local.machines()

    local.manager().start()
    (local.home / "config.json").write_text(json.dumps({"idle_seconds": "soon", "unheard": 1}))
    command = [sys.executable, "-m", "colab_persist_ext", "stop"]
    done = subprocess.run(command, env=local.environment(), capture_output=True, text=True)
    assert done.returncode == 0
    assert "Warning: Unknown setting 'unheard'" in done.stderr
    assert not local.machines()


@pytest.mark.parametrize(
    "wrong", [{"provider": "locl"}, {"colab_url": "ftp://x"}, {"credentials": 5}, {"home": None}]
)
def test_a_setting_that_finds_the_runtime_is_always_needed(local, wrong):
    with pytest.raises(InvalidRequestError):
        local.manager(**wrong).stop()


def test_a_mended_setting_counts_at_once(local, events):
    local.home.mkdir()
    (local.home / "config.json").write_text('{"max_units": 0}')
    manager = local.manager(idle_seconds=0)
    assert len(manager.status().warnings) == 2
    (local.home / "config.json").write_text('{"max_units": 3}')
    manager.idle_seconds = 60
    assert (manager.status().warnings, manager.max_units) == ((), 3)


def test_a_misspelt_variable_gets_one_warning(local, events, monkeypatch):
    monkeypatch.setitem(os.environ, "COLAB_PERSIST_IDLE_SECS", "5")
    manager = local.manager()
    manager.jobs()
    manager.jobs(listener=events)
    manager.jobs(listener=events)
    assert events.told == (
        "COLAB_PERSIST_IDLE_SECS is not a setting, and has no effect. "
        "Did you mean COLAB_PERSIST_IDLE_SECONDS?"
    )
