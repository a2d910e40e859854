"""Kills, lost uploads, damaged objects and full disks."""

import itertools
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from colab_persist_ext.checkpoints.upkeep import compaction
from colab_persist_ext.errors import CheckpointError, StoreError
from tests.checkpoints.conftest import Site
from tests.checkpoints.faulty_stores import DyingStore, Killed, SmallStore, WatchedStore
from tests.checkpoints.trees import KIB, contents, cut_short, flip, noise, picture, write

pytestmark = pytest.mark.usefixtures("small_packs")
DAMAGE = {"missing": Path.unlink, "short": cut_short, "flipped": flip}


def version(number):
    return {"frozen": noise(40 * KIB)} | {n: noise(40 * KIB, f"{n}{number}") for n in "ab"}


def two_versions(site):
    """Saves two versions. Returns the workspace, both checkpoints, and the second's objects."""
    workspace = site.workspace()
    write(workspace.root, version(1))
    old, before = workspace.save("timed").checkpoint, site.objects()
    write(workspace.root, version(2))
    new = workspace.save("timed").checkpoint
    return workspace, old, new, sorted(site.objects() - before)


def assert_next_save_heals(site, workspace):
    workspace.save("final")
    assert site.picture() == picture(workspace.root)
    assert site.repository().listing().heads == (workspace.head.snapshot,)


@pytest.mark.parametrize("share", [0, 0.5, 1])
@pytest.mark.parametrize("first_save", [True, False])
def test_a_kill_at_every_store_operation_of_a_save(tmp_path, first_save, share):
    for at in itertools.count():
        site = Site(tmp_path / str(at))
        if not first_save:
            write(site.workspace().root, version(1))
            site.workspace().save("timed")
        workspace = site.workspace(store=DyingStore(site.store_root, at, share))
        write(workspace.root, version(2))
        try:
            workspace.save("final")
            break
        except Killed:
            pass
        if not first_save or site.repository().listing().checkpoints:
            assert contents(site.restore()) in (version(1), version(2))
        write(workspace.root, {"later": "work"})
        assert_next_save_heals(site, site.workspace())
    assert at >= 6


def test_a_kill_at_every_store_operation_of_a_restore(site):
    two_versions(site)
    for at in itertools.count():
        workspace = site.workspace("second", store=DyingStore(site.store_root, at))
        try:
            workspace.restore()
            break
        except Killed:
            assert (contents(workspace.root.parent), workspace.head) == ({}, None)
    assert at >= 6
    assert contents(workspace.root) == version(2)


def run_save(site, prelude):
    script = f"""
import os, resource, signal, sys
from pathlib import Path
from colab_persist_ext.checkpoints import FolderStore, Repository, Workspace
store, home = map(Path, sys.argv[1:])
guard = None
{prelude}
repository = Repository(FolderStore(store, guard), "demo")
Workspace(repository, home / "root", home / "state", home / "cache").save("final")
"""
    command = [sys.executable, "-c", script, site.store_root, site.folder / "first"]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


def test_a_real_kill_between_the_pack_and_the_manifest(site, workspace):
    write(workspace.root, version(1))
    prelude = "guard = lambda: any(home.rglob('*.journal')) and os.kill(os.getpid(), 9)"
    assert run_save(site, prelude).returncode == -signal.SIGKILL
    assert site.repository().listing().checkpoints == ()
    assert workspace.save("final").objects_written == 1
    assert contents(site.restore()) == version(1)


def test_a_local_disk_that_takes_no_more_is_explained(site):
    workspace, *_ = two_versions(site)
    write(workspace.root, version(3))
    failed = run_save(site, "resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))")
    assert "CheckpointError: Cannot save" in failed.stderr
    assert contents(site.restore()) == version(2)
    assert_next_save_heals(site, workspace)


@pytest.mark.parametrize("room", [0, 50 * KIB, 80 * KIB + 600])
def test_a_full_store_loses_nothing(site, room):
    two_versions(site)
    store = SmallStore(site.store_root, sum(p.stat().st_size for p in site.objects()) + room)
    workspace = site.workspace(store=store)
    write(workspace.root, version(3))
    with pytest.raises(StoreError, match="full"):
        workspace.save("final")
    assert workspace.has_changes()
    assert contents(site.restore()) == version(2)
    store.capacity *= 2
    assert_next_save_heals(site, workspace)


@pytest.mark.parametrize("lose", [Path.unlink, cut_short])
def test_any_subset_of_unflushed_objects_may_be_lost(tmp_path, lose):
    for index, choice in enumerate(itertools.product([False, True], repeat=4)):
        site = Site(tmp_path / str(index))
        workspace, old, new, unflushed = two_versions(site)
        for path, lost in zip(unflushed, choice, strict=True):
            if lost:
                lose(path)
        target = site.new_folder()
        restored = site.repository().restore("latest", target)
        assert restored.checkpoint == (old if any(choice) else new)
        assert contents(target) == version(1 if any(choice) else 2)
        if any(choice) and unflushed[0].exists():
            assert [why[:16] for why in restored.passed_over] == [new.snapshot]
        assert_next_save_heals(site, workspace)


@pytest.mark.parametrize("index", range(4))
def test_a_flipped_bit_is_passed_over_named_and_healed(site, index):
    workspace, old, new, objects = two_versions(site)
    flip(objects[index])
    other = site.workspace("second")
    restored = other.restore()
    assert (restored.checkpoint, contents(other.root)) == (old, version(1))
    assert [why[:16] for why in restored.passed_over] == [new.snapshot]
    with pytest.raises(CheckpointError, match=new.snapshot):
        site.restore(new.snapshot)
    verification = workspace.repository.verify()
    assert (verification.checked, [why[:16] for why in verification.damaged]) == (2, [new.snapshot])
    assert_next_save_heals(site, workspace)


def test_verification_names_the_files_and_reads_shared_packs_once(site):
    _, old, new, _ = two_versions(site)
    (shared,) = (pack for pack in site.objects() if version(1)["frozen"] in pack.read_bytes())
    store, events = WatchedStore(site.store_root), []
    assert site.repository(store).verify(events.append).damaged == ()
    assert sorted(store.keys("read")) == sorted(store.list("demo"))
    assert events[-1].bytes_done == events[-1].bytes_total > 5 * 40 * KIB
    flip(shared)
    why = f"pack {shared.stem} has a wrong SHA-256 at byte 0; damaged: frozen"
    damaged = site.repository().verify().damaged
    assert damaged == (f"{new.snapshot}: {why}", f"{old.snapshot}: {why}")


@pytest.mark.parametrize("damage", DAMAGE)
def test_if_no_checkpoint_is_whole_that_is_an_error_not_an_empty_workspace(site, damage):
    two_versions(site)
    for pack in site.objects("*.pack"):
        DAMAGE[damage](pack)
    other = site.workspace("second")
    with pytest.raises(CheckpointError, match="No checkpoint of project demo is whole"):
        other.restore()
    assert contents(other.root.parent) == {}


def test_a_failed_rollback_leaves_the_workspace_as_it_was(site):
    workspace, old, new, objects = two_versions(site)
    for pack in site.objects("*.pack") - set(objects):
        flip(pack)
    before = picture(workspace.root)
    with pytest.raises(CheckpointError):
        workspace.restore(old.snapshot, replace=True)
    assert (picture(workspace.root), workspace.head) == (before, new)


def test_a_checkpoint_becomes_whole_when_its_last_pack_arrives(site):
    _, old, new, objects = two_versions(site)
    late = objects[-1].rename(site.folder / "in-flight")
    listing = site.repository().listing()
    assert listing.checkpoints == (old,)
    assert listing.passed_over == (f"{new.snapshot}: pack {objects[-1].stem} is missing",)
    late.rename(objects[-1])
    assert site.repository().listing().checkpoints == (new, old)


@pytest.mark.parametrize("failing", ["list", "read"])
def test_a_store_that_fails_is_neither_empty_nor_damaged(site, failing):
    two_versions(site)

    def fail(operation, key):
        if operation == failing:
            raise StoreError("Drive does not answer.")

    before = site.objects()
    workspace = site.workspace("second", store=WatchedStore(site.store_root, fail))
    repository = workspace.repository
    calls = [workspace.restore, repository.listing, repository.verify]
    for call in (*calls, lambda: workspace.save("final"), lambda: repository.prune("latest")):
        with pytest.raises(StoreError, match="does not answer"):
            call()
    assert site.objects() == before


def test_packs_that_vanish_during_a_save_are_stored_again(site):
    two_versions(site)
    doomed = site.objects("*.pack")

    def prune_meanwhile(operation, key):
        if operation == "write":
            for pack in doomed:
                pack.unlink(missing_ok=True)

    workspace = site.workspace(store=WatchedStore(site.store_root, prune_meanwhile))
    write(workspace.root, {"a": "edited"})
    workspace.save("final")
    assert site.picture() == picture(workspace.root)


def test_damage_found_while_compacting_is_repaired_from_the_workspace(site, workspace, monkeypatch):
    write(workspace.root, {"a": noise(4 * KIB)})
    workspace.save("timed")
    flip(site.objects("*.pack").pop())
    monkeypatch.setattr(compaction, "_MAX_SMALL_PACKS", 0)
    write(workspace.root, {"b": "b"})
    assert_next_save_heals(site, workspace)


def test_a_store_that_was_emptied_is_filled_again(site):
    workspace, *_ = two_versions(site)
    shutil.rmtree(site.store_root)
    assert_next_save_heals(site, workspace)


def test_files_of_other_programs_in_the_store_are_ignored(site):
    _, old, new, objects = two_versions(site)
    copy = shutil.copy(objects[0], objects[0].with_stem(f"{objects[0].stem} (1)"))
    write(site.store_root, {"demo/packs/desktop.ini": "", "demo/.DS_Store": ""})
    assert site.repository().listing().checkpoints == (new, old)
    assert site.repository().prune(new.snapshot, now=new.created_at + 1e6).bytes == 0
    assert copy.exists()
