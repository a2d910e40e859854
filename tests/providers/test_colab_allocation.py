import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from colab_persist_ext.errors import (
    AllocationRefusedError,
    InvalidRequestError,
    ProviderError,
    SignInError,
)
from colab_persist_ext.providers.colab.allocation import AssignRequest
from colab_persist_ext.providers.hardware import ACCELERATORS, Hardware
from tests.providers.leaks import assert_no_leak
from tests.standin import Refusal
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("quick_retries")
KEY = str(uuid.uuid4())
L4 = Hardware("L4")
THREE_TRIES = ["GET", "POST", "GET"] * 3


def assign_methods(colab):
    return [request.method for request in colab.requests if request.path == "/tun/m/assign"]


@pytest.fixture
def no_patience(monkeypatch):
    monkeypatch.setattr("colab_persist_ext.providers.colab.allocation.PATIENCE", 0)


@pytest.mark.parametrize("high_mem", [False, True])
def test_all_hardware_comes_back_under_our_name_for_it(provider, high_mem):
    asked = [Hardware.parse(name, high_mem) for name in ACCELERATORS]
    granted = [provider.allocate(str(uuid.uuid4()), hardware, 30).hardware for hardware in asked]
    assert granted == asked
    assert [machine.hardware for machine in provider.machines()] == asked


def test_the_grant_is_reported_rather_than_the_request(provider, control_plane):
    control_plane.faults.granted_accelerator = "T4"
    assert provider.allocate(KEY, L4, 30).hardware == Hardware("T4")


@pytest.mark.parametrize(
    ("refusal", "kind", "words"),
    [
        (Refusal.NO_QUOTA, AllocationRefusedError, "no quota.*Add compute units"),
        (Refusal.USAGE_TIME_SPENT, AllocationRefusedError, "used up its time.*Wait"),
        (Refusal.DENYLISTED, AllocationRefusedError, "blocked.*appeal"),
        (Refusal.NOT_ENTITLED, AllocationRefusedError, "not entitled.*other hardware"),
        (Refusal.UNAUTHORIZED, SignInError, "userinfo.email.*login"),
        (Refusal.TOO_MANY_VMS, AllocationRefusedError, "too many runtimes.*status"),
        (Refusal.OUT_OF_STOCK, AllocationRefusedError, "none is available.*Try again"),
    ],
)
def test_each_refusal_has_its_own_cause_and_next_step(
    provider, control_plane, refusal, kind, words
):
    control_plane.faults.refusal = refusal
    with pytest.raises(kind, match=words) as raised:
        provider.allocate(KEY, L4, 30)
    may_pass = refusal in (Refusal.OUT_OF_STOCK, Refusal.UNAUTHORIZED)
    assert assign_methods(control_plane) == (THREE_TRIES if may_pass else ["GET", "POST"])
    assert_no_leak(control_plane.secrets, raised.value)


def test_a_vm_that_appears_late_is_taken_without_a_second_post(provider, control_plane):
    control_plane.faults.assign_reply_lost = True
    with ThreadPoolExecutor() as pool:
        allocation = pool.submit(provider.allocate, KEY, L4, 60)
        until(lambda: assign_methods(control_plane)[:4] == ["GET", "POST", "GET", "GET"])
        control_plane.deliver_late_vms()
        assert allocation.result().endpoint == control_plane.vm.endpoint
    assert assign_methods(control_plane).count("POST") == 1


def test_no_answer_by_the_deadline_is_no_refusal(provider, control_plane):
    control_plane.faults.assign_reply_lost = True
    with pytest.raises(ProviderError, match="got no clear answer") as raised:
        provider.allocate(KEY, L4, 0.3)
    assert type(raised.value) is ProviderError
    assert_no_leak(control_plane.secrets, raised.value)
    assert provider.find(KEY, L4) is None
    control_plane.deliver_late_vms()
    assert provider.find(KEY, L4).endpoint == control_plane.vm.endpoint


def test_posts_are_bounded_and_each_follows_a_look(provider, control_plane, no_patience):
    control_plane.faults.assign_reply_lost = True
    with pytest.raises(ProviderError, match="got no clear answer"):
        provider.allocate(KEY, L4, 60)
    assert assign_methods(control_plane) == THREE_TRIES


@pytest.mark.parametrize("refusal", [Refusal.TOO_MANY_VMS, Refusal.UNAUTHORIZED])
def test_a_refusal_after_an_unanswered_post_promises_nothing(
    provider, control_plane, monkeypatch, no_patience, refusal
):
    control_plane.faults.assign_reply_lost = True
    await_machine = AssignRequest._await_machine

    def wait_in_vain_and_refuse(request):
        found = await_machine(request)
        control_plane.faults.refusal = refusal
        return found

    monkeypatch.setattr(AssignRequest, "_await_machine", wait_in_vain_and_refuse)
    with pytest.raises(ProviderError, match=f"HTTP {refusal.value[0]}") as raised:
        provider.allocate(KEY, L4, 60)
    assert raised.type is ProviderError


def test_a_reply_that_never_comes_is_settled_under_the_key(provider, control_plane):
    control_plane.faults.assign_reply_held = True
    assert provider.allocate(KEY, L4, 1).endpoint == control_plane.vm.endpoint


def test_a_grant_without_fields_is_settled_under_the_key(provider, control_plane):
    control_plane.faults.assign_reply_sparse = True
    assert provider.allocate(KEY, L4, 30).hardware == L4
    assert control_plane.allocations == 1


def test_a_key_must_be_a_uuid(provider, control_plane):
    with pytest.raises(InvalidRequestError, match="UUID"):
        provider.allocate("my-runtime", L4, 30)
    assert control_plane.requests == []


def test_check_names_the_hardware_that_the_account_may_have(provider, control_plane):
    control_plane.eligible = ["T4", "V5E1"]
    for name in ("CPU", "T4", "v5e1"):
        provider.check(Hardware(name))
    with pytest.raises(AllocationRefusedError, match=r"not eligible for A100. Choose from T4, CPU"):
        provider.check(Hardware("A100"))
    with pytest.raises(AllocationRefusedError, match="Choose from v5e1, CPU"):
        provider.check(Hardware("v6e1"))
    assert assign_methods(control_plane) == []


@pytest.mark.parametrize("usage_down", [False, True])
def test_without_word_on_eligibility_the_request_decides(provider, control_plane, usage_down):
    control_plane.eligible = ["T4"] if usage_down else []
    control_plane.faults.usage_down = usage_down
    provider.check(L4)
    with pytest.raises(AllocationRefusedError, match="not entitled"):
        provider.allocate(KEY, L4, 30)
