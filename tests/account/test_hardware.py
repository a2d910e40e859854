"""Lists of hardware, waiting for stock, and the image."""

import os
import re

import pytest

from colab_persist_ext import AllocationRefusedError, Hardware
from colab_persist_ext.base.backoff import Backoff
from colab_persist_ext.events import Progress
from colab_persist_ext.manager.lifecycle import stock
from tests.standin import Refusal
from tests.support.sites import interrupted


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(
        "colab_persist_ext.providers.colab.allocation.RETRIES", Backoff(0, 0, tries=1)
    )
    monkeypatch.setattr(stock, "_FIRST_PAUSE_SECONDS", 0.01)


def waits(events):
    return [event for event in events.of(Progress) if "is in stock" in event.text]


@pytest.mark.slow
def test_the_first_in_stock_is_taken_also_by_a_retry(cloud, events):
    faults, manager = cloud.colab.faults, cloud.manager()
    faults.out_of_stock = ("A100", "L4")
    cloud.colab.eligible.remove("H100")

    def listen(event):
        events(event)
        if len(waits(events)) == 2 and not cloud.colab.allocations:
            faults.out_of_stock = ("A100",)
        if events.printed == "L4 next\n" and cloud.colab.allocations == 1 and cloud.machines():
            faults.out_of_stock = ("L4",)
            cloud.reclaim()

    marker = cloud.home / "ran"
    code = (
        f"import os, time\nif not os.path.exists('{marker}'):\n"
        f" open('{marker}', 'w'); print('L4 next', flush=True); time.sleep(600)"
    )
    manager.run_cell(code, hardware="h100, a100,L4", wait=600, retries=1, listener=listen)
    assert "No H100 or A100 was in stock, so this is L4." in events.told
    assert [vm.accelerator for vm in cloud.colab.all_vms] == ["L4", "A100"]
    assert manager.start("T4,A100") == Hardware("A100")


def test_waiting_ends_with_its_time_or_an_interrupt_and_leaves_nothing(cloud, events):
    cloud.colab.faults.out_of_stock, manager = ("A100",), cloud.manager()
    with pytest.raises(AllocationRefusedError, match="keeps asking"):
        manager.start("A100")
    with pytest.raises(AllocationRefusedError, match="none is available"):
        manager.start("A100", wait=0.2)
    interrupted(
        lambda: manager.start("A100", wait=600, listener=events), lambda: len(waits(events)) > 7
    )
    assert (manager.status().runtimes, cloud.colab.allocations) == ((), 0)


@pytest.mark.parametrize("refusal", [Refusal.NO_QUOTA, Refusal.NOT_ENTITLED, Refusal.DENYLISTED])
def test_what_waiting_cannot_cure_fails_at_once(cloud, events, refusal):
    cloud.colab.faults.refusal = refusal
    with pytest.raises(AllocationRefusedError):
        cloud.manager().start("A100,T4", wait=600, listener=events)
    assert waits(events) == []


@pytest.mark.slow
def test_the_image_is_pinned_and_a_resume_on_another_says_what_changed(cloud, tmp_path, events):
    manager = cloud.manager(runtime_version="2026.07")
    manager.run_cell("x = 1", stop=True)
    asked = [
        r.query for r in cloud.colab.requests if r.path.endswith("/assign") and r.method == "POST"
    ]
    assert [query["runtime_version_label"] for query in asked] == ["2026.07"]

    (info := tmp_path / "site-packages" / "tqdm-99.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: tqdm\nVersion: 99\n")
    cloud.colab.vm_environment["PYTHONPATH"] = f"{info.parent}:{os.environ['PYTHONPATH']}"
    manager.runtime_version = None
    manager.run_cell("assert x == 1", listener=events)
    assert re.search(r"was 2026.07, and is now the latest. Changed: tqdm \S+ to 99\.", events.told)
