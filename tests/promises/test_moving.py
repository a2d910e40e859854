"""One project on several runtimes: one after the other, or at once."""

import pytest

from colab_persist_ext.errors import AllocationRefusedError, InvalidRequestError
from tests.promises import evidence
from tests.standin import Refusal
from tests.support.sites import Events, Site

pytestmark = pytest.mark.slow


def test_a_switch_carries_the_work_and_a_refusal_loses_none(cloud, events):
    colab, manager = cloud.colab, cloud.manager()
    manager.run_cell("open('model', 'w').write('small'); epoch = 3", hardware="cpu")
    with pytest.raises(InvalidRequestError, match=r"switch\(.*'A100'"):
        manager.run_cell("pass", hardware="A100")
    colab.eligible.remove("H100")
    with pytest.raises(AllocationRefusedError, match="not eligible for H100"):
        manager.switch("H100")
    assert (colab.vm.accelerator, colab.vm.mount.flushes) == ("NONE", 0)

    manager.switch("A100")
    manager.run_cell("epoch += 1; print(open('model').read(), epoch)", listener=events)
    assert (events.printed, colab.vm.accelerator) == ("small 4\n", "A100")

    colab.faults.refusal = Refusal.NO_QUOTA
    with pytest.raises(AllocationRefusedError, match=r"Nothing is lost: start\(.*'A100'"):
        manager.switch("T4")
    assert cloud.machines() == []
    colab.faults.refusal = None
    manager.run_cell("print(epoch)", hardware="A100", listener=events)
    assert events.printed == "small 4\n4\n"


def test_two_writers_are_refused_on_one_computer_and_both_kept_across_two(cloud, tmp_path):
    colab, laptop, events = cloud.colab, cloud.manager(), Events()
    laptop.run_cell("open('base', 'w').write('shared')")
    laptop.save()
    with pytest.raises(InvalidRequestError, match="in use on runtime 'default'"):
        laptop.run_cell("pass", runtime="second")
    assert colab.allocations == 1

    with Site(tmp_path / "desktop", colab) as elsewhere:
        desktop = elsewhere.manager()
        desktop.run_cell("open('desktop', 'w').write('d')")
        laptop.run_cell("open('laptop', 'w').write('l')")
        (theirs,) = desktop.stop().checkpoints
        (ours,) = laptop.stop(listener=events).checkpoints
    assert evidence.on_drive(colab, ours.snapshot) == {"base": "shared", "laptop": "l"}
    assert evidence.on_drive(colab, theirs.snapshot) == {"base": "shared", "desktop": "d"}

    laptop.run_cell("pass", listener=events)
    (notice,) = [line for line in events.told.splitlines() if "both histories are kept" in line]
    assert ours.snapshot in notice
    assert theirs.snapshot in notice
