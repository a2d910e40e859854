"""Listing, copying and removing projects, in a folder and on the mount."""

import io
import sys
from functools import partial

import pytest

from colab_persist_ext import InvalidRequestError, NoRuntimeError, RuntimeBusyError, StoreError
from colab_persist_ext.checkpoints import FolderStore, Repository, Workspace
from colab_persist_ext.checkpoints.upkeep import whole_projects
from colab_persist_ext.events import ignore
from tests.support.sites import printed

pytestmark = pytest.mark.slow


def test_a_copy_has_the_session_and_a_removal_says_where_the_room_went(site, events):
    manager = site.manager()
    manager.run_cell("n = 1; open('a', 'w').write('first')", project="a", hardware="T4")
    (first,) = manager.save()
    manager.run_cell("n = 2", project="a")
    manager.save()
    made = manager.copy_project("a", "b", at=first.snapshot[:6])
    assert made.durability == first.durability
    manager.copy_project("a", "c")
    assert printed(manager, "print(n, open('a').read())", project="b") == "1 first\n"
    with pytest.raises(InvalidRequestError, match="'c' exists"):
        manager.copy_project("a", "c")
    with pytest.raises(RuntimeBusyError, match="in use on runtime"):
        manager.remove_project("a")

    listed = {each.name: each for each in manager.projects().projects}
    assert (str(listed["a"].hardware), listed["a"].runtime, listed["c"].runtime) == (
        "T4",
        "default",
        None,
    )
    assert (listed["a"].checkpoints >= 2, listed["c"].checkpoints) == (True, 1)
    gone = manager.remove_project("c", listener=events)
    assert (gone.freed, gone.binned)[bool(site.colab)] == listed["c"].size > 0
    assert ("Drive's bin" in events.told) == bool(site.colab)

    manager.stop()
    after = manager.projects()
    assert ({each.name for each in after.projects}, after.last_known) == (
        {"a", "b"},
        bool(site.colab),
    )
    if site.colab:
        with pytest.raises(NoRuntimeError, match="start a cheap one"):
            manager.remove_project("a")
    assert site.machines() == []


class Failing(FolderStore):
    """It fails for good at one of its changes, and a write then leaves half an object."""

    def __init__(self, root, changes):
        super().__init__(root)
        self.left = changes

    def write(self, key, source):
        self.left -= 1
        super().write(
            key, source if self.left >= 0 or "manifests" in key else io.BytesIO(source.read(9))
        )
        if self.left < 0:
            raise StoreError("cut off")

    def delete(self, key):
        self.left -= 1
        if self.left < 0:
            raise StoreError("cut off")
        super().delete(key)


@pytest.mark.parametrize("changes", range(3))
def test_an_interrupted_copy_or_removal_harms_nothing_and_can_be_repeated(tmp_path, changes):
    store = FolderStore(tmp_path / "store")
    (root := tmp_path / "files").mkdir()
    workspace = Workspace(Repository(store, "a"), root, None, tmp_path / "cache")
    for name in "xyz":
        (root / name).write_text(name * 10_000)
        workspace.save("manual")

    def copy(store):
        one = partial(whole_projects.copy_object, store)
        source, target = Repository(store, "a"), Repository(store, "b")
        return whole_projects.copy_project(source, "latest", target, one, ignore)

    with pytest.raises(StoreError):
        copy(Failing(store.root, changes))
    assert Repository(store, "b").listing().checkpoints == ()
    copy(store)
    with pytest.raises(StoreError):
        whole_projects.remove_project(Repository(Failing(store.root, changes), "a"), ignore)
    left = Repository(store, "a").verify()
    assert (left.checked, left.damaged) == (3 - changes, ())
    whole_projects.remove_project(Repository(store, "a"), ignore)
    assert store.list("a") == {}
    Repository(store, "b").restore("latest", tmp_path / "out")
    assert [(tmp_path / "out" / name).read_text()[0] for name in "xyz"] == list("xyz")


def test_removing_asks_first(command, local, tmp_path, monkeypatch):
    (tmp_path / "files").mkdir()
    local.manager().save_folder(tmp_path / "files", local.home / "store", project="a")
    assert "Add --yes" in command(local, "projects remove a").err
    for answer, left in (("\n", ["a"]), ("Y\n", [])):
        typed = io.StringIO(answer)
        typed.isatty = lambda: True
        monkeypatch.setattr(sys, "stdin", typed)
        assert "Delete every checkpoint of 'a'?" in command(local, "projects remove a").err
        assert [each["name"] for each in command(local, "projects --json").json["projects"]] == left
    assert "no project 'a'" in command(local, "projects remove a --yes").err
    assert command(local, "projects --provider local remove a").code == 2
