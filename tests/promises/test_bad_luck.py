"""Promises 10 and 11 on a full disk, a bad line and a laptop that sleeps."""

import os
import signal
import threading
import time
from contextlib import contextmanager

import pytest

from tests.promises import evidence
from tests.promises.client import Client
from tests.standin import ColabStandIn
from tests.standin.web import Request
from tests.support.sites import Events, Site, printed
from tests.support.waiting import until

pytestmark = pytest.mark.slow


@pytest.fixture
def remote(sandbox, tmp_path):
    """A site behind a line that can be slow, or die."""
    with ColabStandIn(line=True) as colab, Site(tmp_path / "home", colab) as site:
        yield site


@contextmanager
def asleep(client, site):
    client.signal(signal.SIGSTOP)
    if site.colab:
        site.colab.line.go_dead()
    yield
    client.signal(signal.SIGCONT)


def test_a_full_disk_warns_and_lets_work_be_saved(cloud, events, tmp_path):
    cloud.colab.disk_bytes = 600 << 20
    with cloud.manager() as manager:
        manager.run_cell("open('model', 'w').write('trained'); epoch = 3")
        manager.save()
        manager.run_cell("open('notes', 'w').write('unsaved'); epoch = 4")
    vm = cloud.colab.vm
    with pytest.raises(OSError, match="No space"), open(vm.content / "hog", "wb", 0) as file:  # noqa: PT012
        while True:
            file.write(bytes(1 << 20))
    until(lambda: "disk is full" in " ".join(evidence.report(vm).warnings))

    manager = cloud.manager()
    assert "disk is full" in manager.status().runtimes[0].warnings[0]
    manager.run_cell("!echo {epoch}", listener=events)
    assert (events.printed.split(), "disk is full" in events.told) == (["4"], True)
    manager.get("notes", tmp_path / "notes")
    manager.save()
    manager.run_cell("!rm ../../hog")
    manager.checkpoint_seconds = 1  # The save has linked the file, which the next one lets go of.
    manager.prepare()
    until(lambda: not evidence.report(vm).warnings)
    assert manager.stop().runtime_cleanup == "verified"
    assert evidence.on_drive(cloud.colab) == {"model": "trained", "notes": "unsaved"}


def test_old_figures_are_not_shown_as_current(cloud):
    manager = cloud.manager()
    manager.start()
    vm = cloud.colab.vm
    os.kill(evidence.supervisor_pid(vm), signal.SIGSTOP)
    evidence.age_report(vm, 600)
    (runtime,) = manager.status().runtimes
    assert (runtime.state, runtime.resources, runtime.release_in) == ("unreachable", None, None)
    assert "last reported 10 min ago" in runtime.warnings[0]


@pytest.mark.slow
def test_a_cell_that_ended_while_its_client_slept_has_completed(local, held):
    cell = held(before="print('before', flush=True)", after="print('after'); epoch = 3")
    with Client(local.settings) as client:
        client.send("run_cell", cell.code, settings={"idle_seconds": 3})
        cell.wait_until_held()
        with asleep(client, local):
            cell.finish()
            until(lambda: not local.machines())
        outcome = client.receive()
    assert (outcome.error, Events(outcome.events).printed) == (None, "before\nafter\n")


@pytest.mark.slow
def test_a_cell_whose_end_cannot_be_read_is_unknown_until_it_can(remote, held, events):
    cell = held(after="print('after'); epoch = 3")
    with Client(remote.settings) as client:
        client.send("run_cell", cell.code, settings={"idle_seconds": 6})
        cell.wait_until_held()
        with asleep(client, remote):
            cell.finish()
            until(lambda: not remote.machines())
        assert "How this cell ended is unknown" in str(client.receive().error)
    manager = remote.manager()
    (job,) = manager.jobs()
    assert job.status == "unknown"
    manager.run_cell("print(epoch)", listener=events)
    assert f"Cell {job.id}, whose end was unknown, is completed" in events.told
    assert (manager.job(job.id).log_tail, events.printed, cell.runs) == ("after\n", "3\n", 1)


def test_a_stop_that_finds_its_runtime_gone_claims_no_more_than_it_knows(site, events):
    manager = site.manager()
    manager.run_cell("open('model', 'w').write('trained')")
    manager.idle_seconds = 0.5
    manager.run_cell("pass")
    until(lambda: not site.machines())
    stopped = manager.stop(listener=events)
    assert stopped.runtime_cleanup == "verified"
    if site.colab:
        assert "Whether it saved first is unknown" in events.told
    else:
        assert f"is {stopped.checkpoints[0].snapshot} (final)" in events.told


@pytest.mark.slow
def test_a_cell_after_a_nap_runs_even_if_its_runtime_has_gone(remote, events):
    manager, colab = remote.manager(), remote.colab
    manager.run_cell("epoch = 3")
    manager.save()
    for reclaimed in (False, True):
        manager.status()
        colab.line.go_dead()
        if reclaimed:
            remote.reclaim()
        woken_at = time.monotonic() + 11
        until(lambda: time.monotonic() > woken_at)  # noqa: B023  (the nap itself)
        assert printed(manager, "print(epoch)") == "3\n"
        assert time.monotonic() < woken_at + 30  # No timeout on a dead connection ran out.
    assert colab.allocations == 2


@pytest.mark.slow
def test_a_transfer_on_a_slow_line_finishes_and_counts_as_work_throughout(
    remote, tmp_path, background
):
    manager, data = remote.manager(), os.urandom(2_900_000)
    manager.run_cell("pass")
    (tmp_path / "file").write_bytes(data)
    remote.colab.line.rate, manager.idle_seconds = 100_000, 4
    manager.prepare()
    put = background(manager.put, tmp_path / "file")  # Sharing the line, each outlasts a lease.
    assert printed(manager, "print(len(data))", inputs={"data": data}) == "2900000\n"
    put.result(120)
    remote.colab.line.rate = 500_000
    assert manager.run_cell("pass", outputs=["data"]).variables == {"data": data}
    assert printed(manager, "print(open('file', 'rb').read() == data)") == "True\n"
    assert remote.colab.allocations == 1


def test_a_long_save_is_no_idle_time(cloud, background):
    manager, faults = cloud.manager(), cloud.colab.faults
    manager.run_cell("epoch = 3")
    faults.flush_held, manager.idle_seconds = True, 60
    save = background(manager.save)
    evidence.await_flush(cloud.colab)
    evidence.await_reports(cloud.colab.vm, 2)
    (runtime,) = manager.status().runtimes
    assert (runtime.release_in, runtime.work) == (None, ("saving or restoring",))
    faults.flush_held = False
    save.result(60)


def test_a_network_error_gives_no_advice_that_loses_data(cloud):
    manager = cloud.manager()
    manager.start()
    cloud.colab.faults.proxy_down = True
    (warning,) = manager.status().runtimes[0].warnings
    assert "does not answer" in warning
    assert "discard" not in warning


def test_a_follower_gets_the_end_that_another_has_seen(cloud, tmp_path, background):
    (tmp_path / "job.py").write_text(
        "import os, time\nwhile not os.path.exists('go'): time.sleep(0.02)"
    )
    first, caught, gone = cloud.manager(), threading.Event(), threading.Event()
    job = first.run_script(tmp_path / "job.py", follow=False, stop=True)

    def hold_one_look(message):
        if not isinstance(message, Request) and "look_at_job" in message and not caught.is_set():
            caught.set()
            gone.wait(120)

    cloud.colab.on_message = hold_one_look
    late = background(cloud.manager().job, job.id, follow=True)
    caught.wait(120)
    (cloud.workspace() / "go").touch()
    assert first.job(job.id, follow=True).status == "completed"
    gone.set()
    assert (late.result(120).status, first.job(job.id).status) == ("completed", "completed")
