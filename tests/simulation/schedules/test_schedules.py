"""A few schedules, and proof that their referee can fail."""

import pytest

from colab_persist_ext import SessionManager
from colab_persist_ext.base.masking import Secrets
from colab_persist_ext.checkpoints import Exclusions
from colab_persist_ext.manager import receipts
from colab_persist_ext.manager.jobs import endings
from colab_persist_ext.manager.ledger.rows import JobRow
from colab_persist_ext.manager.lifecycle.machines import Machines
from colab_persist_ext.manager.lookout import Lookout
from colab_persist_ext.providers.hardware import Hardware
from colab_persist_ext.vm.supervisor.saving.saver import Saver
from colab_persist_ext.vm.supervisor.watchdog import Watchdog
from tests.simulation.schedules.player import play


def preceded_by(extra, owner, name):
    real = getattr(owner, name)

    def both(*arguments, **options):
        extra(real, *arguments, **options)
        return real(*arguments, **options)

    return owner, name, both


def allocate_off_the_books(real, machines, name, hardware, *_):
    machines.provider.release(machines.provider.allocate("unrecorded", hardware, 1).endpoint)


def release_all(real, machines, *_):
    for machine in machines.provider.machines():
        machines.provider.release(machine.endpoint)


BREAKS = {
    1: (Saver, "_save_durably", lambda *_, **__: ()),
    2: preceded_by(allocate_off_the_books, Machines, "allocate"),
    3: (Machines, "_prove_gone", lambda *_: True),
    4: preceded_by(release_all, Machines, "release"),
    5: (Hardware, "satisfies", lambda *_: True),
    6: preceded_by(lambda real, manager, *_, **__: manager.start(), SessionManager, "run_cell"),
    7: preceded_by(lambda real, *what, **how: real(*what, **how), SessionManager, "run_cell"),
    8: (Exclusions, "excludes", lambda self, path, is_folder=False: path.endswith(".done")),
    9: (Secrets, "add", lambda *_: None),
    10: (receipts, "skipped", lambda *_: ()),
    11: (Watchdog, "_act", lambda self: None),
}
# For each, the first seed that shows it.
SEEDS = dict.fromkeys(BREAKS, 0) | {1: 2, 5: 2, 6: 11, 7: 1, 8: 2, 10: 4}


@pytest.mark.parametrize("seed", range(20))
def test_the_promises_hold(seed, tmp_path):
    assert play(seed, tmp_path)[1]["steps"] == 8


@pytest.mark.parametrize("seed", range(20, 26))
def test_the_promises_hold_with_a_bucket(seed, tmp_path, bucket):
    assert play(seed, tmp_path, bucket)[1]["steps"] == 8
    assert not (tmp_path / "store").exists()


def test_a_seed_replays_its_schedule(tmp_path):
    assert play(7, tmp_path / "first")[0] == play(7, tmp_path / "again")[0]


@pytest.mark.parametrize("promise", BREAKS)
def test_the_referee_catches_each_promise_being_broken(promise, tmp_path, monkeypatch):
    monkeypatch.setattr(*BREAKS[promise])
    with pytest.raises(AssertionError, match=rf"^{promise}: "):
        play(SEEDS[promise], tmp_path)


@pytest.mark.parametrize("seed", range(8))
def test_the_promises_hold_with_the_watcher(seed, tmp_path):
    assert play(seed, tmp_path, is_watched=True)[1]["steps"] == 8


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ((Lookout, "_retry", lambda *_: None), "awaits a retry|never ends"),
        ((JobRow, "may_be_reclaimed", property(lambda row: not row.is_active)), "7: "),
    ],
)
def test_the_referee_catches_a_watcher_that_retries_too_little_or_too_much(
    fault, complaint, tmp_path, monkeypatch
):
    monkeypatch.setattr(*fault)
    monkeypatch.setattr(endings, "_is_final", lambda *_, **__: False)
    with pytest.raises(AssertionError, match=complaint):  # noqa: PT012
        for seed in range(8):
            play(seed, tmp_path / str(seed), is_watched=True)
