"""The watcher as a real process: how it starts, survives, keeps secrets and ends."""

import json
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from colab_persist_ext.base.drafts import write_atomically
from colab_persist_ext.manager.lifecycle.handover import Letter, start_watcher
from tests.drive_standin.fixtures import drive_api  # noqa: F401
from tests.promises.evidence import leaks
from tests.support.waiting import until

SECRET = "a-secret-for-the-watcher"
JOB = """
import os, sys, time
runs = sys.argv[1]
with open(runs, "a") as file:
    print(len(os.environ["TOKEN"]), file=file)
while not os.path.exists(runs + ".go"):
    time.sleep(0.05)
open("result", "w").write("whole")
"""


class Night:
    def __init__(self, site, folder):
        self.site, self.folder, self._runs = site, folder, folder / "runs"
        (folder / "job.py").write_text(JOB)

    def start(self, line, **variables):
        # wakepy's own switch for machines that have no desktop to ask.
        variables |= {"WAKEPY_FAKE_SUCCESS": "yes"}
        return subprocess.Popen(
            [sys.executable, "-m", "colab_persist_ext", *line.split()],
            env=self.site.environment(start_watcher=True) | variables,
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, line, **variables):
        command = self.start(line, **variables)
        printed = command.communicate()[0]
        assert command.returncode == 0, printed
        return printed

    def detach(self, **variables):
        flags = "--detach --retries 3 --secret TOKEN --fetch result"
        self.run(f"run {flags} job.py -- {self._runs}", **variables)
        self.await_runs(1)

    def await_runs(self, count):
        until(lambda: self._runs.exists() and len(self._runs.read_text().split()) == count)

    def finish(self):
        Path(f"{self._runs}.go").touch()
        until(lambda: not self.site.watcher())
        assert ((self.folder / "result").read_text(), self.site.machines()) == ("whole", [])

    @property
    def log(self):
        return (self.site.home / "client.log").read_text()


@pytest.fixture
def night(cloud, tmp_path):
    return Night(cloud, tmp_path)


def watchers(site):
    lines = (process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"]))
    return sum(line[-2:] == ["colab_persist_ext.watcher", str(site.home)] for line in lines)


def kill(process):
    process.kill()
    until(lambda: not process.is_running() or process.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.slow
def test_it_outlives_its_terminal_and_the_next_call_brings_a_killed_one_back(night, cloud):
    night.detach(TOKEN=SECRET)
    watcher = until(cloud.watcher)
    assert watcher not in psutil.Process().children(recursive=True)
    until(lambda: "Keeping this computer awake" in night.log)
    cloud.reclaim()
    night.await_runs(2)
    assert watcher.memory_info().rss < 100 << 20

    kill(watcher)
    cloud.reclaim()
    night.run("status", TOKEN=SECRET)
    night.await_runs(3)
    assert SECRET not in " ".join(cloud.watcher().cmdline())
    night.finish()
    assert cloud.colab.allocations == 3
    assert "may sleep again" in night.log
    assert not leaks([SECRET], cloud.home)


@pytest.mark.slow
def test_watch_takes_over_with_the_secrets_and_hands_them_back_at_an_interrupt(night, cloud):
    night.detach(TOKEN=SECRET)
    background = until(cloud.watcher)
    foreground = night.start("watch")
    try:
        until(lambda: (found := cloud.watcher()) and found.pid == foreground.pid)
        until(lambda: not background.is_running() or background.status() == psutil.STATUS_ZOMBIE)
        cloud.reclaim()
        night.await_runs(2)
        foreground.send_signal(signal.SIGINT)
        assert "Getting a new one" in foreground.communicate()[0]
    finally:
        foreground.kill()
    until(cloud.watcher)
    cloud.reclaim()
    night.await_runs(3)
    night.finish()
    assert "Nothing is left to watch" in night.run("watch")


@pytest.mark.slow
def test_a_follower_makes_the_retries_until_it_is_killed(night, cloud):
    line = f"run --retries 3 --secret TOKEN --fetch result job.py -- {night.folder / 'runs'}"
    follower = night.start(line, TOKEN=SECRET)
    try:
        night.await_runs(1)
        watcher = until(cloud.watcher)
        cloud.reclaim()
        night.await_runs(2)
        assert f" {watcher.pid} colab_persist_ext.manager.lifecycle.machines" not in night.log
    finally:
        follower.kill()
        follower.communicate()
    cloud.reclaim()
    night.await_runs(3)
    assert f" {watcher.pid} colab_persist_ext.manager.lifecycle.machines" in night.log
    night.finish()
    assert cloud.colab.allocations == 3


@pytest.mark.slow
def test_of_several_that_start_at_once_only_one_stays(night, cloud):
    night.detach(TOKEN=SECRET)
    for _ in range(3):
        start_watcher(cloud.home, Letter())
    until(lambda: watchers(cloud) == 1)
    night.finish()


@pytest.mark.slow
def test_it_mounts_a_dropped_drive_again(night, cloud):
    night.detach(TOKEN=SECRET, COLAB_PERSIST_CHECKPOINT_SECONDS="0.3")
    until(lambda: "was QUEUED and is RUNNING" in night.log)  # So only the watcher is left to act.
    cloud.colab.vm.mount.die()
    until(lambda: "Drive is back" in night.log)
    night.finish()


@pytest.mark.slow
def test_it_renews_a_token_that_has_lapsed(night, cloud, drive_api):  # noqa: F811
    drive_api.accepts_token = lambda token: True
    store = {"STORE": "drive-api", "DRIVE_URL": drive_api.url, "QUOTA_PROJECT": "mine"}
    night.detach(TOKEN=SECRET, **{f"COLAB_PERSIST_{key}": value for key, value in store.items()})
    until(lambda: "was QUEUED and is RUNNING" in night.log)
    file = cloud.content() / "colab-persist" / "drive-access.json"
    write_atomically(file, json.dumps(json.loads(file.read_text()) | {"expires_at": 1}))
    until(lambda: json.loads(file.read_text())["expires_at"] > 1)
    night.finish()


@pytest.mark.slow
def test_a_suspended_one_holds_up_no_job_and_a_deleted_home_ends_it(local, tmp_path):
    (tmp_path / "job.py").touch()
    with local.manager(start_watcher=True, notify=None) as manager:
        manager.run_script(tmp_path / "job.py")
        watcher = until(local.watcher)
        watcher.suspend()
        try:
            assert manager.run_script(tmp_path / "job.py").status == "completed"
        finally:
            watcher.resume()
        until(lambda: watchers(local) == 1)
    watcher.suspend()  # So that it writes nothing while the folder goes.
    try:
        local.reclaim()
        shutil.rmtree(local.home)
        watcher.resume()
        until(lambda: not watchers(local))
    finally:
        with suppress(psutil.NoSuchProcess):
            watcher.kill()


@pytest.mark.slow
def test_a_notebook_gives_its_secrets_to_a_watcher_that_another_call_has_started(
    night, cloud, monkeypatch
):
    notebook, runs = cloud.manager(start_watcher=True), [str(night.folder / "runs")]
    with monkeypatch.context() as kernel:
        kernel.setenv("TOKEN", SECRET)
        notebook.run_script(
            night.folder / "job.py", runs, follow=False, retries=1, secrets=["TOKEN"]
        )
    night.await_runs(1)
    kill(until(cloud.watcher))
    night.run("status")
    until(cloud.watcher)
    notebook.jobs()
    cloud.reclaim()
    night.await_runs(2)


def test_retries_that_nothing_will_make_are_warned_of(shared_local, tmp_path, events):
    (tmp_path / "job.py").touch()
    manager = shared_local.manager(start_watcher=False)
    manager.run_script(tmp_path / "job.py", follow=False, retries=1, listener=events)
    assert ("colab-persist watch" in events.told, shared_local.watcher()) == (True, None)
