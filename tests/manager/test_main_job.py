"""Run, checkpoint, release with proof, resume: the same on both providers."""

from concurrent.futures import ThreadPoolExecutor

from colab_persist_ext.events import Output, Progress
from tests.support.waiting import until


def test_work_survives_a_release_and_resumes_on_a_new_runtime(site, events):
    manager = site.manager()
    durable = "drive_flush_confirmed" if site.colab else "local_synced"
    worded = "on Drive, confirmed" if site.colab else "on this computer"
    manager.run_cell("step = 41\nopen('weights', 'w').write('trained')", hardware="l4")
    (first_machine,) = site.machines()

    (saved,) = manager.save("by hand", listener=events)
    assert (saved.durability, saved.message, saved.files) == (durable, "by hand", 1)
    assert (
        f"{saved.snapshot} of 'default' (1 file, 7 B, 1 variable of 17 B), {worded}" in events.told
    )

    events.clear()
    manager.run_cell("step += 1", listener=events)  # The save leaves the runtime usable.
    stopped = manager.stop(listener=events)
    assert stopped.runtime_cleanup == "verified"
    assert [found.durability for found in stopped.checkpoints] == [durable]
    assert site.machines() == []
    assert site.processes() == []
    assert list(site.home.glob("runtimes/local-*")) == []
    assert {event.stage for event in events.of(Progress)} >= {"checkpoint", "cleanup"}

    events.clear()
    manager.run_cell("print(open('weights').read(), step)", listener=events)
    assert events.printed == "trained 42\n"
    assert f"Restored {stopped.checkpoints[0].snapshot}" in events.told
    assert site.machines() != [first_machine]

    events.clear()
    manager.run_cell("print('warm')", listener=events)
    assert events == [Output("stream", {"name": "stdout", "text": "warm\n"})]


def test_a_status_right_after_a_cell_shows_it_ended(local):
    manager = local.manager()
    manager.run_cell("import os, time")
    with ThreadPoolExecutor() as pool:
        cell = pool.submit(manager.run_cell, "while not os.path.exists('go'): time.sleep(0.01)")
        until(lambda: manager.status().runtimes[0].work)
        (local.workspace() / "go").touch()
        cell.result()
    (runtime,) = manager.status().runtimes
    assert runtime.work == ()
    assert runtime.release_in is not None
