"""Which messages a night brings, on the controlled clock, through a real ntfy and a webhook."""

import threading
import time

import pytest

from colab_persist_ext import (
    AllocationRefusedError,
    CellError,
    ConsentError,
    InvalidRequestError,
    RemoteError,
    StoreError,
)
from colab_persist_ext.base import notifications
from colab_persist_ext.base.notifications import Endpoint
from colab_persist_ext.manager.connection.access import MachineAccess
from colab_persist_ext.vm.supervisor.projects.project import Project
from tests.simulation.drive import DriveProvider, simulated_with_drive
from tests.simulation.training import training
from tests.simulation.world import SimulatedProvider, simulated
from tests.support.waiting import until

HOUR = 3600


@pytest.fixture
def world(tmp_path):
    with simulated(tmp_path) as world:
        world.runs_scripts_here = True
        yield world


@pytest.fixture
def phone(ntfy, monkeypatch):
    monkeypatch.setenv("COLAB_PERSIST_NOTIFY", ntfy.address)
    return ntfy


@pytest.fixture
def hook(webhook, monkeypatch):
    monkeypatch.setenv("COLAB_PERSIST_NOTIFY", webhook.address)
    return webhook


def heard(phone):
    """The titles, once nothing is left on its way."""
    until(lambda: all(thread.name != "outbox" for thread in threading.enumerate()))
    return phone.titles()


def detach(world, code, settings=None, **options):
    with world.manager(**settings or {}) as manager:
        return manager.run_script(world.script(code), follow=False, **options)


def test_a_long_job_tells_its_end_its_step_and_its_cost_with_no_client_there(world, hook):
    job = detach(world, training(60) + "print('OUTPUT')", project="thesis", stop=True)
    while world.live:
        world.clock.advance(30)
    assert (heard(hook), world.fates) == (["thesis: completed"], ["self-released"])
    (message,) = hook.messages()
    assert message["detail"].startswith(f"Job {job.id} ran for 1")
    assert message["step"] == "step 60 of 60"
    (machine,) = world.machines.values()
    assert message["units"] == pytest.approx((machine.ended_at - machine.born_at) / 1800, abs=0.04)
    assert "OUTPUT" not in message["text"]


@pytest.mark.parametrize(
    ("code", "titles"),
    [
        ("clock.sleep(200)", []),
        ("clock.sleep(400)", ["default: completed"]),
        ("clock.sleep(10); 1 / 0", []),
        ("clock.sleep(60); raise ValueError('OUTPUT')", ["default: failed"]),
    ],
)
def test_which_cells_are_worth_a_message(world, hook, code, titles):
    try:
        world.manager().run_cell(code)
    except RemoteError:
        assert "raise" in code or "1 / 0" in code
    world.clock.advance(20)
    assert heard(hook) == titles
    assert "OUTPUT" not in str(hook.messages())


def test_cells_that_follow_each_other_get_one_message_with_the_trainings_step(world, hook):
    manager = world.manager()
    for code in "x = 1", "clock.sleep(200)", training(20), "y = 2", "z = 3":
        manager.run_cell(code)
    manager.stop()
    assert heard(hook) == ["default: completed"]
    assert hook.messages()[0]["text"].startswith(
        "default: completed\n5 cells ran for 7 min. Reached step 20 of 20. About 0.2"
    )


def test_a_short_cell_that_fails_behind_the_training_is_what_the_message_tells(world, hook):
    manager = world.manager()
    manager.run_cell(training(40))
    with pytest.raises(RemoteError):
        manager.run_cell("1 / 0")
    world.clock.advance(60)
    assert heard(hook) == ["default: failed"]


def test_a_cancelled_job_is_not_told_and_leaves_no_alarm(world, phone):
    job = detach(world, "clock.sleep(9000)")
    world.clock.advance(400)
    assert (heard(phone), len(phone.postponed())) == ([], 1)
    world.manager().cancel(job.id)
    world.clock.advance(2)
    assert (heard(phone), phone.postponed()) == ([], [])


def test_a_limit_gives_one_message(world, phone):
    with pytest.raises(CellError, match="max_seconds"):
        world.manager(max_seconds=600).run_cell(training(100))
    world.clock.advance(60)
    assert (heard(phone), phone.postponed()) == (["default: stopped at a limit"], [])
    assert "of 100" in phone.messages()[0]["message"]


def test_saves_that_keep_failing_are_told_once_and_one_failure_is_not(world, hook, monkeypatch):
    def fail(*_):
        raise StoreError("The name of a PRIVATE file.")

    detach(world, training(900))
    for seconds, titles in (70, []), (HOUR, ["default: not saving"]):
        with monkeypatch.context() as failing:
            failing.setattr(Project, "save", fail)
            world.clock.advance(seconds)
        world.clock.advance(300)
        assert heard(hook) == titles
    assert "PRIVATE" not in str(hook.messages())


def test_a_runtime_that_dies_in_silence_leaves_a_message_with_ntfy(world, phone):
    detach(world, training(900), project="thesis")
    world.clock.advance(2 * HOUR)
    world.reclaim()
    assert heard(phone) == []
    (held,) = phone.postponed()
    assert held["title"] == "thesis: runtime silent"
    assert " of 900. About " in held["message"]
    assert 20 * 60 < held["time"] - time.time() <= 25 * 60


def test_a_night_of_two_reclaims_tells_each_thing_once_to_however_many_clients(world, phone):
    job = detach(world, training(30), retries=3, stop=True)
    for _ in range(2):
        world.watch(130)
        heard(phone)
        world.reclaim()
        world.manager().jobs()
        assert (heard(phone)[-1], phone.postponed()) == ("default: runtime lost", [])
    assert world.watch()
    world.manager().job(job.id, follow=True)
    assert heard(phone) == ["default: runtime lost", "default: going on"] * 2 + [
        "default: completed"
    ]
    assert phone.postponed() == []
    spent = sum(machine.ended_at - machine.born_at for machine in world.machines.values()) / 1800
    told = float(phone.messages()[-1]["message"].split("About ")[1].split()[0])
    assert told == pytest.approx(spent, abs=0.04)
    for file in world.folder.rglob("*"):
        assert not file.is_file() or phone.name.encode() not in file.read_bytes(), file


def test_the_end_of_a_retried_cell_is_told_however_little_was_left(world, hook):
    once = (
        "if not (mark := machine.root.parent / 'once').exists():\n mark.touch(); machine.end('x')"
    )
    manager = world.manager()
    manager.run_cell(once, retries=1)
    world.clock.advance(20)
    assert set(heard(hook)[:2]) == {"default: runtime lost", "default: going on"}
    assert heard(hook)[2:] == ["default: completed"]


def test_a_retry_that_gets_no_runtime_is_told(world, hook, monkeypatch):
    def refuse(*_):
        raise AllocationRefusedError("No units are left.")

    detach(world, training(30), retries=3)
    world.watch(130)
    world.reclaim()
    monkeypatch.setattr(SimulatedProvider, "allocate", refuse)
    assert world.watch()
    assert heard(hook) == ["default: runtime lost", "default: not going on"]
    assert "No runtime could be rented. It waits for you" in hook.messages()[1]["detail"]


@pytest.mark.parametrize(("seconds", "titles"), [(20, []), (9000, ["a click is needed"])])
def test_a_click_is_asked_for_only_if_nobody_gives_it(tmp_path, hook, monkeypatch, seconds, titles):
    with simulated_with_drive(tmp_path) as world:
        clicked_at = world.clock.time() + seconds
        link = "https://accounts.invalid/?login_hint=PRIVATE"
        ask = lambda *_: link if world.clock.time() < clicked_at else None  # noqa: E731
        monkeypatch.setattr(DriveProvider, "authorize_drive", ask)
        monkeypatch.setattr(MachineAccess, "pause", lambda _, pause: world.clock.sleep(pause))
        try:
            world.manager().run_cell("pass", project="thesis")
        except ConsentError:
            assert titles
        assert [title.partition(": ")[2] for title in heard(hook)] == titles
        assert "PRIVATE" not in str(hook.messages())


def test_a_discarded_runtime_raises_no_false_alarm(world, phone):
    manager = world.manager()
    manager.run_cell("clock.sleep(400)")
    assert (heard(phone), len(phone.postponed())) == ([], 1)
    manager.stop(discard=True)
    heard(phone)
    assert phone.postponed() == []


@pytest.mark.parametrize(("cells", "seconds", "most"), [(1, 24 * HOUR, 75), (250, 340, 152)])
def test_a_whole_day_stays_well_under_the_limit_of_ntfys_public_server(
    world, hook, monkeypatch, cells, seconds, most
):
    requests = []
    for call in "send", "postpone", "withdraw":
        monkeypatch.setattr(Endpoint, call, lambda *_, call=call: requests.append(call))
    manager = world.manager(checkpoint_seconds=1e6, save_variables=False)
    world.clock.most_steps = 300 if cells == 1 else 2
    for _ in range(cells):
        manager.run_cell(f"clock.sleep({seconds})")
        world.clock.advance(6)
    heard(hook)
    assert most * 0.75 < len(requests) <= most
    assert requests[-1] != "postpone"


def test_an_address_that_hangs_holds_up_neither_the_work_nor_the_release(world, hook, monkeypatch):
    monkeypatch.setattr(notifications, "_ANSWER_SECONDS", None)
    monkeypatch.setattr(notifications, "_LAST_WORDS_SECONDS", 0.01)
    hook.is_open.clear()
    result = world.manager().run_cell("clock.sleep(400)", stop=True)
    assert (result.stop.runtime_cleanup, hook.messages()) == ("verified", [])
    hook.is_open.set()
    assert heard(hook) == ["default: completed"]


def test_a_client_without_the_setting_leaves_it_on_and_its_owner_can_turn_it_off(world, webhook):
    owner = world.manager(notify=webhook.address)
    owner.start()
    world.manager().run_cell("clock.sleep(400)")
    world.clock.advance(20)
    owner.notify = None
    owner.run_cell("clock.sleep(400)", stop=True)
    assert heard(webhook) == ["default: completed"]


def test_the_address_is_in_no_error_no_listing_of_settings_and_no_checkpoint(world, webhook):
    with pytest.raises(InvalidRequestError, match="HTTPS") as refusal:
        world.manager(notify="ntfy.sh/PRIVATE").start()
    assert ("PRIVATE" in str(refusal.value), world.machines) == (False, {})
    manager = world.manager(notify=webhook.address)
    assert webhook.address not in manager.class_get_help(manager)
    manager.run_cell(f"(workspace / 'settings.txt').write_text('{webhook.address}')")
    assert any("settings.txt" in name for name in manager.stop().checkpoints[0].left_out)
