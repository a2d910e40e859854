"""Checkpoints of local folders, and datasets. The provider is Colab, with nobody signed in."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from colab_persist_ext.checkpoints import FolderStore, Repository, Workspace
from tests.drive_standin.fixtures import drive_api  # noqa: F401
from tests.support.sites import Site


@pytest.fixture
def alone(command, tmp_path):
    Path("work").mkdir()
    Path("work/weights").write_bytes(os.urandom(1 << 20))
    Path("work/notes").write_text("one")
    return lambda line: command(Site(tmp_path / "home"), line, provider="colab")


def stored_bytes():
    return sum(path.stat().st_size for path in Path("store").rglob("*") if path.is_file())


def test_a_folder_is_saved_restored_and_continued_elsewhere(alone):
    Path("work/.env").write_text("TOKEN=1")
    (first,) = alone("save --from work --store store --json").json["checkpoints"]
    assert (first["files"], first["left_out"], first["durability"]) == (2, [".env"], "local_synced")
    again = alone("save --from work --store store")
    assert first["snapshot"] in again.out
    assert "Nothing has changed" in again.err

    assert alone("restore --to copy --store store").code == 0
    assert Path("copy/weights").read_bytes() == Path("work/weights").read_bytes()
    Path("copy/notes").write_text("two")
    before = stored_bytes()
    (second,) = alone("save --from copy --store store --json").json["checkpoints"]
    assert second["parent"] == first["snapshot"]
    assert stored_bytes() - before < 10_000
    assert alone("checkpoints --store store --json").json["heads"] == [second["snapshot"]]

    alone(f"restore {first['snapshot']} --to old --store store")
    assert Path("old/notes").read_text() == "one"


def test_a_save_says_when_it_starts_a_store_or_leaves_variables_behind(alone, tmp_path):
    assert "There was no store at" in alone("save --from work --store store").err

    Path("state").mkdir()
    Path("state/packages.json").write_text("{}")
    repository = Repository(FolderStore(Path("store")), "trained")
    runtime = Workspace(repository, Path("work"), Path("state"), tmp_path / "cache")
    snapshot = runtime.save("final").checkpoint.snapshot
    alone("restore --to copy --store store -p trained")
    Path("copy/notes").write_text("two")
    ran = alone("save --from copy --store store -p trained")
    assert f"The variables and packages are still in {snapshot}." in ran.err


def test_damage_fails_a_verification(alone):
    alone("save --from work --store store")
    pack = max(Path("store").rglob("*.pack"), key=lambda path: path.stat().st_size)
    pack.write_bytes(bytes(pack.stat().st_size))
    ran = alone("checkpoints --store store --verify")
    assert ran.code == 1
    assert "1 damaged" in ran.out


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("save --from work", "both --from and --store"),
        ("save --store store", "both --from and --store"),
        ("save --from missing --store store", "missing is not a folder"),
        ("save --from work --store drive", "takes a folder's path"),
        ("restore --store store", "Name a folder with --to"),
        ("restore --to work --store store", "not an empty folder"),
        ("restore --to copy --store missing", "missing is not a folder"),
        ("restore --to copy --store store -p other", "no checkpoint of project 'other'"),
        ("dataset-plan work/notes", "line 1"),
        ("dataset-manifest missing", "missing is not a folder"),
    ],
)
def test_a_refusal_changes_nothing(alone, line, words):
    alone("save --from work --store store")
    before = stored_bytes()
    ran = alone(line)
    assert ran.code != 0
    assert words in ran.err
    assert (stored_bytes(), Path("copy").exists()) == (before, False)


def test_a_manifest_is_written_and_planned(alone):
    assert alone("dataset-manifest work").out == "Wrote work.json: 2 shards, 1.0 MiB.\n"
    plan = alone("dataset-plan work.json --cache-gib 1 --json").json
    assert (plan["shard_count"], plan["total_bytes"], plan["cache_bytes"]) == (2, 2**20 + 3, 2**30)
    assert "Not checked: that the shards exist" in alone("dataset-plan work.json").out

    assert alone("dataset-manifest work --version 2").code == 0
    assert json.loads(Path("work.json").read_text())["version"] == "2"
    Path("work.json").write_text('{"mine": true}')
    assert "is no manifest" in alone("dataset-manifest work").err
    assert "is no manifest" in alone("dataset-manifest work -o work.json").err
    assert Path("work.json").read_text() == '{"mine": true}'


def test_shards_are_uploaded_once(alone, command, control_plane, drive_api, tmp_path):  # noqa: F811
    alone("dataset-manifest work")
    assert "colab-persist login" in alone("dataset-upload work.json work").err

    drive_api.accepts_token = lambda token: token in control_plane.access_tokens.issued
    site = Site(tmp_path / "home", control_plane)
    for _ in range(2):
        ran = command(site, "dataset-upload work.json work --json", drive_url=drive_api.url)
        assert ran.json == {"dataset_root": "drive-api:work"}
        assert 2**20 < drive_api.bytes_received < 2**21


def test_a_folder_is_saved_without_the_libraries_that_only_a_runtime_needs(tmp_path):
    (tmp_path / "work").mkdir()
    program = "import sys, colab_persist_ext.cli as cli; cli.main(); print(*sys.modules)"
    line = [sys.executable, "-c", program, "save", "--from", "work", "--store", "store"]
    loaded = subprocess.check_output(line, cwd=tmp_path, text=True).split()
    assert "colab_persist_ext.checkpoints.saving.save" in loaded
    assert not {"requests", "tornado", "IPython", "importlib.metadata"} & set(loaded)
