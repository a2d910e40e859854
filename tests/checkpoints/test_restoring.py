import dataclasses
import os
from pathlib import Path

import pytest

from colab_persist_ext.checkpoints.format import tree
from colab_persist_ext.checkpoints.restoring.extract import refuse_names_invalid_on_windows
from colab_persist_ext.errors import CheckpointError, InvalidRequestError
from colab_persist_ext.events import Notice
from tests.checkpoints.faulty_stores import WatchedStore
from tests.checkpoints.trees import MIB, contents, noise, picture, write

ODD_NAMES = ["a b", "new\nline", "é", "e\u0301", "日本語", os.fsdecode(b"\xff\xfe"), "a\\b", "..."]


def save(workspace, files, kind="timed"):
    write(workspace.root, files)
    return workspace.save(kind).checkpoint


def test_everything_comes_back_as_it_was(site, workspace):
    root = workspace.root
    write(root, {name: name.encode(errors="surrogateescape") for name in ODD_NAMES})
    write(root, {"x" * 255: "", "locked/run.sh": "#!/bin/sh", "zeros": bytes(9 * MIB)})
    (root / "empty/nested").mkdir(parents=True)
    for name, target in {
        "in": "locked",
        "out": "/etc",
        "dangling": "../no",
        "self": "self",
    }.items():
        (root / name).symlink_to(target)
    os.utime(root / "a b", ns=(0, -123_456_789))
    (root / "locked/run.sh").chmod(0o511)
    (root / "locked").chmod(0o555)
    (root / "empty").chmod(0o1777)
    workspace.save("timed")
    assert site.picture() == picture(root)


def test_a_file_with_more_chunks_than_one_row_holds(site, workspace, monkeypatch):
    monkeypatch.setattr(tree, "_CHUNKS_PER_ROW", 2)
    save(workspace, {"a": "before", "big": noise(7 * MIB), "c": "after"})
    assert site.picture() == picture(workspace.root)


def test_a_restore_seeds_the_next_save(site, workspace):
    write(workspace.state, {"vars/.env.pkl": "no rule applies here"})
    first = save(workspace, {"a.bin": noise(2 * MIB), "b": ""})
    restored = site.workspace("second").restore()
    second, events = site.workspace("second"), []
    assert (restored.checkpoint, restored.passed_over, second.head) == (first, (), first)
    assert picture(second.state) == picture(workspace.state)
    assert not second.has_changes()
    assert not second.save("timed", listener=events.append).created
    assert max(event.files_total for event in events) == 0
    assert save(second, {"b": "edited"}).parent == first.snapshot


def test_one_state_file_can_be_read_alone(site, workspace):
    write(workspace.state, {"jobs/1.json": "{}", "empty": ""})
    snapshot = save(workspace, {"a": "a"}).snapshot
    names = ("jobs/1.json", "empty", "jobs", "a")
    found = [site.repository().read_state(snapshot, name) for name in names]
    assert found == [b"{}", b"", None, None]
    assert contents(site.restore()) == {"a": b"a"}


def test_small_files_are_fetched_in_ranges_not_one_by_one(site, workspace):
    save(workspace, {f"{n}.txt": f"file {n}" for n in range(500)})
    store, events = WatchedStore(site.store_root), []
    site.repository(store).restore("latest", site.new_folder(), events.append)
    assert len(store.keys("read")) == 3  # The manifest, the file list, the files.
    size = workspace.head.size
    assert dataclasses.astuple(events[-1]) == ("restore", "Restoring", 500, 500, size, size)


def test_a_new_project_has_nothing_to_restore(site, workspace):
    assert workspace.restore() is None
    with pytest.raises(InvalidRequestError, match="no checkpoints"):
        workspace.restore("abc")
    with pytest.raises(InvalidRequestError, match="no checkpoints"):
        site.restore()


def test_an_id_can_be_shortened_while_it_is_unique(site, workspace):
    ids = [save(workspace, {"a": str(n)}).snapshot for n in range(17)]
    assert contents(site.restore(f" {ids[3][:10].upper()}\n")) == {"a": b"3"}
    initials = [snapshot[0] for snapshot in ids]
    with pytest.raises(InvalidRequestError, match="several checkpoints"):
        site.restore(max(initials, key=initials.count))
    for unknown in ("nope", ""):
        with pytest.raises(InvalidRequestError, match=f"no checkpoint.*{ids[-1]}"):
            site.restore(unknown)


def test_a_restore_never_overwrites(site, workspace):
    save(workspace, {"a": "saved"})
    other = site.workspace("second")
    write(other.root, {"deep/.env": "mine"})
    with pytest.raises(InvalidRequestError, match="never overwrites"):
        other.restore()
    for target in (other.root, other.root / "deep/.env"):
        with pytest.raises(InvalidRequestError, match="never overwrites"):
            site.repository().restore("latest", target)
    assert contents(other.root) == {"deep/.env": b"mine"}


def test_a_file_that_appears_during_the_restore_is_not_overwritten(site, workspace):
    save(workspace, {"a": "saved"})
    target = site.folder / "out/target"
    with pytest.raises(InvalidRequestError, match="never overwrites"):
        site.repository().restore("latest", target, lambda _: write(target, {"a": "mine"}))
    assert contents(target.parent) == {"target/a": b"mine"}


def test_the_target_appears_only_when_it_is_complete(site, workspace):
    save(workspace, {"a": noise(MIB), "b": "b"})
    target, seen = site.folder / "out/target", []
    write(target.parent, {".target.restoring-killed/new/a": "left by a killed restore"})
    site.repository().restore("latest", target, lambda _: seen.append(target.exists()))
    assert set(seen) == {False}
    assert os.listdir(target.parent) == ["target"]


def test_the_current_folder_and_empty_folders_will_do(site, workspace, monkeypatch):
    save(workspace, {"sub/a": "a"})
    (site.folder / "here/outputs/deep").mkdir(parents=True)
    monkeypatch.chdir(site.folder / "here")
    site.repository().restore("latest", Path())
    assert picture(Path()) == picture(workspace.root)


def test_after_a_rollback_the_next_save_is_the_newest_and_no_fork(site, workspace):
    old = save(workspace, {"a": "old"})
    new = save(workspace, {"a": "new", "b": "b"})
    workspace.restore(old.snapshot, replace=True)
    workspace = site.workspace()
    assert (workspace.head, workspace.has_changes()) == (old, True)
    saved = workspace.save("timed")
    assert (saved.objects_written, saved.checkpoint.parent) == (1, new.snapshot)
    assert not workspace.has_changes()
    assert site.repository().listing().heads == (saved.checkpoint.snapshot,)
    assert contents(site.restore()) == {"a": b"old"}


def test_a_rollback_keeps_what_no_checkpoint_holds(site):
    workspace = site.workspace(secrets=(b"hunter2",))
    old = save(workspace, {"a": "old"})
    unsaved = {".env": b"KEY=1", "new/id_rsa": b"key", "config.py": b"hunter2"}
    save(workspace, {"a": "new", "b": "b", **unsaved})
    workspace.restore(old.snapshot, replace=True)
    assert contents(workspace.root) == {"a": b"old", **unsaved}
    assert sorted(os.listdir(workspace.root.parent)) == ["cache", "root", "state"]


def test_a_rollback_sets_aside_an_unsaved_file_that_is_in_the_way(site, workspace):
    old = save(workspace, {"data/a": "old"})
    workspace, events = site.workspace(exclude=("data/",)), []
    save(workspace, {"data/a": "never saved"})
    workspace.restore(old.snapshot, replace=True, listener=events.append)
    (kept,) = workspace.root.parent.glob("root.replaced-*")
    assert (contents(workspace.root), contents(kept)) == (
        {"data/a": b"old"},
        {"data/a": b"never saved"},
    )
    assert isinstance(events[-1], Notice)
    assert str(kept) in events[-1].text


@pytest.mark.parametrize("name", ["a\\..\\b", "C:evil", "a/NUL", "con.txt", "dot./a", "what?"])
def test_names_that_windows_would_misread_are_recognised(name):
    refuse_names_invalid_on_windows(dict.fromkeys(["console.txt", ".git/a b", "nullable"]))
    with pytest.raises(CheckpointError, match="Windows cannot hold"):
        refuse_names_invalid_on_windows({name: None})
