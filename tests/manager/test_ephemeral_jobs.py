"""Code on a runtime of its own, which saves nothing and is released however the job ends."""

import subprocess
import sys
import threading
from pathlib import Path

import pytest

from colab_persist_ext import InvalidRequestError
from tests.support.waiting import until


@pytest.mark.parametrize(
    ("code", "options", "words"),
    [
        ("pass", {"timeout": 901}, "at most 900 s"),
        ("pass", {"hardware": "V100"}, "Unknown hardware 'V100'"),
        ("#" * (256 * 1024 + 1), {}, "256 KiB"),
        (" \n", {}, "1 byte"),
        ("'\ud800'", {}, "not valid Unicode"),
    ],
    ids=["timeout", "hardware", "size", "empty", "surrogate"],
)
def test_an_ephemeral_job_past_a_limit_is_refused(local, code, options, words):
    manager = local.manager()
    with pytest.raises(InvalidRequestError, match=words):
        manager.start_compute(code, **options)
    assert (manager.jobs(), local.machines()) == ((), [])


def test_an_ephemeral_job_is_ended_at_ten_mebibytes_of_output(local):
    manager = local.manager()
    job = manager.start_compute("while True: print('x' * 65535)")
    ended = manager.job(job.id, follow=True)
    assert (ended.status, ended.runtime_cleanup) == ("failed", "verified")
    assert "passed 10.0 MiB" in ended.detail
    assert Path(ended.log_path).stat().st_size == 10 << 20
    assert len(ended.log_tail) == 64 << 10
    assert not (local.home / "store").exists()


@pytest.mark.slow
def test_an_ephemeral_runtime_releases_itself_when_its_client_is_gone(cloud, events):
    code = """
import os, time
from colab_persist_ext import SessionManager
manager = SessionManager()
job = manager.start_compute("import time; time.sleep(600)", timeout=5)
while manager.job(job.id).status == "queued":
    time.sleep(0.05)
os._exit(0)
"""
    subprocess.run([sys.executable, "-c", code], env=cloud.environment(), check=True)
    until(lambda: not cloud.machines())

    def end_the_outage(event):
        events(event)
        cloud.colab.faults.listing_down = False

    cloud.colab.faults.listing_down = True
    manager = cloud.manager()
    (job,) = manager.jobs()
    assert (job.status, job.runtime_cleanup) == ("running", "pending")  # As last known.
    job = manager.job(job.id, follow=True, listener=end_the_outage)
    assert (job.status, job.runtime_cleanup) == ("unknown", "verified")
    assert f"Still following job {job.id}" in events.told
    assert cloud.colab.allocations == 1


def test_an_ephemeral_job_cancelled_during_its_allocation_never_runs(cloud):
    manager, faults = cloud.manager(), cloud.colab.faults
    faults.assign_reply_held = True
    job = manager.start_compute("print('ran')")
    until(cloud.machines)
    cancelling = threading.Thread(target=manager.cancel, args=(job.id,))
    cancelling.start()
    until(lambda: manager.known_job(job.id).status == "cancelled")
    faults.assign_reply_held = False
    cancelling.join()
    ended = manager.job(job.id)
    assert (ended.status, ended.log_tail, ended.runtime_cleanup) == ("cancelled", "", "verified")
    assert cloud.machines() == []
