"""Promises 2 to 5: every runtime is on record, ours, as asked for, and seen to go."""

import time
from contextlib import closing

import pytest

from colab_persist_ext.errors import (
    AllocationRefusedError,
    ProviderError,
    ReleaseUnverifiedError,
    SignInError,
)
from colab_persist_ext.events import Progress
from colab_persist_ext.manager.ledger.database import Ledger
from tests.promises import evidence
from tests.promises.client import Client
from tests.standin import Refusal
from tests.support.sites import Events, interrupted
from tests.support.waiting import until


def lose_the_reply(site, hardware="L4"):
    site.colab.faults.assign_reply_lost = True
    with pytest.raises(ProviderError, match="may still appear"):
        site.manager(provision_seconds=0.1).start(hardware)
    site.colab.faults.assign_reply_lost = False
    until(lambda: site.colab.late_vms)


def obtain_unused_runtime(site):
    lose_the_reply(site)
    site.colab.deliver_late_vms()
    (found,) = site.manager().status().runtimes
    assert found.state == "starting"
    assert "Nobody is setting it up" in found.warnings[0]
    return site.colab.vms[-1]


def states(site):
    return [row.state for row in evidence.allocations(site.home)]


def test_the_runtime_of_a_client_killed_before_the_reply_is_found_and_used(cloud):
    colab, unmanaged = cloud.colab, cloud.colab.add_unmanaged_vm(server=False)
    colab.faults.assign_reply_held = True
    with Client(cloud.settings) as client:
        client.send("start")
        until(lambda: colab.allocations)
    colab.faults.assign_reply_held = False
    assert states(cloud) == ["requested"]

    manager = cloud.manager()
    manager.run_cell("open('work', 'w').write('kept')")
    assert [session.name for session in manager.sessions()] == [None, "default"]
    assert [row.hourly_rate for row in evidence.allocations(cloud.home)] == [colab.hourly_rate]
    assert manager.stop().runtime_cleanup == "verified"
    assert (colab.allocations, colab.vms) == (1, [unmanaged])
    assert evidence.on_drive(colab) == {"work": "kept"}
    assert not [request for request in colab.requests if unmanaged.endpoint in request.path]


def test_two_processes_that_start_at_once_share_one_runtime(cloud):
    with Client(cloud.settings) as first, Client(cloud.settings) as second:
        first.send("run_cell", "open('first', 'w').write('1')")
        second.send("run_cell", "open('second', 'w').write('2')")
        outcomes = [first.receive(), second.receive()]
    assert [(outcome.error, outcome.crash) for outcome in outcomes] == [(None, "")] * 2
    cloud.manager().stop()
    assert (cloud.colab.allocations, cloud.machines()) == (1, [])
    assert evidence.on_drive(cloud.colab) == {"first": "1", "second": "2"}


def test_a_runtime_that_appears_after_its_stop_is_released(paper, events):
    lose_the_reply(paper)
    assert paper.manager().stop(listener=events).runtime_cleanup == "pending"
    assert "may still appear for 15 minutes" in events.told
    paper.colab.deliver_late_vms()
    until(lambda: states(paper) == ["released"])
    assert [vm.fate for vm in paper.colab.all_vms] == ["released"]


def test_a_late_runtime_is_released_beside_the_one_that_replaced_it(cloud):
    lose_the_reply(cloud, "A100")
    manager = cloud.manager()
    manager.run_cell("pass", hardware="T4")
    cloud.colab.deliver_late_vms()
    manager.run_cell("pass")
    until(lambda: len(cloud.colab.vms) == 1)  # The watcher may have come first.
    assert {vm.accelerator: vm.fate for vm in cloud.colab.all_vms} == {
        "T4": None,
        "A100": "released",
    }


def test_a_retry_reuses_the_hash_and_the_intent_lapses_after_15_minutes(paper):
    lose_the_reply(paper)
    lose_the_reply(paper)
    (intent,) = evidence.allocations(paper.home)
    assert list(paper.colab.late_vms) == [evidence.notebook_hash(intent)]
    for minutes, state in [(14, "requested"), (16, "not_allocated")]:
        with closing(Ledger(paper.home, "colab")) as ledger:
            ledger.update(intent, requested_at=time.time() - minutes * 60)
        paper.manager().status()
        assert states(paper) == [state]


def test_an_interrupt_while_waiting_for_the_grant_releases_the_runtime(paper):
    paper.colab.faults.assign_reply_held = True
    interrupted(paper.manager().start, when=lambda: paper.colab.vms)
    assert (paper.machines(), states(paper)) == ([], ["released"])


def test_an_interrupt_during_the_setup_releases_the_runtime(paper):
    def interrupt(event):
        if isinstance(event, Progress) and event.text.startswith("Setting up"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        paper.manager().start(listener=interrupt)
    assert (paper.machines(), states(paper)) == ([], ["released"])


def test_other_hardware_is_given_back(paper):
    paper.colab.faults.granted_accelerator = "T4"
    with pytest.raises(AllocationRefusedError, match=r"T4 instead of A100.*cleanup verified"):
        paper.manager().start("a100")
    assert [vm.fate for vm in paper.colab.all_vms] == ["released"]


def test_a_lost_reply_of_the_token_service_is_asked_for_again(paper):
    paper.colab.faults.replies_lost = 1
    assert paper.manager().sessions() == ()
    assert [request.service for request in paper.colab.requests] == ["oauth", "oauth", "control"]


def test_a_refusal_leaves_nothing_to_clean_up(paper):
    paper.colab.faults.refusal = Refusal.NO_QUOTA
    with pytest.raises(AllocationRefusedError, match="no quota"):
        paper.manager().start()
    assert paper.manager().stop().runtime_cleanup == "not_allocated"
    assert states(paper) == ["not_allocated"]


@pytest.mark.parametrize("fault", ["release_ignored", "listing_down"])
def test_an_unverified_cleanup_blocks_allocation_until_it_is_verified(paper, fault):
    obtain_unused_runtime(paper)
    manager, events = paper.manager(release_seconds=0.1), Events()
    setattr(paper.colab.faults, fault, True)
    assert manager.stop(listener=events).runtime_cleanup == "unverified"
    assert "may still bill" in events.told
    with pytest.raises(ReleaseUnverifiedError, match="no other is started"):
        manager.start(runtime="another")
    assert paper.colab.allocations == 1

    setattr(paper.colab.faults, fault, False)
    paper.colab.faults.refusal = Refusal.NO_QUOTA  # Reaching this shows that the block has gone.
    with pytest.raises(AllocationRefusedError):
        paper.manager().start(runtime="another")
    assert (paper.machines(), states(paper)) == ([], ["not_allocated", "released"])


def test_one_listing_that_omits_a_runtime_proves_no_release(paper):
    obtain_unused_runtime(paper)
    paper.colab.faults.release_ignored = True
    paper.colab.faults.listing_omissions = 1
    assert paper.manager(release_seconds=0.1).stop().runtime_cleanup == "unverified"


def test_another_accounts_listing_proves_no_release(paper):
    colab, vm = paper.colab, obtain_unused_runtime(paper)
    manager = paper.manager(release_seconds=0.1)
    colab.write_credentials(colab.credentials, stranger=True)
    status = manager.status()
    assert [runtime.name for runtime in status.runtimes] == ["default"]
    assert "another Google account" in status.warnings[0]
    with pytest.raises(SignInError, match="another Google account"):
        manager.stop()
    assert (vm.listed, states(paper)) == (True, ["unverified"])

    colab.write_credentials(colab.credentials)  # A new sign-in, to the first account.
    assert manager.stop().runtime_cleanup == "verified"
    assert vm.fate == "released"


def test_a_runtime_that_two_listings_omitted_is_taken_back_with_its_work(cloud, events):
    manager = cloud.manager()
    manager.run_cell("unsaved = 'still here'")
    cloud.colab.faults.listing_omissions = 3
    assert manager.status().runtimes == ()
    manager.run_cell("print(unsaved)", listener=events)
    assert (events.printed, cloud.colab.allocations) == ("still here\n", 1)
