"""A kernel that is replaced, or dies as it starts, swallows no request."""

import json
import threading

import pytest

from colab_persist_ext.jupyter.channel import KernelChannel
from colab_persist_ext.manager.connection import control
from tests.support.sites import printed
from tests.support.waiting import until


@pytest.mark.slow
@pytest.mark.parametrize("delay", [0, 0.2, 0.6, 1.2])
def test_a_cell_sent_during_anothers_restart_runs_once(shared_local, monkeypatch, delay):
    restarting, working = shared_local.manager(), shared_local.manager()
    working.run_cell("runs = 0")
    restart, sent = KernelChannel.restart, []

    def restart_as_a_cell_arrives(channel):
        sent.append(threading.Timer(delay, working.run_cell, ["runs += 1"]))
        sent[0].start()
        restart(channel)

    monkeypatch.setattr(KernelChannel, "restart", restart_as_a_cell_arrives)
    # With this, only the report's news of the restart can free a cell that the old kernel took.
    monkeypatch.setattr("colab_persist_ext.manager.cells.run._ARRIVAL_SECONDS", 600)
    restarting.restart()
    until(lambda: not sent[0].is_alive())
    assert printed(restarting, "print(runs)") == "1\n"


@pytest.mark.slow
def test_a_kernel_that_dies_at_its_first_call_and_returns_on_other_ports_is_reached(local):
    manager = local.manager()
    manager.start()
    (spec,) = local.home.glob("runtimes/*/jupyter/kernels/python3/kernel.json")
    kernel, died = json.loads(spec.read_text()), local.home / "died"
    # Jupyter gives a kernel new ports if it dies within seconds of its first start.
    kernel["argv"] += [
        "--IPKernelApp.exec_lines=import os; "
        f"os.path.exists({str(died)!r}) or get_ipython().events.register("
        f"'pre_execute', lambda: (open({str(died)!r}, 'w'), os._exit(1)))"
    ]
    spec.write_text(json.dumps(kernel))
    assert printed(manager, "print('reached')") == "reached\n"
    assert died.exists()


def test_a_call_that_an_idle_kernel_never_got_is_sent_again(shared_local, monkeypatch):
    manager = shared_local.manager()
    manager.start()
    send, swallowed = KernelChannel.send, []

    def swallow_the_attachment(channel, message):
        if "'attach'" in message.content.get("code", "") and not swallowed:
            swallowed.append(message)
            return True
        return send(channel, message)

    monkeypatch.setattr(KernelChannel, "send", swallow_the_attachment)
    monkeypatch.setattr(control, "_ARRIVAL_SECONDS", 0.5)
    assert printed(manager, "print('attached')", project="swallowed") == "attached\n"
    assert swallowed
