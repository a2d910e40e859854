"""No route sends `home` or a sign-in off this computer."""

import os

import pytest

from colab_persist_ext import InvalidRequestError, SessionManager
from colab_persist_ext.cli import main
from tests.mcp_server.agent import serve
from tests.support.sites import Site

HARMLESS = {"job.py", "notes/a.txt"}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A project that holds `home` and two sign-ins, and each kind of link to them."""
    root = tmp_path / "project"
    for name in (*HARMLESS, "my [home]/ledger-copy", "my [home]/jobs/x.py", "mine.json", "adc"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("pass")
    os.link(root / "mine.json", root / "notes" / "hard")
    os.link(root / "my [home]" / "ledger-copy", root / "notes" / "harder")
    (tmp_path / "link").symlink_to(root / "my [home]" / "jobs")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(root / "adc"))
    monkeypatch.setenv("COLAB_PERSIST_CREDENTIALS", str(root / "mine.json"))
    monkeypatch.setenv("COLAB_PERSIST_HOME", str(root / "my [home]"))
    monkeypatch.chdir(root)
    return root


@pytest.fixture
def inner(folder):
    with Site(folder / "my [home]") as site:
        yield site


def files_in(root):
    return {path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "path", ["my [home]", "my [home]/jobs/x.py", "../link/x.py", "mine.json", "adc", "notes/hard"]
)
def test_a_private_path_is_refused_before_anything_starts(inner, path):
    manager = inner.manager()
    is_folder = os.path.isdir(path)
    for send in (
        lambda: manager.put(path),
        lambda: manager.run_cell("1", source=path) if is_folder else manager.run_script(path),
    ):
        with pytest.raises(InvalidRequestError, match="never leave this computer"):
            send()
    assert not inner.machines()


def test_a_folder_is_sent_without_its_private_parts(inner, folder):
    manager = inner.manager()
    manager.start()
    sent = manager.put(".", ".", project="put")
    assert set(sent.left_out) == {"my [home]", "mine.json", "adc", "notes/hard", "notes/harder"}
    assert files_in(inner.workspace("put")) == HARMLESS
    with serve(inner, folder) as agent:
        agent.finish("run_script", script_path="job.py", source_directory=".", stop_after=False)
        assert "never leave" in agent.refusal("upload_files", local_path="mine.json")
    assert files_in(inner.workspace()) == HARMLESS


def test_a_checkpoint_of_a_local_folder_leaves_them_out(folder, tmp_path, capsys):
    store = ["--store", str(tmp_path / "store")]
    assert main(["save", "--from", ".", *store]) == 0
    assert main(["restore", "--to", str(tmp_path / "back"), *store]) == 0
    assert files_in(tmp_path / "back") == HARMLESS
    assert main(["save", "--from", "../link", *store]) == 2
    assert "never leave this computer" in capsys.readouterr().err


def link_to_a_sign_in(folder):
    os.link(folder / "mine.json", folder / "late")


def renew_a_sign_in(folder):
    (folder / "draft").write_text("a new token")
    (folder / "draft").replace(folder / "mine.json")


@pytest.mark.parametrize("change", [link_to_a_sign_in, renew_a_sign_in])
def test_a_change_as_the_save_begins_lets_no_sign_in_through(folder, tmp_path, change):
    to_come = [change]

    def change_once(event):
        if to_come:
            to_come.pop()(folder)

    with SessionManager() as manager:
        manager.save_folder(folder, tmp_path / "store", listener=change_once)
        manager.restore_folder(tmp_path / "back", tmp_path / "store")
    assert not to_come
    assert files_in(tmp_path / "back") == HARMLESS


def test_a_dataset_that_lists_one_is_refused(folder, capsys):
    assert main(["dataset-manifest", "notes", "-o", "../notes.json"]) == 0
    assert main(["dataset-upload", "../notes.json", "notes"]) == 2
    assert "never leave this computer" in capsys.readouterr().err
