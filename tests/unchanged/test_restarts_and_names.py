"""Which session a notebook finds: after a restart, beside a namesake, and under a new name."""

import re
import shutil
import signal

import nbformat
import pytest

from colab_persist_ext.manager.results import Caller
from tests.support.notebook import open_notebook

GO_IN = "import os; os.makedirs('work', exist_ok=True)\n%cd work"
WHERE = "import os; print(os.path.basename(os.getcwd()), 'model' in dir())"


@pytest.mark.slow
def test_a_restart_under_colab_auto_starts_afresh_and_can_be_undone(local, here):
    with open_notebook(local, here) as notebook:
        notebook.check(f"%colab_auto\nmodel = 1\n{GO_IN}")
        notebook.restart()
        notebook.check("%load_ext colab_persist_ext")
        notebook.restart()  # The first is still owed.
        notebook.check("%load_ext colab_persist_ext\n%colab_auto")
        told = notebook.check(WHERE).text
        assert told.endswith("content False\n")
        assert "has kept" not in told
        notebook.check(re.search(r"%colab_restore .*--replace", told)[0])
        assert notebook.check(WHERE).text.endswith("work True\n")


def test_a_kernel_that_is_only_killed_keeps_its_session_and_says_so(local, here):
    """VS Code's Restart does that."""
    with open_notebook(local, here) as notebook:
        assert "has kept" not in notebook.check(f"%colab_auto\nmodel = 1\n{GO_IN}").text
        notebook.kernel.signal_kernel(signal.SIGTERM)
    with open_notebook(local, here) as notebook:
        told = notebook.check(f"%colab_auto\n{WHERE}").text
        assert "has kept its variables and directory" in told
        assert told.endswith("work True\n")
        assert notebook.check(WHERE).text == "work True\n"
        notebook.check(re.search(r"%colab_restart.*--fresh", told)[0])
        assert notebook.check(WHERE).text == "content False\n"


def write(path, has_ids=True):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("x = 1")])
    if not has_ids:
        notebook.nbformat_minor = 4
        del notebook.cells[0]["id"]
    path.parent.mkdir(exist_ok=True)
    nbformat.write(notebook, path)
    return path


@pytest.fixture
def project_of(world, events):
    """Each call is a new kernel's."""
    return lambda path, **options: world.manager().project_for(path, listener=events, **options)


def test_namesakes_get_projects_of_their_own_and_keep_them(project_of, tmp_path):
    paths = [write(tmp_path / folder / "Untitled.ipynb") for folder in ("a", "b")]
    paths.append(write(tmp_path / "a" / "b" / "Untitled.ipynb"))
    assert list(map(project_of, paths)) == ["Untitled", "b-Untitled", "b-Untitled-2"]
    paths[0].unlink()
    assert list(map(project_of, paths[1:])) == ["b-Untitled", "b-Untitled-2"]
    assert project_of(write(tmp_path / "c" / "Untitled.ipynb")) == "c-Untitled"


def test_the_projects_of_an_earlier_release_keep_their_names(world, project_of, tmp_path):
    old, other = write(tmp_path / "a" / "train.ipynb"), write(tmp_path / "b" / "train.ipynb")
    (tmp_path / "link").symlink_to(old.parent)
    world.manager().run_cell("", project="train", caller=Caller(tmp_path / "link", old.name))
    assert (project_of(other), project_of(old)) == ("b-train", "train")


@pytest.mark.parametrize("first", ["renamed", "new"])
def test_a_renamed_notebook_keeps_its_project_from_the_next_untitled(
    world, project_of, tmp_path, events, first
):
    untitled = write(tmp_path / "a" / "Untitled.ipynb")
    world.manager().run_cell("", project=project_of(untitled), caller=Caller(*parts(untitled)))
    renamed = untitled.rename(untitled.with_name("train.ipynb"))
    write(untitled)
    order = [renamed, untitled] if first == "renamed" else [untitled, renamed]
    assert dict(zip(order, map(project_of, order), strict=True)) == {
        renamed: "Untitled",
        untitled: "a-Untitled",
    }
    world.manager().run_cell(
        "", project="Untitled", caller=Caller(*parts(renamed)), listener=events
    )
    assert events.told == f"This notebook was {untitled}, and keeps its project 'Untitled'."


def parts(path):
    return path.parent, path.name


def test_an_unsaved_notebook_is_known_by_its_running_cell(project_of, tmp_path):
    saved = write(tmp_path / "a" / "train.ipynb")
    cell_id = nbformat.read(saved, 4).cells[0].id
    assert project_of(saved.with_name("Untitled.ipynb"), cell_id=cell_id) == "Untitled"
    assert project_of(saved) == "Untitled"


def test_a_copy_is_new_and_a_moved_folder_is_not(project_of, tmp_path):
    original = write(tmp_path / "a" / "train.ipynb")
    plain = write(tmp_path / "a" / "plain.ipynb", has_ids=False)
    assert (project_of(original), project_of(plain)) == ("train", "plain")
    assert project_of(shutil.copy(original, original.with_name("copy.ipynb"))) == "copy"
    moved = original.parent.rename(tmp_path / "b")
    names = ["plain", "copy", "train"]
    assert [project_of(moved / f"{name}.ipynb") for name in names] == names


def test_a_renamed_notebook_without_cell_ids_is_told_where_its_work_is(
    project_of, tmp_path, events
):
    old = write(tmp_path / "a" / "old.ipynb", has_ids=False)
    assert (project_of(old), project_of(old.rename(old.with_name("new.ipynb")))) == ("old", "new")
    assert "old.ipynb has left this folder. Its work is in project 'old'." in events.told
