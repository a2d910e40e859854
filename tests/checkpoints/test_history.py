"""Order, forks and retention."""

import itertools
import shutil

import pytest

from colab_persist_ext.errors import CheckpointError
from tests.checkpoints.conftest import DAY, HOUR, MINUTE, Site, listed
from tests.checkpoints.faulty_stores import DyingStore, Killed, WatchedStore
from tests.checkpoints.trees import contents, cut_short


def test_order_comes_from_sequence_not_from_clocks(site, workspace, save):
    saved = [save(workspace, after=-DAY) for _ in range(3)]
    assert listed(site) == saved
    assert [checkpoint.parent for checkpoint in saved[1:]] == [c.snapshot for c in saved[:2]]


def test_two_writers_fork_and_a_restore_by_id_joins_them(site, workspace, save):
    save(workspace)
    other = site.workspace("second")
    other.restore()
    ours, theirs = save(workspace), save(other)
    assert site.repository().listing().heads == (theirs.snapshot, ours.snapshot)
    third = site.workspace("third")
    third.restore()
    assert site.repository().listing().heads[1:] == (ours.snapshot,)
    third.restore(ours.snapshot, replace=True)
    joined = third.save("timed").checkpoint
    assert site.repository().listing().heads == (joined.snapshot,)


def test_a_folder_that_was_never_restored_starts_a_history_of_its_own(site, workspace, save):
    ours, theirs = save(workspace), save(site.workspace("second"))
    assert theirs.parent is None
    assert site.repository().listing().heads == (theirs.snapshot, ours.snapshot)


def test_retention_keeps_recent_hourly_and_daily_checkpoints(site, workspace, save, clock):
    days = [[save(workspace, 0), save(workspace, 0), save(workspace, DAY)][1] for _ in range(9)]
    hours = [[save(workspace, HOUR), save(workspace, 0)][1] for _ in range(14)]
    recent = [save(workspace, HOUR if n == 0 else MINUTE) for n in range(15)]
    before = sum(path.stat().st_size for path in site.objects())
    pruned = site.repository().prune(recent[-1].snapshot, now=clock.now + 2 * HOUR)
    assert listed(site) == days[-6:] + hours[-11:] + recent[-10:]
    assert pruned.checkpoints == 70 - 27
    assert pruned.bytes == before - sum(path.stat().st_size for path in site.objects())
    assert len(site.objects("*.pack")) == 27
    assert site.repository().verify().damaged == ()
    assert site.repository().listing().heads == (recent[-1].snapshot,)


def test_manual_named_and_tip_checkpoints_are_kept(site, workspace, save, clock):
    manual, final = save(workspace, kind="manual"), save(workspace, kind="final")
    other = site.workspace("second")
    other.restore()
    tip, named = save(other), save(workspace)
    recent = [save(workspace) for _ in range(12)]
    site.repository().prune(recent[-1].snapshot, [named.snapshot], clock.now + 365 * DAY)
    assert listed(site) == [manual, tip, named, *recent[2:]]
    assert final not in listed(site)


def test_nothing_at_or_after_the_anchor_goes(site, workspace, save, clock):
    saved = [save(workspace) for _ in range(16)]
    site.repository().prune(saved[2].snapshot, now=clock.now + 2 * DAY)
    assert listed(site) == saved[2:]


def test_a_checkpoint_stays_for_an_hour_after_the_next_was_made(site, workspace, save):
    saved = [save(workspace) for _ in range(16)]
    prune = site.repository().prune
    assert prune(saved[-1].snapshot, now=saved[1].created_at + HOUR - 1).bytes == 0
    assert prune(saved[-1].snapshot, now=saved[1].created_at + HOUR).checkpoints == 1


def test_an_anchor_that_is_not_whole_allows_nothing(site, workspace, save, clock):
    saved = [save(workspace) for _ in range(12)]
    cut_short(site.manifest(saved[-1]))
    before = site.objects()
    with pytest.raises(CheckpointError, match="cut short"):
        site.repository().prune(saved[-1].snapshot, now=clock.now + DAY)
    assert site.objects() == before


def test_packs_without_a_manifest_are_left_for_a_day(site, workspace, save, clock):
    anchor, before = save(workspace), site.objects()
    site.manifest(save(site.workspace("second"))).unlink()
    site.repository().prune(anchor.snapshot, now=clock.now + DAY - MINUTE)
    assert len(site.objects() - before) == 1
    site.repository().prune(anchor.snapshot, now=clock.now + DAY + MINUTE)
    assert site.objects() == before


def test_an_unreadable_manifest_protects_all_packs_until_it_is_abandoned(
    site, workspace, save, clock
):
    saved = [save(workspace) for _ in range(14)]
    cut_short(site.manifest(saved[-2]))
    site.repository().prune(saved[-1].snapshot, now=clock.now + 2 * HOUR)
    assert (len(site.objects("*.json")), len(site.objects("*.pack"))) == (11, 14)
    site.repository().prune(saved[-1].snapshot, now=clock.now + 2 * DAY)
    assert (len(site.objects("*.json")), len(site.objects("*.pack"))) == (10, 10)
    assert site.repository().listing().passed_over == ()


def test_a_checkpoint_that_arrives_during_a_prune_keeps_its_packs(site, workspace, save, clock):
    save(workspace)
    other = site.workspace("second")
    other.restore()
    expected = contents(other.root)
    anchor = [save(workspace) for _ in range(11)][-1]

    def save_meanwhile(operation, key):
        if operation == "delete":
            other.save("manual")

    store = WatchedStore(site.store_root, save_meanwhile)
    assert site.repository(store).prune(anchor.snapshot, now=clock.now + DAY).checkpoints == 2
    assert contents(site.restore()) == expected


def test_a_kill_at_every_store_operation_of_a_prune(site, workspace, save, clock):
    saved = [save(workspace) for _ in range(13)]
    for at in itertools.count():
        copy = Site(site.folder / str(at))
        shutil.copytree(site.store_root, copy.store_root)
        try:
            dying = copy.repository(DyingStore(copy.store_root, at))
            dying.prune(saved[-1].snapshot, now=clock.now + 2 * HOUR)
            break
        except Killed:
            assert copy.repository().verify().damaged == ()
        copy.repository().prune(saved[-1].snapshot, now=clock.now + 2 * DAY)
        assert (listed(copy), len(copy.objects())) == (saved[3:], 20)
    assert at > 20
