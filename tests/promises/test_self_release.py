"""A runtime that nobody needs, or that is at a limit, saves and releases itself."""

import json
import os
import signal
from contextlib import suppress

import pytest

from colab_persist_ext.errors import CellError, NoRuntimeError, RuntimeLostError
from tests.promises import evidence
from tests.promises.held_cell import IGNORE_INTERRUPTS
from tests.support.waiting import until

pytestmark = pytest.mark.slow

TRAIN = "open('model', 'w').write('trained'); epoch = 3"


def limit(manager, **settings):
    """Set once the runtime is at work, so that a slow start cannot use a limit up."""
    for name, value in settings.items():
        setattr(manager, name, value)
    with suppress(NoRuntimeError, RuntimeLostError):  # It may act on them at once.
        manager.prepare()


def test_an_idle_runtime_rests_and_then_releases_itself_with_no_client(cloud, events):
    colab, manager = cloud.colab, cloud.manager()
    manager.run_cell("pass", hardware="T4")
    manager.idle_seconds = 12  # It rests after a third of that.
    manager.run_cell(TRAIN)
    vm = colab.vm
    until(lambda: vm.mount.state == "unmounted")
    assert evidence.repository(colab).listing().checkpoints[0].message == "at rest"
    assert evidence.on_drive(colab) == {"model": "trained"}

    limit(manager, idle_seconds=1)
    manager.close()
    until(lambda: not vm.listed)
    assert vm.fate == "self-released"
    cloud.manager().run_cell("print(epoch)", listener=events)
    assert "'default' released itself or was reclaimed. Restored " in events.told
    assert (events.printed, colab.vm.accelerator) == ("3\n", "T4")


def test_a_kernel_is_busy_for_a_save_and_not_for_waiting(cloud, background):
    colab, manager = cloud.colab, cloud.manager(checkpoint_seconds=0.2)
    manager.run_cell(TRAIN)
    until((colab.vm.content / "colab-persist" / "keeper.json").exists)
    colab.faults.flush_held = True
    background(manager.save)
    evidence.await_flush(colab)
    manager.close()
    evidence.await_reports(colab.vm, 2)
    until(colab.vm.busy)

    colab.faults.flush_held = False
    until(lambda: not colab.vm.busy())
    evidence.await_reports(colab.vm, 2)
    before = evidence.kernel_activity(colab.vm)
    assert cloud.manager().status().runtimes[0].state == "running"
    evidence.await_reports(colab.vm, 2)
    assert evidence.kernel_activity(colab.vm) == before


def test_a_follower_replaces_the_kernel_that_shows_a_job_to_colab(cloud, background, tmp_path):
    (tmp_path / "wait.py").write_text("import time; time.sleep(600)")
    manager = cloud.manager()
    job = manager.run_script(tmp_path / "wait.py", follow=False)
    vm = cloud.colab.vm
    keeper = json.loads((vm.content / "colab-persist" / "keeper.json").read_bytes())
    os.kill(keeper["process"]["pid"], signal.SIGKILL)
    (warning,) = until(lambda: evidence.report(vm).warnings)
    assert "Colab may reclaim the runtime as idle" in warning

    follower = background(cloud.manager().job, job.id, follow=True)
    until(lambda: not evidence.report(vm).warnings)
    manager.cancel(job.id)
    assert follower.result(120).status == "cancelled"


def test_max_units_says_when_it_cannot_hold(cloud, events):
    cloud.colab.faults.usage_down = True
    manager = cloud.manager()
    manager.start()
    manager.max_units = 5
    manager.run_cell("pass", listener=events)
    assert "max_units cannot hold. Set max_seconds." in events.told


def test_a_failing_save_keeps_it_up_and_a_cell_waits_out_the_last_one(cloud, events, background):
    colab, manager = cloud.colab, cloud.manager(checkpoint_seconds=0.2)
    manager.run_cell(TRAIN)
    vm, colab.faults.flush_failing = colab.vm, True
    limit(manager, idle_seconds=0.01)
    (warning,) = until(lambda: evidence.report(vm).warnings)
    assert "cannot save and release itself, so it stays up" in warning
    assert warning in manager.status().runtimes[0].warnings

    colab.faults.flush_held = True
    colab.requests.clear()
    evidence.await_flush(colab)
    colab.faults.flush_failing = False
    call = background(cloud.manager().run_cell, "epoch += 1; print(epoch)", listener=events)
    until(lambda: any("Waiting for the runtime" in getattr(e, "text", "") for e in events))
    colab.faults.flush_held = False
    call.result(120)
    assert "'default' released itself (idle). Restored " in events.told
    assert (events.printed, vm.listed, colab.allocations) == ("4\n", False, 2)


@pytest.mark.parametrize("setting", [{"max_seconds": 0.1}, {"max_units": 1e-5}], ids=str)
def test_a_limit_interrupts_work_and_saves_what_it_leaves(cloud, held, background, setting):
    cell = held()
    code = "try:\n" + cell.code.replace("\n", "\n    ") + f"\nfinally:\n    {TRAIN}"
    call = background(cloud.manager().run_cell, code)
    cell.wait_until_held()
    vm = cloud.colab.vm
    cloud.colab.faults.flush_held = True
    limit(cloud.manager(), **setting)
    with pytest.raises(CellError, match="reached max_seconds or max_units"):
        call.result(120)
    cloud.colab.faults.flush_held = False
    until(lambda: not vm.listed)
    assert (vm.fate, evidence.on_drive(cloud.colab)) == ("self-released", {"model": "trained"})
    assert cloud.manager().stop().runtime_cleanup == "verified"


def test_a_limit_ends_a_cell_that_ignores_the_interrupt(cloud, held, background):
    cell = held(before=f"{IGNORE_INTERRUPTS}; {TRAIN}")
    call = background(cloud.manager().run_cell, cell.code)
    cell.wait_until_held()
    vm = cloud.colab.vm
    cloud.colab.faults.flush_held = True
    limit(cloud.manager(), max_seconds=0.1)
    with pytest.raises(CellError, match=r"reached max_seconds or max_units.* kernel was ended"):
        call.result(120)
    cloud.colab.faults.flush_held = False
    until(lambda: not vm.listed)
    assert (vm.fate, evidence.on_drive(cloud.colab)) == ("self-released", {"model": "trained"})


def test_files_that_are_put_after_a_save_do_not_keep_a_runtime_up(cloud, tmp_path):
    manager = cloud.manager()
    manager.run_cell(TRAIN)
    manager.save()
    (tmp_path / "data").write_text("late")
    manager.put(tmp_path / "data")
    vm = cloud.colab.vm
    limit(manager, idle_seconds=1)
    until(lambda: not vm.listed)
    assert evidence.on_drive(cloud.colab) == {"model": "trained", "data": "late"}
