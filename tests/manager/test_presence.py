"""While work runs, Colab sees a client. It never sees one on behalf of an idle runtime."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from colab_persist_ext.manager.connection import presence
from colab_persist_ext.providers.colab import tunnel
from tests.promises import evidence
from tests.support.sites import detached
from tests.support.waiting import until

pytestmark = pytest.mark.slow
HELD = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.02)\nos.remove('go')"


@pytest.fixture
def manager(shared_cloud, monkeypatch):
    monkeypatch.setattr(presence, "LOOK_SECONDS", 0.2)
    monkeypatch.setattr(tunnel, "_PING_TIMEOUT", 0.2)
    with shared_cloud.manager() as first:
        detached(first, "")  # It waits for all of the runtime's kernels.
    until(has_rested)
    shared_cloud.colab.vm.pings = 0
    with shared_cloud.manager() as manager:
        yield manager


@pytest.fixture
def vm(shared_cloud, manager):
    return shared_cloud.colab.vm


def has_rested():
    return not any("_follow" in thread.name for thread in threading.enumerate())


def watched(vm):
    """For each busy kernel, whether a client has a socket on it."""
    return [bool(k["connections"]) for k in vm.kernels() if k["execution_state"] == "busy"]


def looks(colab):
    return sum(request.path.endswith("status.json") for request in colab.requests)


def test_a_detached_job_has_a_socket_and_pings_until_it_ends(
    shared_cloud, manager, vm, tmp_path, monkeypatch
):
    (tmp_path / "job.py").write_text(HELD)
    manager.run_script(tmp_path / "job.py", follow=False)
    until(lambda: vm.pings and watched(vm) == [True])
    (keeper,) = (k["id"] for k in vm.kernels() if k["execution_state"] == "busy")
    before = looks(shared_cloud.colab)
    until(lambda: looks(shared_cloud.colab) > before + 5)
    assert vm.pings == 1

    monkeypatch.setattr(presence, "PING_SECONDS", 0.5)
    until(lambda: vm.pings >= 3)
    cut = set(vm.websockets)
    vm.drop_websockets()
    until(lambda: keeper in [socket.kernel for socket in vm.websockets - cut])

    (shared_cloud.workspace() / "go").touch()
    until(has_rested)
    until(lambda: keeper not in [socket.kernel for socket in vm.websockets])
    assert evidence.report(vm).activities == ()


def test_a_long_cell_is_pinged_for(shared_cloud, manager, vm):
    with ThreadPoolExecutor() as pool:
        cell = pool.submit(manager.run_cell, HELD)
        until(lambda: vm.pings and watched(vm) == [True])
        (shared_cloud.workspace() / "go").touch()
        cell.result()
    until(has_rested)


def test_a_long_save_has_a_socket_and_a_ping(shared_cloud, manager, vm):
    manager.run_cell("open('changed', 'w').close()")
    shared_cloud.colab.faults.flush_held = True
    with ThreadPoolExecutor() as pool:
        save = pool.submit(manager.save)
        try:
            until(lambda: vm.pings and watched(vm) == [True])
        finally:
            shared_cloud.colab.faults.flush_held = False
        save.result()
    until(has_rested)


def test_an_idle_runtime_gets_no_ping(manager, vm):
    manager.status()
    manager.job("last")
    manager.complete("impor", 5)
    until(has_rested)
    assert vm.pings == 0


def test_the_last_report_of_a_supervisor_that_hangs_is_no_work(
    shared_cloud, manager, vm, tmp_path, monkeypatch
):
    monkeypatch.setattr(presence, "STALE_SECONDS", 2)
    (tmp_path / "job.py").write_text(HELD)
    job = manager.run_script(tmp_path / "job.py", follow=False)
    until(lambda: vm.pings)
    os.kill(supervisor := evidence.supervisor_pid(vm), signal.SIGSTOP)
    try:
        until(has_rested)
    finally:
        os.kill(supervisor, signal.SIGCONT)
    (shared_cloud.workspace() / "go").touch()
    assert manager.job(job.id, follow=True).status == "completed"
