"""People upgrade under a running runtime, which keeps the code that it started with."""

import random

import pytest

from colab_persist_ext import InvalidRequestError
from colab_persist_ext.protocol import calls
from colab_persist_ext.protocol.wire import Request
from tests.standin.switches import PLAINEST
from tests.support.released import FIRST, SECOND, check_out, run_released
from tests.support.sites import detached, printed
from tests.support.waiting import until


class CallOfTheFuture(Request[None], since=calls.VERSION + 1): ...


def assert_newer_calls_are_refused(manager, checkout, version):
    """`since` is true of each call, and one that the runtime lacks never reaches it."""
    theirs = "".join(file.read_text() for file in checkout.rglob("vm/**/*.py"))
    control = manager._parts.runtimes.reach(manager._parts.ledger.running("default")).control
    for name, request in vars(calls).items():
        if getattr(request, "since", 0) > version:
            assert f"calls.{name}," not in theirs
            with pytest.raises(InvalidRequestError, match="older release, which cannot"):
                control.release.require(request)
    with pytest.raises(InvalidRequestError, match="cannot call of the future"):
        control.call(CallOfTheFuture())


def test_a_runtime_of_the_first_release_is_used_saved_rescued_and_stopped(site, tmp_path):
    start = """manager.run_cell("epoch = 3; open('model', 'w').write('old')")"""
    run_released(check_out(tmp_path / "release"), site, start)

    manager = site.manager()
    result = manager.run_cell("epoch += step", inputs={"step": 1}, outputs=["epoch"])
    assert result.variables == {"epoch": 4}
    assert printed(manager, "print('new kernel')", project="other") == "new kernel\n"
    assert len(manager.save()) == 2
    manager.get("model", tmp_path / "rescued")
    manager.restore(to=tmp_path / "copy")
    assert (tmp_path / "rescued").read_text() == (tmp_path / "copy/model").read_text() == "old"
    with pytest.raises(InvalidRequestError, match="older release, which cannot restart kernel"):
        manager.restart()
    assert_newer_calls_are_refused(manager, tmp_path / "release", 1)

    (tmp_path / "job.py").write_text("print('ran')")
    with site.manager() as visitor:
        spared = visitor.run_script(tmp_path / "job.py", stop=True)
    assert (spared.log_tail, spared.runtime_cleanup) == ("ran\n", "pending")
    assert manager.run_script(tmp_path / "job.py", stop=True).runtime_cleanup == "verified"

    assert site.machines() == []
    assert printed(manager, "print(epoch, open('model').read())") == "4 old\n"


@pytest.mark.slow
def test_a_runtime_of_the_second_release_loses_nothing_that_it_could_do(site, tmp_path):
    start = """manager.run_cell("epoch = 3; open('model', 'w').write('old')")"""
    run_released(check_out(tmp_path / "release", SECOND), site, start)

    manager, large = site.manager(), random.Random(0).randbytes(1 << 20)
    result = manager.run_cell("epoch += 1", inputs={"large": large}, outputs=["epoch", "large"])
    assert result.variables == {"epoch": 4, "large": large}
    assert [found.name for found in manager.variables()] == ["epoch", "large"]
    assert "epoch" in until(lambda: manager.complete("epo", 3))["matches"]
    assert printed(manager, "print('new kernel')", project="other") == "new kernel\n"
    assert detached(manager, "print(epoch)") == "4\n"
    for switch in ("merge_output", "strip_metadata") if site.colab else ():
        site.colab.faults.set_proxy({switch: True})
        counted = printed(manager, "for n in range(50): print(n, flush=True)")
        assert counted.split() == list(map(str, range(50)))
    assert_newer_calls_are_refused(manager, tmp_path / "release", 2)
    manager.restart()
    assert len(manager.save()) == 2
    manager.get("model", tmp_path / "rescued")
    assert (tmp_path / "rescued").read_text() == "old"

    assert (manager.stop().runtime_cleanup, site.machines()) == ("verified", [])
    assert printed(manager, "print(epoch, open('model').read())") == "4 old\n"


@pytest.mark.slow
@pytest.mark.parametrize("commit", [FIRST, SECOND])
def test_an_earlier_runtime_is_saved_and_stopped_through_the_plainest_proxy(
    cloud, tmp_path, commit
):
    run_released(check_out(tmp_path / "release", commit), cloud, "manager.run_cell('epoch = 3')")
    cloud.colab.faults.set_proxy(PLAINEST)
    manager = cloud.manager()
    assert [saved.durability for saved in manager.save()] == ["drive_flush_confirmed"]
    assert (manager.stop().runtime_cleanup, cloud.machines()) == ("verified", [])
    assert printed(manager, "print(epoch)") == "3\n"
