import json

import pytest

from colab_persist_ext.datasets import load_manifest, write_manifest
from colab_persist_ext.datasets.hashing import hash_shard
from colab_persist_ext.errors import DatasetError, InvalidRequestError
from colab_persist_ext.events import Progress
from tests.datasets.samples import SIZE


def test_a_folder_becomes_a_manifest_with_progress(dataset, tmp_path):
    events, output = [], tmp_path / "out.json"
    written = write_manifest(
        dataset.root, output, name="corpus", version="v1", listener=events.append
    )
    assert json.loads(output.read_text()) == dataset.manifest
    assert written == load_manifest(output)
    assert events[-1] == Progress("verify", "Hashing corpus", 8, 8, 8 * SIZE, 8 * SIZE)


def test_clutter_and_the_manifest_itself_are_left_out(dataset):
    (dataset.root / ".git").mkdir()
    for clutter in (".git/HEAD", "train/.DS_Store", "Thumbs.db"):
        (dataset.root / clutter).touch()
    first = write_manifest(dataset.root, dataset.root / "manifest.json")
    assert write_manifest(dataset.root, dataset.root / "manifest.json") == first
    assert (first.name, len(first.shards)) == ("datasets", 8)


def test_links_are_followed_but_not_in_a_circle(dataset, tmp_path):
    folder = tmp_path / "snapshot"
    folder.mkdir()
    (folder / "train").symlink_to(dataset.root / "train")
    (folder / "again").symlink_to(folder)
    written = write_manifest(folder, tmp_path / "out.json")
    assert written.shards == load_manifest(dataset.manifest).shards


def test_bad_input_is_refused_and_nothing_is_written(dataset, tmp_path):
    output = tmp_path / "out.json"
    for name in ("empty", "odd", "broken"):
        (tmp_path / name).mkdir()
    (tmp_path / "odd" / "a\\b").touch()
    (tmp_path / "broken" / "link").symlink_to("nowhere")
    for directory, target, message in [
        (tmp_path / "absent", output, "not a folder"),
        (tmp_path / "empty", output, "no files"),
        (tmp_path / "odd", output, "cannot be a shard.*backslash"),
        (tmp_path / "broken", output, "Cannot read .*link"),
        (dataset.root, tmp_path / "absent" / "out.json", "Cannot write"),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            write_manifest(directory, target)
    assert not output.exists()


def test_a_file_that_is_still_being_written_is_refused(tmp_path):
    growing = tmp_path / "shard"
    growing.write_bytes(b"half")
    with pytest.raises(DatasetError, match="changed while it was hashed"):
        hash_shard(tmp_path, "shard", lambda count: growing.write_bytes(b"the whole"))
