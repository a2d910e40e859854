"""Promise 7: whatever breaks under a cell, it runs once, and its outcome is told truly."""

import os
import signal
import threading

import pytest
import requests

from colab_persist_ext.errors import (
    AllocationRefusedError,
    CellError,
    RuntimeBusyError,
    RuntimeLostError,
    RuntimeUnreachableError,
    SignInError,
)
from colab_persist_ext.vm.supervisor import cells
from tests.promises import evidence
from tests.standin import ColabStandIn
from tests.support.sites import Events, Site
from tests.support.waiting import until

CHATTY = {"before": "print('before', flush=True)", "after": "print('after')"}


@pytest.fixture(scope="module")
def running(sandbox, tmp_path_factory):
    """One runtime for the tests that leave it sound."""
    with ColabStandIn() as colab, Site(tmp_path_factory.mktemp("home"), colab) as site:
        site.manager().start()
        yield site
        assert site.manager().stop().runtime_cleanup == "verified"
        assert (colab.allocations, colab.vms) == (1, [])


@pytest.fixture
def manager(running):
    with running.manager() as manager:
        yield manager


@pytest.mark.parametrize("replay", [True, False])
def test_output_during_a_dropped_socket_arrives_once(running, manager, held, background, replay):
    cell, events, faults = held(**CHATTY), Events(), running.colab.faults
    call = background(manager.run_cell, cell.code, listener=events)
    until(lambda: events.printed)
    faults.proxy_down = True
    running.colab.vm.drop_websockets(replay)
    cell.finish()
    until(lambda: not running.colab.vm.busy())
    faults.proxy_down = False
    call.result(120)
    assert (events.printed, cell.runs) == ("before\nafter\n", 1)


@pytest.mark.parametrize("status", [401, 404])
def test_tokens_that_expire_during_a_cell_are_renewed(running, manager, held, background, status):
    cell, events, colab = held(**CHATTY), Events(), running.colab
    call = background(manager.run_cell, cell.code, listener=events)
    cell.wait_until_held()
    colab.faults.stale_token_status = status
    colab.expire_tokens()
    colab.vm.drop_websockets()
    cell.finish()
    call.result(120)
    assert (events.printed, cell.runs) == ("before\nafter\n", 1)


def test_a_cell_outlasts_an_outage_that_spares_its_socket(running, manager, held, background):
    cell, events, colab = held(**CHATTY), Events(), running.colab
    call = background(manager.run_cell, cell.code, listener=events)
    cell.wait_until_held()
    colab.faults.proxy_down = colab.faults.listing_down = True
    colab.requests.clear()
    until(lambda: any(request.path.endswith("status.json") for request in colab.requests))
    cell.finish()
    try:
        call.result(60)
    finally:
        colab.faults.proxy_down = colab.faults.listing_down = False
    assert events.printed == "before\nafter\n"


def test_a_cell_whose_outcome_was_forgotten_is_not_run_again(running, manager, held, background):
    cell, asleep, awake = held(**CHATTY), threading.Event(), threading.Event()
    manager.run_cell("pass")
    call = background(manager.run_cell, cell.code, listener=lambda _: asleep.set() or awake.wait())
    asleep.wait(120)
    running.colab.vm.drop_websockets(replay=False)
    cell.finish()
    with running.manager() as other:
        for _ in range(cells._REMEMBERED + 1):
            other.run_cell("pass")
    awake.set()
    with pytest.raises(CellError, match="not run again"):
        call.result(120)
    assert cell.runs == 1


def test_closing_a_manager_ends_its_calls_for_good(running, manager, held, background):
    cell, vm = held(), running.colab.vm
    running.managers[0].close()
    call = background(manager.run_cell, cell.code)
    cell.wait_until_held()
    manager.close()
    with pytest.raises(RuntimeUnreachableError, match="closed during this call"):
        call.result(60)
    until(lambda: not vm.websockets)
    cell.finish()
    until(lambda: not evidence.report(vm).activities)


def test_a_runtime_does_not_pass_for_gone_under_another_account(running, manager, events):
    colab = running.colab
    manager.run_cell("mine = 'still here'")
    colab.write_credentials(colab.credentials, stranger=True)
    try:
        with running.manager() as other, pytest.raises(SignInError, match="another Google account"):
            other.run_cell("pass")
    finally:
        colab.write_credentials(colab.credentials)
    manager.run_cell("print(mine)", listener=events)
    assert events.printed == "still here\n"


@pytest.mark.slow
def test_a_killed_supervisor_is_replaced_with_no_client(cloud, held, background, monkeypatch):
    monkeypatch.setenv("API_KEY", "a-secret-that-must-stay-off-drive")
    colab, manager = cloud.colab, cloud.manager(checkpoint_seconds=0.3)
    cell = held(
        after="open('key', 'w').write(os.environ['API_KEY']); open('model', 'w').write('1')"
    )
    background(manager.run_cell, cell.code, secrets=["API_KEY"])
    cell.wait_until_held()
    manager.close()
    os.kill(evidence.supervisor_pid(colab.vm), signal.SIGKILL)
    (colab.vm.content / "colab-persist" / "status.json").unlink()
    until((colab.vm.content / "colab-persist" / "status.json").exists)

    with pytest.raises(RuntimeBusyError):
        cloud.manager().stop()
    cell.finish()
    until(lambda: [found for found in evidence.report(colab.vm).checkpoints if found.files])
    until(lambda: not evidence.report(colab.vm).activities)
    assert evidence.leaks([os.environ["API_KEY"]], colab.vm.content / "colab-persist") == []
    (saved,) = cloud.manager().stop().checkpoints
    assert (evidence.on_drive(colab), saved.left_out) == ({"model": "1"}, ("key",))
    assert (cell.runs, cloud.machines()) == (1, [])


@pytest.mark.slow
def test_a_reclaim_fails_the_cell_and_the_next_one_resumes(cloud, events, held, background):
    colab, manager, cell = cloud.colab, cloud.manager(), held()
    manager.run_cell("epoch = 3", hardware="A100")
    manager.save()
    call = background(manager.run_cell, cell.code)
    cell.wait_until_held()
    colab.faults.listing_lags = 5  # Meanwhile its proxy answers as it would for a missing kernel.
    cloud.reclaim()
    with pytest.raises(RuntimeLostError, match="was not run again"):
        call.result(120)

    colab.faults.listing_lags = 0
    colab.faults.granted_accelerator = "T4"  # A start that fails must not forget the hardware.
    with pytest.raises(AllocationRefusedError, match="T4 instead of A100"):
        manager.run_cell("pass")
    colab.faults.granted_accelerator = None
    manager.run_cell("print(epoch)", listener=events)
    assert "'default' went away during a cell. Restored " in events.told
    assert (events.printed, colab.vm.accelerator, cell.runs) == ("3\n", "A100", 1)


def test_a_call_whose_kernel_is_interrupted_is_made_again(cloud):
    manager = cloud.manager()
    manager.run_cell("epoch = 3")
    manager.save()
    server = cloud.colab.vm.server
    url = f"http://{server.address}/api"
    sessions = requests.get(f"{url}/sessions", headers=server.headers).json()
    (control,) = (each["kernel"]["id"] for each in sessions if "control" in each["path"])

    def interrupt_the_mount(message):
        if "colab_reply" in str(message) and cloud.colab.on_message:
            cloud.colab.on_message = None
            requests.post(f"{url}/kernels/{control}/interrupt", headers=server.headers)

    cloud.colab.on_message = interrupt_the_mount
    manager.run_cell("assert epoch == 3")
    assert cloud.colab.on_message is None


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["/channels", "execute_request"])
def test_a_kernel_that_is_ended_while_it_starts_is_started_again(cloud, moment):
    manager = cloud.manager()
    manager.run_cell("pass")
    vm, statuses = cloud.colab.vm, []
    old = set(evidence.kernel_activity(vm))

    def end(kernel):
        url = f"http://{vm.server.address}/api/kernels/{kernel}"
        statuses.append(requests.delete(url, headers=vm.server.headers).status_code)

    def watch(message):
        if moment in str(message) and (new := evidence.kernel_activity(vm).keys() - old):
            cloud.colab.on_message = None
            if moment == "/channels":  # Meanwhile, the handshake reaches Jupyter.
                threading.Thread(target=end, args=new).start()
            else:
                end(*new)

    cloud.colab.on_message = watch
    manager.run_cell("pass", project="other")
    assert statuses == [204]
