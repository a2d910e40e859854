import dataclasses
import json
import os
import random
import shutil
import sys
import threading
from concurrent.futures import CancelledError
from contextlib import nullcontext

import pytest

from colab_persist_ext.checkpoints import FolderStore, Repository, SaveOptions, Workspace
from colab_persist_ext.checkpoints.saving import save
from colab_persist_ext.errors import CheckpointError, InvalidRequestError, StoreError
from tests.benchmarks import workload
from tests.checkpoints.faulty_stores import SmallStore, WatchedStore
from tests.checkpoints.trees import KIB, MIB, contents, noise, picture, settle, write


def cost(saved):
    return saved.created, saved.objects_written, saved.bytes_written


def test_the_receipt_counts_what_reached_the_store(site, workspace):
    write(workspace.root, {"a.txt": "abc", "sub/b.bin": noise(5000)})
    write(workspace.state, {"variables.pkl": "state"})
    saved = workspace.save("manual", "before the sweep")
    assert cost(saved) == (True, 2, sum(path.stat().st_size for path in site.objects()))
    checkpoint = saved.checkpoint
    assert (checkpoint.files, checkpoint.size, checkpoint.sequence) == (2, 5003, 1)
    assert json.loads(json.dumps(dataclasses.asdict(checkpoint)))["message"] == "before the sweep"
    assert site.repository().listing().checkpoints == (checkpoint,) == (workspace.head,)


def test_unsaved_content_tells_growth_from_other_writes(workspace):
    write(workspace.root, dict.fromkeys(["log", "model", "touched", "gone", "same"], "one"))
    workspace.save("manual")
    late = {"log": "one two", "model": "two one", "touched": "one", "new": "", "x.partial": "1"}
    write(workspace.root, late)
    (workspace.root / "gone").unlink()
    unsaved = workspace.unsaved()
    assert (unsaved.written, unsaved.appended) == (("model", "new"), {"log": 4})


def test_a_new_process_reads_and_writes_nothing_if_nothing_changed(site, workspace):
    write(workspace.root, {"a.txt": "a", "big.bin": noise(2 * MIB)})
    settle(workspace.root)
    first = workspace.save("timed").checkpoint
    store, events = WatchedStore(site.store_root), []
    again = site.workspace(store=store)
    assert not again.has_changes()
    assert store.operations == []
    saved = again.save("final", listener=events.append)
    assert (cost(saved), saved.checkpoint, store.keys("write")) == ((False, 0, 0), first, [])
    assert max(event.bytes_total for event in events) == 0


def test_a_manual_save_of_unchanged_files_writes_just_a_manifest(workspace):
    write(workspace.root, {"a.txt": "a"})
    workspace.save("timed")
    objects = [workspace.save("manual", text).objects_written for text in ("one", "one", "two")]
    assert objects == [1, 0, 1]
    assert not workspace.save("timed").created


@pytest.mark.parametrize(
    "edit",
    [
        lambda root: (root / "sub/a.txt").write_text("new"),
        lambda root: (root / "sub/a.txt").chmod(0o700),
        lambda root: (root / "sub/a.txt").unlink(),
        lambda root: os.utime(root / "sub/a.txt", (5, 5)),
        lambda root: (root / "sub").rename(root / "moved"),
        lambda root: (root / "empty").mkdir(),
        lambda root: (root / "link").symlink_to("sub"),
        lambda root: write(root.parent / "state", {"jobs.json": "[]"}),
    ],
)
def test_every_kind_of_change_is_noticed(site, workspace, edit):
    write(workspace.root, {"sub/a.txt": "old"})
    settle(workspace.root)
    workspace.save("timed")
    edit(workspace.root)
    assert workspace.has_changes()
    assert workspace.save("timed").created
    assert not workspace.has_changes()
    assert site.picture() == picture(workspace.root)


def test_a_workspace_of_empty_folders_has_nothing_to_lose(workspace):
    (workspace.root / "outputs").mkdir()
    assert (workspace.head, workspace.has_changes()) == (None, False)
    write(workspace.root, {"outputs/a": ""})
    assert workspace.has_changes()


def test_a_training_step_costs_little_more_than_its_new_weights(site, workspace):
    workload.make(workspace.root, scale=0.03)
    first = workspace.save("timed")
    workload.mutate(workspace.root)
    step = workspace.save("timed")
    assert (first.objects_written, step.objects_written) == (2, 2)
    assert first.bytes_written < 0.73 * first.checkpoint.size
    rewritten = (workspace.root / workload.CHECKPOINT).stat().st_size
    assert step.bytes_written < 0.85 * rewritten + 3 * MIB
    assert site.picture() == picture(workspace.root)


def test_packs_fill_to_64_mib(site, workspace):
    write(workspace.root, {"big.bin": noise(70 * MIB)})
    workspace.save("timed")
    assert 64 * MIB <= max(path.stat().st_size for path in site.objects()) <= 68 * MIB
    assert len(site.objects("*.pack")) == 2


def test_copies_and_renames_are_stored_once(workspace):
    write(workspace.root, {"a.bin": noise(2 * MIB), "b.bin": noise(2 * MIB)})
    assert workspace.save("timed").bytes_written < 2 * MIB + 4 * KIB
    (workspace.root / "a.bin").rename(workspace.root / "c.bin")
    assert workspace.save("timed").bytes_written < 4 * KIB


def test_one_edit_among_many_files_rewrites_a_small_part_of_the_list(workspace):
    write(workspace.root, {f"{n // 100}/{n}.txt": str(n) for n in range(4000)})
    first = workspace.save("timed")
    write(workspace.root, {"20/2000.txt": "edited"})
    assert workspace.save("timed").bytes_written < first.bytes_written / 4


def test_a_long_history_leaves_the_newest_checkpoint_in_few_packs(site, workspace):
    for index in range(80):
        write(workspace.root, {f"result-{index}": noise(100, index)})
        workspace.save("timed")
    assert len(json.loads(site.manifest(workspace.head).read_bytes())["packs"]) <= 33
    assert site.picture() == picture(workspace.root)


def test_a_few_live_bytes_do_not_pin_a_large_pack(site, workspace):
    write(workspace.root, {"keep.txt": "keep", "last.pt": noise(5 * MIB)})
    workspace.save("timed")
    (large,) = site.objects("*.pack")
    (workspace.root / "last.pt").unlink()
    workspace.save("timed")
    large.unlink()
    assert contents(site.restore()) == {"keep.txt": b"keep"}


@pytest.mark.parametrize("damage", ["removed", "cut short", "scrambled"])
def test_a_lost_cache_costs_neither_an_upload_nor_a_fork(site, workspace, damage):
    write(workspace.root, {"a.bin": noise(MIB)})
    first = workspace.save("timed").checkpoint
    (baseline,) = (site.folder / "first/cache").iterdir()
    if damage == "removed":
        shutil.rmtree(baseline.parent)
    else:
        header = baseline.read_bytes().splitlines(keepends=True)[0]
        baseline.write_bytes(header if damage == "cut short" else noise(500))
    again = site.workspace()
    assert again.has_changes()
    assert (cost(again.save("timed")), again.head) == ((False, 0, 0), first)


def test_an_oversized_workspace_is_refused_before_it_is_read(site):
    workspace = site.workspace()
    write(workspace.root, {"data/raw/a": "", "models/b": "", "notes.txt": "x"})
    os.truncate(workspace.root / "data/raw/a", 40 << 30)
    os.truncate(workspace.root / "models/b", 11 << 30)
    with pytest.raises(CheckpointError, match=r"50.0 GiB.*data/ \(40.0 GiB\), models/ \(11.0 GiB"):
        workspace.save("final")
    assert site.objects() == set()


def test_a_timed_save_leaves_room_for_the_last(site):
    workspace = site.workspace(store=SmallStore(site.store_root, 350 * KIB))
    for seed in range(2):
        write(workspace.root, {"last.pt": noise(100 * KIB, seed)})
        workspace.save("timed")
    write(workspace.root, {"last.pt": noise(100 * KIB, 2)})
    with pytest.raises(StoreError, match="leave room for a last one"):
        workspace.save("timed")
    workspace.save("final")
    assert site.picture() == picture(workspace.root)


@pytest.mark.parametrize(("mode", "fits"), [("ab", True), ("wb", False)])
def test_room_is_kept_for_files_that_are_rewritten_not_for_logs(site, monkeypatch, mode, fits):
    monkeypatch.setattr(save, "_MIN_RESERVE", KIB)
    workspace = site.workspace(store=SmallStore(site.store_root, 100 * KIB))
    write(workspace.root, {"output": bytes(MIB)})
    workspace.save("timed")
    with (workspace.root / "output").open(mode) as file:
        file.write(b"x" * MIB)
    with nullcontext() if fits else pytest.raises(StoreError, match=r"1\.0 MiB is kept"):
        assert workspace.save("timed").created


def test_progress_counts_up_to_the_real_totals(workspace):
    write(workspace.root, {"a": noise(3 * MIB), "b": "four", "c": ""})
    events = []
    workspace.save("timed", listener=events.append)
    assert {event.stage for event in events} == {"checkpoint"}
    assert dataclasses.astuple(events[-1])[2:] == (3, 3, 3 * MIB + 4, 3 * MIB + 4)
    assert [e.bytes_done for e in events] == sorted(e.bytes_done for e in events)


@pytest.mark.parametrize("low_priority", [False, True])
def test_a_listener_cancels_a_save_and_its_uploads_are_not_wasted(site, small_packs, low_priority):
    workspace = site.workspace(low_priority=low_priority)
    write(workspace.root, {f"{n}.bin": noise(40 * KIB, n) for n in range(10)})
    threads = threading.active_count()

    def cancel(event):
        if event.files_done == 10:
            raise CancelledError

    with pytest.raises(CancelledError):
        workspace.save("timed", listener=cancel)
    assert (site.objects("*.json"), workspace.head) == (set(), None)
    assert threading.active_count() <= threads
    assert site.workspace().save("timed").bytes_written < 400 * KIB
    assert site.picture() == picture(workspace.root)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a priority for each thread")
def test_low_priority_covers_the_threads_of_that_save_only(site):
    def priority():
        return os.getpriority(os.PRIO_PROCESS, threading.get_native_id())

    normal, seen = priority(), []
    store = WatchedStore(site.store_root, lambda *_: seen.append(priority()))
    workspace = site.workspace(store=store)
    for low_priority, expected in ((True, min(normal + 10, 19)), (False, normal)):
        seen.clear()
        write(workspace.root, {"a": random.randbytes(10)})
        workspace.options = SaveOptions(low_priority=low_priority)
        workspace.save("timed")
        assert (set(seen), priority()) == ({expected}, normal)


def test_a_store_and_cache_inside_the_workspace_are_not_saved(tmp_path):
    write(tmp_path, {"a.txt": "a"})
    repository = Repository(FolderStore(tmp_path / "backup"), "demo")
    workspace = Workspace(repository, tmp_path, None, tmp_path / "cache")
    workspace.save("timed")
    saved = workspace.save("timed")
    assert (saved.created, saved.left_out) == (False, ("backup/", "cache/"))


def test_projects_in_one_store_do_not_meet(site, workspace):
    write(workspace.root, {"a": "a"})
    workspace.save("timed")
    assert Repository(FolderStore(site.store_root), "dem").listing().checkpoints == ()


def test_bad_requests_are_named(site, workspace):
    with pytest.raises(InvalidRequestError, match="not a project name"):
        Repository(FolderStore(site.store_root), "../demo")
    with pytest.raises(InvalidRequestError, match="timed, manual or final"):
        workspace.save("hourly")
    with pytest.raises(InvalidRequestError, match="several patterns"):
        SaveOptions(exclude="*.log")
    with pytest.raises(InvalidRequestError, match="bytes"):
        SaveOptions(secrets=("text",))
    workspace.root.rmdir()
    with pytest.raises(InvalidRequestError, match="not a folder"):
        workspace.save("final")
    assert site.objects() == set()
