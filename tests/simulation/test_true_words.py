"""What is said of a runtime, a job or a checkpoint is so, and a look changes nothing."""

import time

import pytest

from colab_persist_ext import NoRuntimeError
from colab_persist_ext.errors import TransferError
from colab_persist_ext.events import Notice
from colab_persist_ext.presentation.remedies import for_notebook
from colab_persist_ext.presentation.text import job_text
from colab_persist_ext.vm.supervisor.saving import saver


def test_a_shut_down_names_its_cause_and_doubts_no_file(world, events, monkeypatch):
    monkeypatch.setattr(saver, "time", time)  # Files have the real clock's times.
    manager = world.manager()
    manager.run_cell("(machine.layout.content / 'model').write_text('done')", in_content=True)
    ended_at = time.monotonic()
    monkeypatch.setattr(saver.Gate, "idle_since", lambda self: ended_at)
    manager.leave()
    manager.close()
    world.clock.advance(60)
    assert world.fates == ["self-released"]
    world.manager().run_cell("pass", in_content=True, listener=events)
    assert "released itself (notebook closed). Restored" in events.told
    assert not events.of(Notice)


def test_a_job_says_that_its_runtime_stays_up_only_while_it_does(world):
    manager, other = world.manager(), world.manager()
    other.start()
    job = manager.run_script(world.script("pass"), stop=True)
    assert "stays up. Another client" in job_text(manager.job(job.id))
    other.stop()
    assert (manager.job(job.id).detail, manager.job(job.id).runtime_cleanup) == ("", "verified")


def test_a_job_labels_only_the_checkpoint_of_its_own_project(world):
    manager = world.manager()
    manager.run_cell("x = 1", project="bystander")
    job = manager.run_script(world.script("1 / 0"), project="broken")
    labels = {name: manager.checkpoints(project=name) for name in ("broken", "bystander")}
    assert {name: found.checkpoints[0].message for name, found in labels.items()} == {
        "broken": f"job {job.id} failed",
        "bystander": "at rest",
    }


def test_a_file_that_only_one_checkpoint_lacks_is_missed_in_that_checkpoint(world, tmp_path):
    manager = world.manager()
    manager.run_cell("x = 1")
    (early,) = manager.save()
    manager.run_cell("(workspace / 'late').touch()")
    with pytest.raises(TransferError) as failure:
        manager.get("late", tmp_path / "late", at=early.snapshot)
    assert for_notebook(failure.value) == (
        f"Checkpoint {early.snapshot} of 'default' has no 'late'. "
        f"%colab_ls -p default --at {early.snapshot} lists its files."
    )


@pytest.mark.parametrize("look", ["files", "variables", "setup_cells", "restore", "get"])
def test_a_look_at_a_mistyped_project_creates_nothing(world, look):
    manager = world.manager()
    manager.run_cell("x = 1", project="vision")
    with pytest.raises(NoRuntimeError, match=r"'visoin' has no files.*Did you mean 'vision'"):
        getattr(manager, look)(*["model"] * (look == "get"), project="visoin")
    assert [each.name for each in manager.projects().projects] == ["vision"]
    assert [each.project for each in manager.stop().checkpoints] == ["vision"]

    manager.start()
    assert manager.files(project="vision").files


def test_a_job_has_its_first_line_and_its_date(world):
    manager, before = world.manager(), world.clock.time()
    job = manager.job(manager.detach_cell("name = 'a long text'\nx = 1\ny = 2").id, follow=True)
    assert (job.label, before <= job.created_at <= world.clock.time()) == ("name = …", True)
