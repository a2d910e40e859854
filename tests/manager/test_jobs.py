"""Scripts and detached cells. Most share one local runtime, each in a project of its own."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from colab_persist_ext import InvalidRequestError, RuntimeBusyError
from colab_persist_ext.events import Notice, Output
from tests.support.sites import Events
from tests.support.waiting import until

# Prints, and then goes on only once the test has made the file `go`.
GATED = """
import os, time
print("before")
while not os.path.exists("go"):
    time.sleep(0.02)
print("after")
"""


@pytest.fixture(scope="module")
def manager(shared_local):
    return shared_local.manager()


@pytest.fixture
def script(tmp_path):
    def write(code):
        (tmp_path / "job.py").write_text(code)
        return tmp_path / "job.py"

    return write


def await_log(manager, job, text):
    until(lambda: text in manager.job(job.id).log_tail)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_script_is_a_real_process_in_the_workspace(shared_local, manager, script, events):
    code = """
import os, sys
print(__name__, sys.argv[1:], os.getcwd() == os.environ["COLAB_WORKSPACE"])
print("to stderr", file=sys.stderr)
open(os.path.join(os.environ["COLAB_OUTPUT_DIR"], "result"), "w").write("kept")
sys.exit(7)
"""
    job = manager.run_script(script(code), ["a b", "--", "é"], project="process", listener=events)

    log = "__main__ ['a b', '--', 'é'] True\nto stderr\n"
    assert (job.status, job.exit_code, job.runtime_cleanup) == ("failed", 7, "pending")
    assert events.printed == job.log_tail == log
    assert Path(job.log_path).stat().st_mode & 0o077 == 0
    copy = script("").with_name("copy")
    restored = manager.restore(job.checkpoint.snapshot, project="process", to=copy)
    assert restored.checkpoint.durability == "local_synced"
    assert (copy / "outputs" / "result").read_text() == "kept"
    assert (copy / "outputs" / "run.log").read_text() == log


def test_a_script_imports_its_source_folder(manager, tmp_path):
    (tmp_path / "tools").mkdir()
    (tmp_path / "model.py").write_text("NAME = 'tiny'")
    (tmp_path / "tools" / "train.py").write_text("import model; print(model.NAME, __file__[-14:])")
    job = manager.run_script(tmp_path / "tools" / "train.py", project="source", source=tmp_path)
    assert (job.status, job.exit_code, job.log_tail) == ("completed", 0, "tiny tools/train.py\n")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"arguments": "--fast"}, "list of strings"),
        ({"arguments": [3]}, "list of strings"),
        ({"arguments": ["a\0b"]}, "list of strings"),
        ({"timeout": 0}, "above zero"),
        ({"checkpoint_seconds": -1}, "above zero"),
        ({"retries": -1, "follow": False}, "0 or more"),
        ({"secrets": ["NO_SUCH_TOKEN"]}, "no environment variable NO_SUCH_TOKEN"),
    ],
)
def test_a_bad_request_rents_nothing(local, script, options, words):
    with pytest.raises(InvalidRequestError, match=words):
        local.manager().run_script(script("pass"), **options)
    assert local.machines() == []


def test_a_running_job_is_checkpointed_and_holds_off_saves(shared_local, manager, script):
    options = {"project": "busy", "follow": False, "checkpoint_seconds": 0.2}
    job = manager.run_script(script(GATED), request_id="once", **options)
    assert manager.run_script(script(GATED), request_id="once", **options).id == job.id
    timed = until(lambda: manager.checkpoints(project="busy").checkpoints)
    assert timed[0].kind == "timed"
    assert manager.job(job.id).status == "running"

    refused = [
        manager.save,
        manager.stop,
        lambda: manager.stop(discard=True),
        lambda: manager.restore(project="busy", replace=True),
    ]
    for call in refused:
        with pytest.raises(RuntimeBusyError, match=f"job {job.id} of project 'busy'"):
            call()

    (shared_local.workspace("busy") / "go").touch()
    ended = manager.job(job.id, follow=True)
    assert (ended.status, ended.checkpoint.kind) == ("completed", "final")


def test_following_resumes_in_another_process_and_shows_each_line_once(
    shared_local, manager, script, events
):
    job = manager.run_script(script(GATED), project="resumed", follow=False)
    await_log(manager, job, "before\n")
    command = [sys.executable, "-m", "colab_persist_ext", "job", job.id, "--follow"]
    with subprocess.Popen(command, env=shared_local.environment(), stdout=subprocess.PIPE) as first:
        assert first.stdout.readline() == b"before\n"
        first.send_signal(signal.SIGINT)
    assert first.returncode == 130

    (shared_local.workspace("resumed") / "go").touch()
    assert manager.job(job.id, follow=True, listener=events).status == "completed"
    assert events.printed == "after\n"


def test_a_follower_misses_nothing_that_another_shows_meanwhile(
    shared_local, manager, script, events
):
    def hear(event):
        events(event)
        if len(events) == 1:
            (shared_local.workspace("twice") / "go").touch()
            manager.job(job.id, follow=True, listener=overtaker)

    overtaker = Events()
    job = manager.run_script(script(GATED), project="twice", follow=False)
    await_log(manager, job, "before\n")
    manager.job(job.id, follow=True, listener=hear)
    assert (events.printed, overtaker.printed) == ("before\nafter\n", "after\n")


def test_cancelling_lets_a_script_tidy_up_and_ends_all_its_children(manager, script, tmp_path):
    code = """
import subprocess, time
stubborn = subprocess.Popen(["sh", "-c", "trap '' INT TERM; sleep 600"])
daemon = subprocess.Popen(["sleep", "600"], start_new_session=True, env={})
try:
    print(stubborn.pid, daemon.pid, "ready")
    time.sleep(600)
finally:
    open("tidied", "w").close()
"""
    job = manager.run_script(script(code), project="cancelled", follow=False)
    await_log(manager, job, "ready")
    children = [int(pid) for pid in manager.job(job.id).log_tail.split()[:2]]

    ended = manager.cancel(job.id)
    assert ended.status == "cancelled"
    assert all(map(is_gone, children))
    manager.restore(ended.checkpoint.snapshot, project="cancelled", to=tmp_path / "copy")
    assert (tmp_path / "copy" / "tidied").exists()
    assert manager.cancel(job.id) == ended


@pytest.mark.parametrize(
    ("code", "timeout", "status", "detail"),
    [
        ("import time; time.sleep(600)", 0.5, "timed_out", "past its timeout of 0.5 s"),
        ("import os; os.kill(os.getpid(), 9)", None, "failed", "lack of memory"),
    ],
)
def test_an_abrupt_end_is_explained_and_checkpointed(
    manager, script, code, timeout, status, detail
):
    job = manager.run_script(script(code), project="abrupt", timeout=timeout)
    assert job.status == status
    assert detail in job.detail
    assert job.checkpoint.message == f"job {job.id} {status}"


def test_a_secret_reaches_the_job_and_no_log_or_checkpoint(
    shared_local, manager, script, tmp_path, monkeypatch
):
    secret = "hf_0123456789abcdef"
    monkeypatch.setenv("MODEL_TOKEN", secret)
    code = """
import os, sys, time
token = os.environ["MODEL_TOKEN"]
print(len(token), token[:9], end="")
time.sleep(0.1)
print(token[9:])
open("leak.txt", "w").write(token)
raise ValueError(token)
"""
    job = manager.run_script(script(code), project="secret", secrets=["MODEL_TOKEN"])
    assert job.log_tail.startswith("19 [secret]\n")
    assert job.log_tail.endswith("ValueError: [secret]\n")
    cell = manager.detach_cell(code, secrets=["MODEL_TOKEN"])
    cell = manager.job(cell.id, follow=True)
    assert cell.detail == "ValueError: [secret]"

    for ended in (job, cell):
        assert "leak.txt" in ended.checkpoint.left_out
        manager.restore(project=ended.project, to=tmp_path / ended.project)
    private = [shared_local.home / "ledger.sqlite", *(shared_local.home / "jobs").rglob("*")]
    files = [path for path in (*private, *tmp_path.rglob("*")) if path.is_file()]
    assert tmp_path / "secret" / "outputs" / "run.log" in files
    assert [path for path in files if secret.encode() in path.read_bytes()] == []


def test_a_detached_cell_shares_the_kernel_and_needs_no_client(shared_local, manager, events):
    manager.run_cell("total = 40")
    with shared_local.manager() as visitor:
        job = visitor.detach_cell(GATED + "total += step\ntotal", inputs={"step": 2})
    await_log(manager, job, "before")
    (shared_local.workspace() / "go").touch()

    ended = manager.job(job.id, follow=True, listener=events)
    assert (ended.status, ended.exit_code, events.printed) == (
        "completed",
        0,
        "before\nafter\n42\n",
    )
    assert manager.run_cell("", outputs=["total"]).variables == {"total": 42}


def test_cancelling_a_detached_cell_keeps_the_kernel(manager):
    job = manager.detach_cell("kept = 1\nimport time\nprint('ready')\ntime.sleep(600)")
    await_log(manager, job, "ready")
    assert manager.cancel(job.id).status == "cancelled"
    assert manager.run_cell("", outputs=["kept"]).variables == {"kept": 1}


def test_an_implicit_stop_spares_a_runtime_that_another_client_uses(shared_local, manager, script):
    manager.start()
    with shared_local.manager() as visitor:
        job = visitor.run_script(script("pass"), project="spared", stop=True)
    assert (job.status, job.runtime_cleanup) == ("completed", "pending")
    assert "Another client is using it" in job.detail
    assert len(shared_local.machines()) == 1


def test_only_our_own_jobs_are_known(manager):
    for call in (manager.job, manager.cancel):
        with pytest.raises(InvalidRequestError, match=r"no job '\.\./ledger'"):
            call("../ledger")


@pytest.mark.slow
def test_an_unwatched_job_releases_its_runtime_and_is_unknown_until_its_record_is_read(
    cloud, script, events
):
    def sleep_through_the_end(event):
        events(event)
        if isinstance(event, Output) and not seen_meanwhile:
            until(cloud.colab.vm.busy)  # Colab would not count the script's process as activity.
            (cloud.workspace() / "go").touch()
            until(lambda: not cloud.machines())
            seen_meanwhile.extend(cloud.manager().jobs())

    seen_meanwhile = []
    options = {"hardware": "cpu", "stop": True, "retries": 1, "listener": sleep_through_the_end}
    job = cloud.manager().run_script(script(GATED), **options)

    (gone,) = seen_meanwhile
    assert (gone.status, gone.exit_code, gone.runtime_cleanup) == ("unknown", None, "verified")
    # The record shows that there is nothing to retry.
    assert (job.id, job.status, job.exit_code) == (gone.id, "completed", 0)
    assert events.printed == "before\nafter\n"
    assert job.checkpoint.durability == "drive_flush_confirmed"
    assert cloud.machines() == []


def test_a_job_is_run_again_from_its_checkpoint_only_as_often_as_asked(local, script, events):
    code = """
import glob, os, time
print("earlier attempts:", len(glob.glob("*.begun")))
open(os.environ["COLAB_JOB_ID"] + ".begun", "w").close()
time.sleep(600)
"""
    manager = local.manager()

    def holds(files):
        return any(found.files == files for found in manager.checkpoints().checkpoints)

    with ThreadPoolExecutor() as pool:
        options = {"retries": 1, "checkpoint_seconds": 0.2, "listener": events}
        running = pool.submit(manager.run_script, script(code), **options)
        for attempt in (1, 2):  # Each leaves its mark and its log, beside the script and run.log.
            until(lambda: events.printed.count("\n") == attempt and holds(2 + 2 * attempt))  # noqa: B023
            local.reclaim()
        job = running.result()

    assert events.printed == "earlier attempts: 0\nearlier attempts: 1\n"
    assert [told.kind for told in events.of(Notice)].count("retrying") == 1
    assert (job.status, job.runtime_cleanup) == ("interrupted", "verified")
    assert [found.status for found in manager.jobs()] == ["interrupted"] * 2
    assert local.machines() == []
