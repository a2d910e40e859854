"""Promise 10: one bad value costs only itself, and a save that fails keeps its runtime."""

import itertools

import pytest

from colab_persist_ext import CheckpointError
from tests.support.sites import Events, interrupted, printed
from tests.support.waiting import until

CLASSES = """
import os, time
class Mute(Exception):
    def __str__(self):
        raise SystemExit
def act(how):
    if how == "hang":
        time.sleep(3600)
    if how == "crash":
        os._exit(1)
    raise {"base": BaseException, "interrupt": KeyboardInterrupt, "mute": Mute}[how]
class Unsavable:
    def __init__(self, how):
        self.how = how
    def __reduce__(self):
        act(self.how)
class Unloadable(Unsavable):
    __reduce__ = object.__reduce__
    def __setstate__(self, state):
        self.how = state["how"]
        os.path.exists("cured") or act(self.how)
first, zenith = 1, 2
"""
_projects = (f"p{number}" for number in itertools.count())


@pytest.fixture
def manager(shared_local):
    with shared_local.manager(project=next(_projects), variable_seconds=1) as manager:
        manager.run_cell(CLASSES)
        yield manager
        manager.restart(fresh=True)


def held(manager, *names):
    return printed(manager, f"print(*(name for name in {names} if name in globals()))").split()


def work(site):
    return " ".join(site.manager().status().runtimes[0].work)


def test_a_value_that_will_not_be_saved_is_named_and_the_rest_are(manager, events):
    ways = ("hang", "base", "interrupt", "mute")
    manager.run_cell("\n".join(f"{how} = Unsavable({how!r})" for how in ways))
    manager.save(listener=events)
    for how in ways:
        assert f" {how} (" in events.told.partition("Variables not saved:")[2]
    assert "hang (it hung for 1 s)" in events.told
    manager.restart()
    assert held(manager, "first", "zenith", *ways) == ["first", "zenith"]


@pytest.mark.slow
def test_a_value_that_will_not_load_is_kept_until_its_name_is_reused_or_deleted(local, events):
    manager, ways = local.manager(variable_seconds=1), ("hang", "crash", "base", "mute")
    manager.run_cell(CLASSES + "\n".join(f"{how} = Unloadable({how!r})" for how in ways))
    manager.run_cell("twin = [base, first]", stop=True)
    manager.run_cell("first += 10", listener=events, stop=True)
    for reason in ("hang (it hung for 1 s)", "crash (it crashed the kernel)", "base, twin (Base"):
        assert reason in events.told
    assert "until you reuse or delete the name" in events.told

    manager.variable_seconds = 3600  # A value that has hung is not waited for again.
    assert printed(manager, "print(first, zenith); mute = 'new'") == "11 2\n"
    manager.run_cell("del hang, mute\nopen('cured', 'w').close()")
    manager.restart()
    assert held(manager, *ways, "twin") == ["crash", "base", "twin"]
    assert printed(manager, "print(twin[0] is base, crash.how)") == "True crash\n"


def test_a_save_that_hangs_shows_lets_files_out_and_can_be_interrupted(
    manager, shared_local, tmp_path, events
):
    manager.variable_seconds = 3600
    manager.run_cell("stuck = Unsavable('hang'); open('model', 'w').write('trained')")

    def rescued():
        if "saving variable stuck of project" in work(shared_local):
            return shared_local.manager().get("model", tmp_path / "model", project=manager.project)
        return None

    interrupted(lambda: manager.stop(listener=events), when=rescued)
    assert "Interrupted saving variable stuck" in events.told
    assert "may still be up" in events.told
    assert (tmp_path / "model").read_text() == "trained"
    assert held(manager, "first", "stuck") == ["first", "stuck"]


@pytest.mark.slow
def test_a_load_that_hangs_shows_and_can_be_cancelled(manager, shared_local, background, events):
    manager.variable_seconds = 3600
    manager.run_cell("stuck = Unloadable('hang')")
    restart = background(manager.restart)
    until(lambda: "restoring variable stuck" in work(shared_local))
    shared_local.manager().cancel(f"variables-{manager.project}")
    with pytest.raises(CheckpointError, match="interrupted"):
        restart.result(60)
    manager.run_cell("print(first, zenith)", listener=events)
    assert events.printed == "1 2\n"
    assert "stuck (its loading was interrupted)" in events.told


def test_variables_that_fail_as_a_whole_are_a_failed_save(manager, shared_local):
    folder = shared_local.content() / "colab-persist/projects" / manager.project / "state"
    (folder / "variables").write_text("in the way")
    manager.run_cell("open('model', 'w').write('trained')")
    with pytest.raises(CheckpointError, match=r"variables of .* were not saved.*stays up"):
        manager.stop()
    assert manager.checkpoints().checkpoints[0].files == 1

    manager.idle_seconds, manager.checkpoint_seconds = 0.5, 0.5
    manager.run_cell("pass")
    until(lambda: "so it stays up" in " ".join(manager.status().runtimes[0].warnings))
    manager.idle_seconds = 900
    assert held(manager, "first") == ["first"]
    (folder / "variables").unlink()


@pytest.mark.slow
def test_a_crash_during_a_save_is_told_then_and_at_the_resume(local):
    manager, heard = local.manager(), [Events(), Events()]
    manager.run_cell(CLASSES)
    manager.save()
    manager.run_cell("first = 5; fatal = Unsavable('crash')")
    with pytest.raises(CheckpointError, match="the kernel crashed at fatal"):
        manager.stop()
    manager.stop(listener=heard[0])
    manager.run_cell("print(first)", listener=heard[1])
    assert heard[1].printed == "1\n"
    assert all("their kernel died after they were last saved" in each.told for each in heard)
