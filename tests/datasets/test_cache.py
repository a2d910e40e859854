import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from colab_persist_ext.datasets import Shard, ShardCache
from colab_persist_ext.datasets.sources import FolderSource, verified_content
from colab_persist_ext.errors import DatasetError, InvalidRequestError
from tests.datasets.samples import SIZE, Dataset, content_of, document, read, row
from tests.support.waiting import until


def test_a_lease_takes_a_shard_its_path_or_its_index(dataset):
    cache = dataset.cache(room_for=2)
    for shard in (cache.manifest.shards[3], "train/part-3.bin", Path("train/part-3.bin"), 3):
        with cache.lease(shard) as path:
            assert path.read_bytes() == content_of(3)
            assert (path.suffix, path.stat().st_mode & 0o222) == (".bin", 0)


@pytest.mark.parametrize("shard", [8, -1, True, 1.0, "part-3", Shard("train/part-3.bin", 1, "0")])
def test_a_foreign_shard_is_refused(dataset, shard):
    with pytest.raises(InvalidRequestError, match="index from 0 to 7"):
        read(dataset.cache(room_for=2), shard)


def test_the_roots_default_to_the_environment(dataset, monkeypatch):
    with pytest.raises(InvalidRequestError, match="COLAB_DATASET_ROOT"):
        ShardCache(dataset.manifest)
    monkeypatch.setenv("COLAB_DATASET_ROOT", str(dataset.root))
    monkeypatch.setenv("COLAB_DATASET_CACHE", str(dataset.cache_root))
    assert read(ShardCache(dataset.manifest, reserve_bytes=0), 1) == content_of(1)
    assert dataset.cached() == {1}


def test_wrong_roots_are_refused_before_anything_is_created(dataset):
    for dataset_root, cache_root, message in [
        (dataset.root, dataset.root / "cache", "overlap"),
        (dataset.root, dataset.root.parent, "overlap"),
        ("gdrive://Colab-Persist/datasets", dataset.cache_root, "drive-api:NAME"),
        ("drive-api:corpus", dataset.cache_root, "COLAB_DRIVE_ACCESS"),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            ShardCache(dataset.manifest, dataset_root=dataset_root, cache_root=cache_root)
    assert os.listdir(dataset.root) == ["train"]
    assert not dataset.cache_root.exists()


def test_the_least_recently_used_shard_goes_first(dataset):
    cache, recent = dataset.cache(room_for=3), []
    for index in [0, 1, 2, 0, 3, 2, 4, 0, 5, 5, 2, 6, 0, 7, 1]:
        assert read(cache, index) == content_of(index)
        recent = [*(other for other in recent if other != index), index][-3:]
        assert dataset.cached() == set(recent)


def test_a_leased_shard_is_never_evicted(dataset):
    cache = dataset.cache(room_for=2)
    with cache.lease(0):
        for index in range(1, 8):
            read(cache, index)
            assert dataset.cached() == {0, index}


def test_a_thread_does_not_wait_for_its_own_leases(dataset):
    with dataset.cache(room_for=1).lease(0), pytest.raises(DatasetError, match="End a lease"):
        read(dataset.cache(room_for=1), 1)
    assert read(dataset.cache(room_for=1), 1) == content_of(1)


def test_a_hit_reads_neither_the_source_nor_the_copy(dataset):
    with dataset.cache(room_for=2).lease(0) as path:
        before = path.stat()
    shutil.rmtree(dataset.root)
    # Only hashing could notice this change.
    path.chmod(0o644)
    path.write_bytes(content_of(9))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert read(dataset.cache(room_for=2), 0) == content_of(9)


def test_a_copy_that_was_written_to_is_never_served(dataset):
    cache = dataset.cache(room_for=1)
    with cache.lease(0) as path:
        path.chmod(0o644)
        path.write_bytes(content_of(9))
        with pytest.raises(DatasetError, match="changed under a lease"):
            read(cache, 0)
    assert read(cache, 0) == content_of(0)


def test_a_copy_that_was_deleted_frees_its_room(dataset):
    cache = dataset.cache(room_for=2)
    read(cache, 0)
    with cache.lease(1) as path:
        path.unlink()
    read(cache, 2)
    assert dataset.cached() == {0, 2}


def test_manifests_share_equal_shards_and_other_files_are_spared(dataset):
    read(dataset.cache(room_for=1), 0)
    notes = dataset.cache_root / "shards" / "notes.txt"
    notes.write_text("mine")
    renamed = document(row("not-in-the-root.bin", content_of(0)))
    assert read(Dataset(renamed, dataset.root, dataset.cache_root).cache(1), 0) == content_of(0)
    read(dataset.cache(room_for=1), 1)
    assert notes.exists()


@pytest.mark.parametrize(
    ("content", "message"), [(content_of(9), "its SHA-256"), (b"short", "it has 5 bytes")]
)
def test_a_wrong_source_is_never_visible_and_never_changed(dataset, content, message):
    source = dataset.root / "train/part-0.bin"
    source.write_bytes(content)
    with pytest.raises(DatasetError, match=f"part-0.bin' differs from its manifest: {message}"):
        read(dataset.cache(room_for=2), 0)
    assert dataset.cached() == dataset.cached("incoming") == set()
    assert source.read_bytes() == content


def test_an_empty_shard_is_served(dataset):
    (dataset.root / "_SUCCESS").touch()
    dataset.manifest["shards"].append(row("_SUCCESS", b""))
    assert read(dataset.cache(room_for=1), "_SUCCESS") == b""


def test_an_accented_name_is_found_in_either_encoding(dataset):
    (dataset.root / "caf\u00e9.bin").write_bytes(b"composed")
    dataset.manifest["shards"].append(row("cafe\u0301.bin", b"composed"))
    assert read(dataset.cache(room_for=1), 8) == b"composed"


def test_the_reserve_is_kept_and_hits_still_work(dataset):
    read(dataset.cache(room_for=8), 0)
    cache = dataset.cache(room_for=8, reserve_bytes=shutil.disk_usage(dataset.root).total)
    with pytest.raises(DatasetError, match="lower reserve_bytes"):
        read(cache, 1)
    assert dataset.cached() == {0}
    assert read(cache, 0) == content_of(0)


def test_shards_are_evicted_to_keep_the_reserve(dataset, monkeypatch):
    def small_disk(path):
        used = sum(file.stat().st_blocks * 512 for file in dataset.cache_root.glob("*/*.bin"))
        return usage._replace(free=5 * SIZE - used)

    usage = shutil.disk_usage(dataset.root)
    monkeypatch.setattr(shutil, "disk_usage", small_disk)
    cache = dataset.cache(room_for=8, reserve_bytes=3 * SIZE)
    for index in range(4):
        read(cache, index)
    assert dataset.cached() == {2, 3}


@pytest.mark.parametrize("root", ["train", "misspelt"])
def test_a_wrong_root_on_a_mounted_drive_fails_without_waiting(dataset, root):
    with pytest.raises(DatasetError, match="relative to the dataset root"):
        read(dataset.cache(room_for=1, dataset_root=dataset.root / root), 0)


def test_a_reader_rides_out_a_remount(dataset, tmp_path):
    mount = tmp_path / "drive"
    (mount / "MyDrive").rename(tmp_path / "unmounted")
    with ThreadPoolExecutor() as pool:
        reader = pool.submit(read, dataset.cache(room_for=2), 0)
        until(lambda: dataset.cached("incoming"))
        assert os.listdir(mount) == []
        (tmp_path / "unmounted").rename(mount / "MyDrive")
        assert reader.result() == content_of(0)


def test_a_read_that_an_unmount_cuts_short_resumes(tmp_path):
    size = 5 * 2**20
    dataset = Dataset.create(tmp_path / "MyDrive", tmp_path / "cache", count=1, size=size)
    [shard] = dataset.cache(room_for=1).manifest.shards
    content = verified_content(FolderSource(dataset.root), shard, 60, threading.Event())
    first = next(content)
    source = dataset.root / shard.path
    os.truncate(source, 0)
    source.unlink()
    # Starting again from the top would pick up these wrong bytes.
    source.write_bytes(content_of(9, len(first)) + content_of(0, size - len(first)))
    assert len(first) < size
    assert first + b"".join(content) == content_of(0, size)


def test_the_wait_for_a_remount_is_bounded(dataset, tmp_path):
    shutil.rmtree(tmp_path / "drive/MyDrive")
    with pytest.raises(DatasetError, match=r"MyDrive is not there.*mounts it again"):
        read(dataset.cache(room_for=2, wait_seconds=0.05), 0)
    assert os.listdir(tmp_path / "drive") == []
    assert dataset.cached("incoming") == set()
