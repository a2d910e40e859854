"""What the watcher does for work whose caller has gone, on the controlled clock."""

import pytest

from colab_persist_ext import (
    AllocationRefusedError,
    InvalidRequestError,
    ProviderError,
    RuntimeBusyError,
)
from tests.simulation.world import SimulatedProvider, simulated

HOUR = 3600
WORK = """
open(machine.root.parent / 'runs', 'a').write(secrets.get('TOKEN', 'run') + ' ')
clock.sleep(100)
(workspace / 'result').write_text('whole')
"""


@pytest.fixture
def world(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with simulated(tmp_path) as world:
        world.runs_scripts_here = True
        yield world


def runs(world):
    return (world.folder / "runs").read_text().split()


def detach(world, kind="script", settings=None, **options):
    with world.manager(**settings or {}) as manager:
        if kind == "cell":
            return manager.detach_cell(WORK, **options)
        return manager.run_script(world.script(WORK), follow=False, **options)


def reclaim_after_a_look(world):
    world.watch(10)
    world.reclaim()


@pytest.mark.parametrize("kind", ["script", "cell"])
def test_detached_work_goes_on_after_each_reclaim_and_leaves_nothing_up(world, kind):
    first = detach(world, kind, retries=3, stop=True, fetch=["result"], hardware="T4")
    for _ in range(2):
        reclaim_after_a_look(world)
    assert world.watch()
    assert world.fates == ["reclaimed", "reclaimed", "released"]
    assert {machine.hardware.accelerator for machine in world.machines.values()} == {"T4"}
    assert (runs(world), (world.folder / "result").read_text()) == (["run"] * 3, "whole")

    last = world.manager().job(first.id, follow=True)
    assert (last.status, last.runtime_cleanup) == ("completed", "verified")
    assert len(world.machines) == 3


@pytest.mark.parametrize("retries", [0, 1, 2])
def test_it_rents_only_as_often_as_was_asked(world, retries):
    detach(world, retries=retries)
    for _ in range(retries + 1):
        reclaim_after_a_look(world)
    assert world.watch()
    assert world.fates == ["reclaimed"] * (retries + 1)
    assert world.manager().resume().status == "completed"


def test_a_job_that_failed_or_that_ended_unseen_is_not_run_again(world):
    with world.manager() as manager:
        manager.run_script(world.script(WORK + "1 / 0"), follow=False, retries=2, stop=True)
    world.clock.advance(8 * HOUR)
    assert world.watch()
    assert (runs(world), world.fates) == (["run"], ["self-released"])
    assert world.manager().job("last").status == "failed"


def test_it_lets_an_idle_runtime_go_in_its_usual_time_and_sees_that(world):
    job = detach(world, settings={"idle_seconds": 300})
    assert world.watch()
    (machine,) = world.machines.values()
    assert machine.fate == "self-released"
    assert 400 <= machine.ended_at - machine.born_at < 430
    assert world.manager().known_job(job.id).runtime_cleanup == "verified"


def test_it_goes_on_at_waking_but_not_days_later(world):
    detach(world, retries=2)
    reclaim_after_a_look(world)
    world.clock.advance(9 * HOUR)
    reclaim_after_a_look(world)
    world.clock.advance(72 * HOUR)
    assert world.watch()
    assert world.fates == ["reclaimed"] * 2
    assert "too long ago" in world.manager().job("last").detail


@pytest.mark.parametrize("how", ["cancel", "stop"])
def test_the_user_can_call_a_retry_off(world, how):
    job = detach(world, retries=2)
    reclaim_after_a_look(world)
    world.manager().cancel(job.id) if how == "cancel" else world.manager().stop()
    assert world.watch()
    assert world.fates == ["reclaimed"]


def test_cancelling_the_first_try_ends_the_one_that_runs(world):
    first = detach(world, retries=2, stop=True)
    reclaim_after_a_look(world)
    world.watch(10)
    ended = world.manager().cancel(first.id)
    assert (ended.id != first.id, ended.status, world.live) == (True, "cancelled", [])


def test_a_refused_stop_leaves_the_retries(world):
    detach(world, retries=1)
    with world.manager() as manager, pytest.raises(RuntimeBusyError):
        manager.stop()
    reclaim_after_a_look(world)
    assert world.watch()
    assert runs(world) == ["run", "run"]


def test_work_that_the_user_has_resumed_is_not_retried_too(world):
    detach(world, retries=2)
    reclaim_after_a_look(world)
    with world.manager() as manager:
        manager.resume()
    assert world.watch()
    assert runs(world) == ["run", "run"]


def test_work_that_the_watcher_has_started_again_cannot_be_resumed_too(world):
    first = detach(world, retries=2)
    reclaim_after_a_look(world)
    world.watch(10)
    with pytest.raises(InvalidRequestError, match="is still"):
        world.manager().resume(first.id)


def test_a_retry_stays_within_the_budget(world):
    detach(world, settings={"budget_units": 0.04}, retries=2)
    world.watch(60)
    world.reclaim()
    with world.manager() as other:
        other.run_cell("clock.sleep(30)", project="other", runtime="other", stop=True)
    assert world.watch()
    assert runs(world) == ["run"]
    assert "budget" in world.manager().job("last").detail


@pytest.mark.parametrize(
    ("error", "goes_on"), [(ProviderError, True), (AllocationRefusedError, False)]
)
def test_an_outage_only_delays_a_retry_and_a_refusal_ends_it(world, monkeypatch, error, goes_on):
    def refuse(*_):
        raise error("Not now.")

    detach(world, retries=1)
    reclaim_after_a_look(world)
    with monkeypatch.context() as outage:
        outage.setattr(SimulatedProvider, "check", refuse)
        world.watch(60)
    assert world.watch()
    assert len(runs(world)) == len(world.machines) == 1 + goes_on


def test_a_retry_waits_for_hardware_as_its_job_was_told_to(world, monkeypatch):
    def allocate(provider, *request):
        if world.clock.time() < in_stock_at:
            refusal = AllocationRefusedError("None is in stock.")
            refusal.may_pass = True
            raise refusal
        return grant(provider, *request)

    detach(world, retries=1, wait=600)
    reclaim_after_a_look(world)
    grant, in_stock_at = SimulatedProvider.allocate, world.clock.time() + 300
    monkeypatch.setattr(SimulatedProvider, "allocate", allocate)
    assert world.watch()
    assert runs(world) == ["run", "run"]


@pytest.mark.parametrize("was_told", [True, False])
def test_a_retry_has_its_secrets_or_rents_nothing(world, monkeypatch, was_told):
    with monkeypatch.context() as shell:
        shell.setenv("TOKEN", "a-long-secret")
        detach(world, retries=1, secrets=["TOKEN"])
    reclaim_after_a_look(world)
    assert world.watch(secrets={"default": {"TOKEN": "a-long-secret"}} if was_told else {})
    assert runs(world) == ["a-long-secret"] * len(world.machines)
    assert len(world.machines) == 1 + was_told
    assert was_told or "no environment variable TOKEN" in world.manager().job("last").detail


def test_a_retry_uses_the_store_that_its_job_had(world):
    detach(world, settings={"store": world.folder / "theirs"}, retries=1)
    reclaim_after_a_look(world)
    with world.manager(store=world.folder / "another") as other:
        other._parts.handover.hand("default")
    assert world.watch()
    assert (runs(world), list(world.folder.glob("another/*"))) == (["run", "run"], [])


def test_a_detached_sweep_goes_on_with_the_trials_that_are_left(world):
    script = world.script(WORK.replace("secrets.get('TOKEN', 'run')", "arguments[-1]"))
    with world.manager() as manager:
        manager.sweep(script, {"n": [1, 2, 3]}, follow=False, retries=1)
    world.watch(180)
    world.reclaim()
    assert world.watch()
    assert [run for run in runs(world) if run != "3"] == ["1", "2", "2"]
    assert (runs(world)[-1], world.fates) == ("3", ["reclaimed", "released"])


def test_a_detached_cell_with_retries_takes_no_inputs(world):
    with pytest.raises(InvalidRequestError, match="cannot send variables again"):
        detach(world, "cell", retries=1, inputs={"x": 1})
    assert not world.machines
