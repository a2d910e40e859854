"""When a runtime stays and when it goes, with the real default times."""

import itertools
import logging
import re

import pytest

from colab_persist_ext import InvalidRequestError, RemoteError, RuntimeLostError
from colab_persist_ext.events import Receipt
from colab_persist_ext.presentation.remedies import for_notebook
from colab_persist_ext.protocol.records import Resources
from colab_persist_ext.vm.supervisor import report
from tests.simulation.world import World

WRITE = "(workspace / 'model').write_text('trained'); epoch = 3"
CHECK = "assert (epoch, (workspace / 'model').read_text()) == (3, 'trained')"


def end_unwatched(world, job):
    """Wait for a job's end without asking about it, since asking counts as following it."""
    (machine,) = world.live
    machine.supervisor.answer("stop_job", {"id": job.id, "cause": "cancelled"})


def test_an_idle_runtime_rests_at_five_minutes_and_goes_at_fifteen(world, events):
    manager = world.manager()
    manager.run_cell(WRITE, hardware="T4")
    world.clock.advance(290)
    assert "at rest" not in [found.message for found in manager.checkpoints().checkpoints]
    world.clock.advance(590)
    assert (manager.checkpoints().checkpoints[0].message, world.fates) == ("at rest", [None])
    world.clock.advance(30)
    assert world.fates == ["self-released"]

    manager.run_cell(CHECK, listener=events)
    assert "released itself or was reclaimed. Restored " in events.told
    assert world.live[0].hardware.accelerator == "T4"


def test_work_puts_the_release_off_and_looking_does_not(world):
    manager = world.manager()
    manager.run_cell("clock.advance(2000)")
    world.clock.advance(800)
    manager.run_cell("pass")
    world.clock.advance(800)
    assert 60 < manager.status().runtimes[0].release_in < 130
    world.clock.advance(110)
    assert world.fates == ["self-released"]


@pytest.mark.parametrize("limit", [{"max_seconds": 3600}, {"max_units": 2}], ids=str)
def test_a_limit_saves_and_releases_a_runtime_that_is_in_use(world, limit):
    manager = world.manager(**limit)
    for _ in range(7):
        manager.run_cell(WRITE)
        world.clock.advance(500)
    assert world.fates == [None]
    world.clock.advance(110)
    assert world.fates == ["self-released"]
    manager.run_cell(CHECK)


def test_a_client_with_the_defaults_leaves_anothers_limit_alone(world):
    world.manager(max_seconds=100).start()
    world.manager().run_cell("pass")
    world.clock.advance(110)
    assert world.fates == ["self-released"]


def test_a_cell_that_is_cut_off_is_not_run_again(world):
    manager = world.manager()
    manager.run_cell(WRITE)
    manager.save()
    with pytest.raises(RuntimeLostError, match="not run again"):
        manager.run_cell(
            f"import sys; epoch = 4; sys.modules[{World.__module__!r}].World.current.reclaim()"
        )
    assert world.fates == ["reclaimed"]
    manager.run_cell(CHECK)


def test_a_failing_cell_still_stops_its_runtime(world):
    with pytest.raises(RemoteError, match="ZeroDivisionError"):
        world.manager().run_cell(f"{WRITE}; 1 / 0", stop=True)
    assert world.fates == ["released"]
    world.manager().run_cell(CHECK)


def test_a_followed_job_stops_its_runtime_once_the_other_client_has_left(world):
    manager, other = world.manager(), world.manager()
    other.start()
    spared = manager.run_script(world.script("pass"), stop=True)
    assert spared.detail.endswith("stays up. Another client is using it.")
    world.clock.advance(60)
    assert world.fates == [None]
    other.close()
    assert manager.run_script(world.script("pass"), stop=True).runtime_cleanup == "verified"


@pytest.mark.parametrize(
    ("meanwhile", "fate"),
    [("nothing", "self-released"), ("shared", None), ("visited", None), ("used again", None)],
)
def test_an_unwatched_job_stops_only_a_runtime_that_is_its_own(world, meanwhile, fate):
    manager, other = world.manager(), world.manager()
    if meanwhile == "shared":
        other.start()
    job = manager.run_script(world.script("import time; time.sleep(60)"), stop=True, follow=False)
    if meanwhile == "visited":
        other.start()
    end_unwatched(world, job)
    if meanwhile == "used again":
        manager.run_cell("pass")
    world.clock.advance(20)
    assert world.fates == [fate]


def test_a_remedy_from_a_runtime_names_that_runtime_and_the_checkpoint(world):
    manager = world.manager()
    manager.run_cell(WRITE, runtime="big")
    (saved,) = manager.save(runtime="big")
    with pytest.raises(InvalidRequestError) as refusal:
        manager.restore(saved.snapshot, runtime="big")
    advised = f"%colab_restore {saved.snapshot} -p default --replace -r big"
    assert advised in for_notebook(refusal.value)


def test_a_switch_carries_every_project(world):
    manager = world.manager()
    for project in ("one", "two"):
        manager.run_cell(WRITE, project=project, hardware="cpu")
    manager.switch("A100")
    for project in ("one", "two"):
        manager.run_cell(CHECK, project=project, hardware="A100")
    assert world.fates == ["released", None]


def test_the_log_has_each_change_of_state_and_no_secret(world, monkeypatch):
    monkeypatch.setenv("MODEL_TOKEN", "hf_0123456789")
    manager = world.manager()
    manager.run_cell("pass", secrets=["MODEL_TOKEN"], stop=True)
    private = f"hf_0123456789 at https://host/?token=abc for a@b.org in {manager.home}"
    logging.getLogger("colab_persist_ext.manager").info(private)
    (log,) = manager.logs().values()
    assert re.findall(r" and is (\w+)", log) == ["granted", "active", "releasing", "released"]
    assert log.endswith("[secret] at <url> for <email> in <home>")
    file = manager.home_path / "client.log"
    assert (file.stat().st_mode & 0o077, "hf_0123" in file.read_text()) == (0, False)


def test_a_failed_job_keeps_its_runtime_for_its_grace_and_no_longer(world):
    job = world.manager().run_script(world.script("1 / 0"), stop=True, grace=300)
    assert (job.status, job.runtime_cleanup) == ("failed", "pending")
    world.clock.sleep(280)
    assert world.fates == [None]
    world.clock.sleep(30)
    assert world.fates == ["self-released"]


def test_the_status_tells_the_work_at_risk_and_of_a_gpu_that_sits_unused(world, monkeypatch):
    use = {"gpu_percent": 0, "gpu_used": 1, "gpu_total": 4}
    monkeypatch.setattr(report, "_measure", lambda disk: Resources(1, 2, 1, 2, **use))
    manager = world.manager(idle_seconds=5000)

    def look():
        world.clock.sleep(6)
        return manager.status().runtimes[0]

    manager.run_cell("clock.sleep(400); x = 1")
    world.clock.sleep(290)
    assert (round(look().seconds_at_risk), look().warnings) == (400, ())
    manager.save()
    assert (look().seconds_at_risk, look().save_ages[-1] < 30) == (0, True)
    manager.run_cell("clock.sleep(300)")
    assert [text.kind for text in look().warnings if "GPU" in text] == ["gpu_unused"]
    use["gpu_percent"] = 80
    now = look()
    assert [text for text in now.warnings if "GPU" in text] == []
    assert (now.samples[-1].gpu, now.samples[0].gpu_memory) == (0.8, 0.25)
    for _ in range(4):
        world.clock.sleep(250)
    assert (len(look().samples), look().samples[0].age > 2000) == (160, True)


@pytest.mark.parametrize("is_same_client", [True, False])
@pytest.mark.parametrize("in_content", [True, False])
@pytest.mark.parametrize("moment", range(5))
def test_a_resume_is_told_once_wherever_it_is_interrupted(
    world, events, moment, in_content, is_same_client
):
    manager, messages = world.manager(), itertools.count()
    manager.run_cell(WRITE, stop=True)

    def interrupt_after(deliver):
        reply = deliver()
        if next(messages) == moment:
            raise KeyboardInterrupt
        return reply

    world.saboteur = interrupt_after
    with pytest.raises(KeyboardInterrupt):
        manager.run_cell("pass", in_content=in_content, listener=events)
    (manager if is_same_client else world.manager()).run_cell(CHECK, listener=events)
    world.manager().run_cell(CHECK, listener=events)
    told = [event.text for event in events.of(Receipt) if event.stage == "restore" and event.text]
    assert len(told) == 1
