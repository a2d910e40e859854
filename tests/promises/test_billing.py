"""Promise 11: every path that can leave a runtime up ends in its release, or in a message."""

import signal
import subprocess
import sys

import pytest

from colab_persist_ext import ProviderError, TransferError
from tests.promises import evidence
from tests.promises.client import Client
from tests.standin import Consent
from tests.support.sites import interrupted
from tests.support.waiting import until


def asked(colab):
    return sum((r.method, r.path) == ("POST", "/tun/m/assign") for r in colab.requests)


def test_a_grant_that_comes_after_its_command_has_ended_is_released(paper):
    colab, command = paper.colab, [sys.executable, "-m", "colab_persist_ext", "start"]
    colab.faults.grant_held = True
    with subprocess.Popen(
        command, env=paper.environment(), stderr=subprocess.PIPE, text=True
    ) as start:
        until(lambda: asked(colab))
        start.send_signal(signal.SIGINT)
        assert "This computer watches for it, and releases it" in start.communicate()[1]
    colab.faults.grant_held = False
    until(lambda: [vm.fate for vm in colab.all_vms] == ["released"])
    until(lambda: [row.state for row in evidence.allocations(paper.home)] == ["released"])


def test_an_interrupted_switch_leaves_nothing_up(cloud, events):
    colab, manager = cloud.colab, cloud.manager()
    manager.start("T4")
    colab.faults.grant_held = True
    interrupted(lambda: manager.switch("L4", listener=events), when=lambda: asked(colab) == 2)
    assert "The request for runtime 'default' (L4) got no answer" in events.told
    colab.faults.grant_held = False
    until(lambda: [vm.fate for vm in colab.all_vms] == ["released", "released"])


def test_a_script_that_was_to_stop_its_runtime_does_so_when_its_setup_fails(world, tmp_path):
    manager = world.manager()
    manager.run_cell("(workspace / 'train.py').mkdir(); (workspace / 'train.py/kept').touch()")
    (tmp_path / "train.py").touch()
    with pytest.raises(TransferError):
        manager.run_script(tmp_path / "train.py", stop=True)
    assert world.fates == ["released"]
    assert manager.checkpoints().checkpoints[0].files == 1


def test_a_runtime_keeps_the_limits_that_it_was_asked_for_with(cloud):
    cloud.colab.faults.assign_reply_lost = True
    with pytest.raises(ProviderError):
        cloud.manager(provision_seconds=0.1, max_seconds=500).start()
    until(lambda: cloud.colab.late_vms)
    cloud.colab.deliver_late_vms()
    manager = cloud.manager(checkpoint_seconds=7)
    manager.start()
    (runtime,) = manager.status().runtimes
    assert (runtime.release_in < 500, runtime.checkpoint_seconds) == (True, 7)


def test_a_runtime_takes_the_limits_of_the_client_that_adopts_it(cloud):
    cloud.colab.faults.consent = Consent.WITHHELD
    with Client(cloud.settings) as client:
        client.send("start")
        until(lambda: cloud.colab.vms and (cloud.content() / "colab-persist/status.json").exists())
    cloud.colab.faults.consent = Consent.AUTOMATIC
    manager = cloud.manager(max_seconds=500)
    manager.start()
    assert manager.status().runtimes[0].release_in < 500
