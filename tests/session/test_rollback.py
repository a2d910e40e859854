"""A rollback and its undo give the session as it was saved, and name what they cannot."""

from colab_persist_ext.events import Notice
from tests.support.sites import printed

STATE = (
    "print([name for name in ('model', 'optimizer') if name in globals()], model,"
    " os.environ.get('MODE'), '/later' in sys.path)"
)


def test_what_came_later_goes_and_the_undo_brings_it_back(shared_local, events):
    manager = shared_local.manager(project="exact")
    manager.run_cell("import os, sys; model = [0]")
    (early,) = manager.save()
    manager.run_cell(
        "optimizer = {'trains': model}; model[0] = 1\n"
        "os.environ['MODE'] = 'later'; sys.path.append('/later')"
    )
    undo = manager.restore(early.snapshot, replace=True, listener=events).undo
    assert printed(manager, STATE) == "['model'] [0] None False\n"

    manager.restore(undo, replace=True, listener=events)
    assert printed(manager, STATE) == "['model', 'optimizer'] [1] later True\n"
    assert printed(manager, "print(optimizer['trains'] is model)") == "True\n"
    assert [told.kind for told in events.of(Notice)] == ["undo", "undo"]


def test_what_no_checkpoint_can_hold_is_kept_and_named(shared_local, events):
    manager = shared_local.manager(project="unfit")
    manager.run_cell("rows = [1]")
    early = next(saved for saved in manager.save() if saved.project == "unfit")
    manager.run_cell("rows = (n for n in [2]); stream = (n for n in [3])\n%load_ext autoreload")
    manager.restore(early.snapshot, replace=True, listener=events)
    assert printed(manager, "print(rows, next(stream))") == "[1] 3\n"
    assert "Not rolled back, and as they were just now: stream, extensions." in events.told
    assert "Replaced for good, since no checkpoint had them: rows." in events.told


def test_a_checkpoint_from_before_any_cell_has_no_variables(shared_local, tmp_path):
    manager = shared_local.manager(project="bare")
    (tmp_path / "job.py").write_text("pass")
    early = manager.run_script(tmp_path / "job.py", stop=False).checkpoint
    manager.run_cell("later = 1")
    manager.restore(early.snapshot, replace=True)
    assert printed(manager, "print('later' in dir())") == "False\n"
