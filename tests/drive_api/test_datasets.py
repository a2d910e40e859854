import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from colab_persist_ext.datasets import upload_dataset
from colab_persist_ext.errors import DatasetError, StoreError
from tests.datasets.samples import SIZE, Dataset, content_of, read
from tests.support.waiting import until


@pytest.fixture
def dataset(drive_api, tmp_path, monkeypatch):
    drive_api.access().write(tmp_path / "access.json")
    monkeypatch.setenv("COLAB_DRIVE_ACCESS", str(tmp_path / "access.json"))
    return Dataset.create(tmp_path / "local", tmp_path / "cache")


@pytest.fixture
def upload(drive_api, dataset):
    return lambda **options: upload_dataset(
        dataset.manifest, dataset.root, drive_api.access, **options
    )


@pytest.mark.parametrize("root", ["drive-api:corpus", "drive-api:"])
def test_uploaded_shards_are_downloaded_once_an_epoch(drive_api, dataset, upload, root):
    assert upload() == "drive-api:corpus"
    served = [path.read_bytes() for _, path in dataset.cache(room_for=3, dataset_root=root)]
    assert served == [content_of(index) for index in range(8)]
    assert drive_api.bytes_downloaded == 8 * SIZE


def test_a_second_upload_sends_only_what_is_missing(drive_api, dataset, upload):
    upload(name="mine")
    lost = dataset.manifest["shards"][3]["sha256"]
    drive_api.files.delete(drive_api.files.at(f"colab-persist-api/datasets/mine/{lost}")[0].id)
    with pytest.raises(DatasetError, match="upload_dataset"):
        read(dataset.cache(room_for=1, dataset_root="drive-api:mine"), 3)
    upload(name="mine", listener=(events := []).append)
    assert drive_api.calls["upload_whole"] == 9
    assert events[-1].text == "Uploaded 1 shard (4.0 KiB); 7 already on Drive"


def test_nothing_is_sent_if_a_shard_is_wrong_or_room_is_short(drive_api, dataset, upload):
    (dataset.root / "train/part-7.bin").write_bytes(content_of(9))
    with pytest.raises(DatasetError, match="part-7"):
        upload()
    drive_api.faults.quota_bytes = SIZE
    with pytest.raises(StoreError, match=r"need 32\.0 KiB"):
        upload()
    assert drive_api.files.by_id == {}


def test_a_reader_waits_for_a_lapsed_token(drive_api, dataset, upload, tmp_path):
    root = upload()
    replace(drive_api.access(), token="lapsed").write(tmp_path / "access.json")
    with pytest.raises(DatasetError, match="renew"):
        read(dataset.cache(room_for=1, dataset_root=root, wait_seconds=0), 0)
    asked = drive_api.calls.total()
    with ThreadPoolExecutor() as pool:
        reader = pool.submit(read, dataset.cache(room_for=1, dataset_root=root), 0)
        until(lambda: drive_api.calls.total() >= asked + 2)
        drive_api.access().write(tmp_path / "access.json")
        assert reader.result() == content_of(0)


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_workers_that_want_one_shard_download_it_once(drive_api, dataset, upload):
    cache = dataset.cache(room_for=2, dataset_root=upload())
    read(cache, 0)
    with multiprocessing.get_context("fork").Pool(3) as pool:
        assert pool.starmap(read, [(cache, 1)] * 3) == [content_of(1)] * 3
    assert drive_api.calls["download"] == 2
