"""Retention by room, and what a save says that it rewrote."""

import pytest

from colab_persist_ext.checkpoints import Headroom
from colab_persist_ext.checkpoints.upkeep import retention
from colab_persist_ext.errors import StoreError
from colab_persist_ext.stores.folder import FolderStorage
from colab_persist_ext.stores.history import list_history
from tests.checkpoints.conftest import HOUR, MINUTE, listed
from tests.checkpoints.faulty_stores import SmallStore
from tests.checkpoints.trees import KIB, cut_short, noise, picture, write

ALL = 1 << 60


def ids(checkpoints):
    return [checkpoint.snapshot for checkpoint in checkpoints]


def test_manual_ones_the_newest_two_and_the_newest_confirmed_are_never_given_up(
    site, workspace, save, clock
):
    manual, _, confirmed = save(workspace, kind="manual"), save(workspace), save(workspace)
    pending = [save(workspace) for _ in range(5)]
    clock.now += 2 * HOUR
    site.repository().make_room(ALL, ids(pending))
    assert listed(site) == [manual, confirmed, *pending[-2:]]
    assert site.repository().verify().damaged == ()


def test_with_none_confirmed_the_oldest_stays(site, workspace, save, clock):
    pending = [save(workspace) for _ in range(5)]
    clock.now += 2 * HOUR
    site.repository().make_room(ALL, ids(pending))
    assert listed(site) == [pending[0], *pending[-2:]]


def test_a_pending_one_stays_until_a_successor_has_had_time_to_arrive(
    site, workspace, save, monkeypatch
):
    confirmed, pending = save(workspace), [save(workspace, 25 * MINUTE) for _ in range(6)]
    with monkeypatch.context() as patch:  # Packs that would take days to upload.
        patch.setattr(retention, "_UPLOAD_BYTES_PER_SECOND", 0.001)
        assert site.repository().make_room(ALL, ids(pending)).checkpoints == 0
    site.repository().make_room(ALL, ids(pending))
    assert listed(site) == [confirmed, *pending[2:]]


def test_those_that_age_would_not_keep_go_first_and_then_only_as_many_as_needed(
    site, workspace, save
):
    hourly = [save(workspace, HOUR) for _ in range(3)]
    recent = [save(workspace, HOUR if n == 0 else MINUTE) for n in range(14)]
    site.repository().make_room(1)
    assert listed(site) == hourly + recent[-10:]
    site.repository().make_room(1)
    assert listed(site) == hourly[1:] + recent[-10:]


def test_the_tip_of_another_computer_stays(site, workspace, save):
    save(workspace)
    other = site.workspace("second")
    other.restore()
    tip, ours = save(other), [save(workspace) for _ in range(4)]
    site.repository().make_room(ALL)
    assert listed(site) == [tip, *ours[-2:]]


def test_damaged_ones_do_not_count_as_the_newest_two(site, workspace, save):
    sound = [save(workspace) for _ in range(3)]
    packs = site.objects("*.pack")
    damaged = [save(workspace) for _ in range(2)]
    for pack in site.objects("*.pack") - packs:
        pack.write_bytes(bytes(pack.stat().st_size))
    (repository := site.repository()).verify()
    repository.make_room(ALL)
    assert listed(site) == sound[1:] + damaged


def test_nothing_is_given_up_while_an_unreadable_manifest_protects_every_pack(
    site, workspace, save
):
    cut_short(site.manifest([save(workspace) for _ in range(6)][-1]))
    assert site.repository().make_room(ALL).checkpoints == 0


@pytest.mark.parametrize(("capacity", "left"), [(2000 * KIB, 6), (650 * KIB, 3)])
def test_a_prune_on_request_goes_by_room_too(site, workspace, capacity, left):
    for seed in range(6):
        write(workspace.root, {"last.pt": noise(100 * KIB, seed)})
        workspace.save("final")
    repository = site.repository(SmallStore(site.store_root, capacity))
    history = list_history(repository, FolderStorage.stamp, prune=True)
    assert (len(history.checkpoints), history.pruned.checkpoints) == (left, 6 - left)


def test_a_save_has_room_made_as_it_goes(site, small_packs):
    workspace = site.workspace(store=SmallStore(site.store_root, 350 * KIB))
    headroom = Headroom(make=lambda needed: workspace.repository.make_room(needed).bytes)
    for seed in range(6):
        write(workspace.root, {"last.pt": noise(100 * KIB, seed)})
        workspace.save("final", headroom=headroom)
    assert site.picture() == picture(workspace.root)


def test_a_timed_save_that_will_not_fit_writes_nothing(site, small_packs):
    workspace = site.workspace(store=SmallStore(site.store_root, 200 * KIB))
    write(workspace.state, {f"value-{n}": noise(40 * KIB, n) for n in range(3)})
    with pytest.raises(StoreError, match=r"120\.0 KiB is kept"):
        workspace.save("timed", headroom=Headroom(reserve=120 * KIB, usual=120 * KIB))
    assert site.objects() == set()


def test_only_what_replaces_something_counts_as_rewritten(workspace):
    def rewritten(gone=None, **files):
        if gone:
            (workspace.state / gone).unlink()
        write(workspace.state, files)
        return round(workspace.save("timed").bytes_rewritten / (100 * KIB))

    assert rewritten(frozen=noise(500 * KIB, 0), first=noise(100 * KIB, 1)) == 0
    assert rewritten(added=noise(300 * KIB, 2)) == 0
    assert rewritten("first", second=noise(100 * KIB, 3), more=noise(200 * KIB, 4)) == 1
    assert rewritten(added=noise(300 * KIB, 5)) == 3
    assert rewritten("frozen", renamed=noise(500 * KIB, 0)) == 0
    assert rewritten("renamed") == 0
