"""Promise 1 against threads and processes that go on writing after their cell."""

import pytest

from tests.promises import evidence
from tests.support.waiting import until

pytestmark = pytest.mark.slow

LOGGER = """
import threading, time
def log():
    with open("log", "a", buffering=1) as file:
        while True:
            file.write("line\\n")
            time.sleep(0.02)
threading.Thread(target=log, daemon=True).start()
epoch = 3
"""


@pytest.mark.parametrize(
    ("name", "late", "is_waited_for"),
    [("model", "new", True), ("log", "x" * (2 << 20), True), ("log", "one more line", False)],
    ids=["new file", "download", "log line"],
)
def test_a_write_during_the_last_flush_is_saved_or_named(
    cloud, events, background, name, late, is_waited_for
):
    colab, manager = cloud.colab, cloud.manager()
    manager.run_cell("open('log', 'w').write('early')")
    colab.faults.flush_held = True
    stop = background(manager.stop, listener=events)
    evidence.await_flush(colab)
    with (cloud.workspace() / name).open("a") as file:
        file.write(late)
    colab.faults.flush_held = False

    assert stop.result(120).runtime_cleanup == "verified"
    assert evidence.on_drive(colab)[name].endswith(late) == is_waited_for
    assert ("saved without the very end: log." in events.told) != is_waited_for


def test_a_logger_that_nobody_ended_does_not_keep_a_runtime_up(cloud, events):
    manager = cloud.manager()
    manager.start()
    manager.idle_seconds = 15
    manager.run_cell(LOGGER)
    vm = cloud.colab.vm
    manager.close()
    until(lambda: not vm.listed)
    assert vm.fate == "self-released"
    assert evidence.on_drive(cloud.colab)["log"].startswith("line\n")
    cloud.manager().run_cell("print(epoch)", listener=events)
    assert events.printed == "3\n"
    assert "may lack their very end: log." in events.told


def test_a_write_after_a_flush_keeps_it_up_without_faking_activity(cloud):
    manager = cloud.manager(checkpoint_seconds=0.2)
    manager.run_cell("pass")
    manager.save()
    vm = cloud.colab.vm
    (cloud.workspace() / "late").write_text("kept")
    manager.idle_seconds = 0.01
    manager.prepare()
    until(lambda: any("stays up" in text for text in evidence.report(vm).warnings))
    until(lambda: not vm.busy())
    before = evidence.kernel_activity(vm)
    evidence.await_reports(vm, 3)
    assert evidence.kernel_activity(vm) == before

    manager.idle_seconds = 900
    assert manager.stop().runtime_cleanup == "verified"
    assert evidence.on_drive(cloud.colab) == {"late": "kept"}
