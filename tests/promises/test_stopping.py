"""Promise 1: nothing is released before a durable save, or from under other work."""

import os
import signal
from contextlib import closing

import pytest

from colab_persist_ext.errors import CheckpointError, KernelCrashedError, RuntimeBusyError
from colab_persist_ext.manager.ledger.database import Ledger
from tests.promises import evidence
from tests.promises.client import Client
from tests.promises.held_cell import IGNORE_INTERRUPTS
from tests.support.waiting import until

pytestmark = pytest.mark.slow

RESTLESS = """
import os, threading, time
def rewrite():
    with open("weights", "wb", buffering=0) as file:
        while not os.path.exists("../enough"):
            file.seek(0)
            file.write(os.urandom(1 << 16))
            time.sleep(0.005)
        file.seek(0)
        file.truncate()
        file.write(b"final")
writer = threading.Thread(target=rewrite)
writer.start()
"""


def test_a_stop_spares_running_work_and_an_implicit_one_a_live_client(cloud, held):
    manager, cell = cloud.manager(), held()
    with Client(cloud.settings) as other:
        other.send("run_cell", cell.code)
        cell.wait_until_held()
        for discard in (True, False):
            with pytest.raises(RuntimeBusyError, match=r"Cannot stop while cell .* cancel\(id="):
                manager.stop(discard=discard)
        cell.finish()
        assert other.receive().error is None

        spared = manager.run_cell("pass", stop=True).stop
        assert spared.runtime_cleanup == "pending"
        assert "Another client is using it" in spared.spared
    stopped = manager.run_cell("open('model', 'w').write('1')", stop=True).stop
    assert (stopped.runtime_cleanup, stopped.spared) == ("verified", None)
    assert (cloud.colab.allocations, cloud.machines()) == (1, [])
    assert evidence.on_drive(cloud.colab) == {"model": "1"}


def test_a_stale_save_permits_no_release(cloud):
    manager = cloud.manager(save_variables=False)
    manager.run_cell(RESTLESS)
    with pytest.raises(CheckpointError, match=r"weights kept changing.*stays up"):
        manager.stop()
    manager.run_cell("open('../enough', 'w').close(); writer.join()")
    (saved,) = manager.stop().checkpoints
    assert (saved.stale, cloud.colab.allocations, cloud.machines()) == ((), 1, [])
    assert evidence.on_drive(cloud.colab) == {"weights": "final"}


def test_no_work_is_admitted_between_the_last_save_and_the_release(cloud, events):
    def kill_at_the_release(message):
        if "/unassign/" in getattr(message, "path", ""):
            stopper.kill()

    colab, manager = cloud.colab, cloud.manager()
    manager.run_cell("step = 1")
    first = colab.vm
    with Client(cloud.settings) as stopper:
        colab.on_message = kill_at_the_release
        stopper.send("stop")
        assert stopper.receive().killed
    os.kill(evidence.supervisor_pid(first), signal.SIGKILL)
    with closing(
        Ledger(cloud.home, "colab")
    ) as ledger:  # As if the kill had come a moment earlier.
        ledger._write(evidence.allocations(cloud.home)[0], {"state": "active"})

    manager.run_cell("print(step + 1)", listener=events)
    assert (events.printed, first.listed, colab.allocations) == ("2\n", False, 2)


def test_a_cancel_that_has_to_end_the_kernel_does_not_pass_for_a_crash(cloud, held, background):
    manager, cell = cloud.manager(), held(before=IGNORE_INTERRUPTS)
    call = background(manager.run_cell, cell.code)
    cell.wait_until_held()
    (work,) = until(lambda: evidence.report(cloud.colab.vm).activities)
    cloud.manager().cancel(work.id)
    with pytest.raises(KernelCrashedError, match=r"was cancelled.* kernel was ended"):
        call.result(120)
    assert manager.run_cell("x = 1", outputs=["x"]).variables == {"x": 1}
