"""Shards in a bucket, which cells read through the supervisor."""

import json
import threading
from contextlib import contextmanager

import pytest
import requests

from colab_persist_ext.checkpoints.backends import bucket_store
from colab_persist_ext.datasets import upload_dataset
from colab_persist_ext.errors import DatasetError
from colab_persist_ext.events import Progress
from colab_persist_ext.stores import Reach, storage_type
from colab_persist_ext.vm.supervisor.streams.shards import ShardServer
from tests.checkpoints.trees import MIB
from tests.datasets.samples import Dataset, content_of, read
from tests.support.bucket_proxy import THROTTLED, refusal


@pytest.fixture
def dataset(tmp_path):
    return Dataset.create(tmp_path / "data", tmp_path / "cache", count=3)


@pytest.fixture
def address(tmp_path, monkeypatch):
    monkeypatch.setenv("COLAB_SHARD_SERVER", str(tmp_path / "address.json"))
    return tmp_path / "address.json"


@contextmanager
def serving(bucket, address):
    storage = storage_type(bucket.location)(bucket.location, Reach(None, None, lambda: bucket.keys))
    with ShardServer(address, storage) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


def test_only_missing_shards_are_sent_and_any_name_will_do(bucket, dataset, address, events):
    name, store = "../my data/é", bucket.store
    upload_dataset(dataset.manifest, dataset.root, store, name)
    store.delete(min(store.list("datasets")))
    root = upload_dataset(dataset.manifest, dataset.root, store, name, events)
    assert "Uploaded 1 shard" in events.told
    assert "2 already in the bucket" in events.told
    with serving(bucket, address):
        cache = dataset.cache(1, dataset_root=root)
        assert [path.read_bytes() for _, path in cache] == list(map(content_of, range(3)))


def test_a_large_shard_goes_in_parts_and_comes_in_ranges(bucket, address, events, monkeypatch):
    monkeypatch.setattr(bucket_store, "_SINGLE_UPLOAD_BYTES", MIB)
    monkeypatch.setattr(bucket_store, "_PART_BYTES", 6 * MIB)
    dataset = Dataset.create(address.parent / "data", address.parent / "cache", 1, 17 * MIB)
    root = upload_dataset(dataset.manifest, dataset.root, bucket.store, listener=events)
    assert events.of(Progress)[-1].bytes_done == 17 * MIB
    with serving(bucket, address):
        assert read(dataset.cache(1, dataset_root=root), 0) == content_of(0, 17 * MIB)


def test_a_shard_that_changes_on_its_way_is_not_kept(proxy, dataset):
    def change_it(sent):
        if sent.method == "PUT":
            (dataset.root / "train/part-0.bin").write_bytes(content_of(9))
        return proxy.forward(sent)

    proxy.meddle, dataset.manifest["shards"] = change_it, dataset.manifest["shards"][:1]
    with pytest.raises(DatasetError, match="changed during the upload"):
        upload_dataset(dataset.manifest, dataset.root, proxy.bucket.store)
    assert proxy.bucket.store.list("datasets") == {}


def test_a_reader_waits_for_what_may_pass_and_for_nothing_else(proxy, dataset, address):
    root = upload_dataset(dataset.manifest, dataset.root, proxy.bucket.store)
    cache = dataset.cache(1, dataset_root=root, wait_seconds=0)
    with serving(proxy.bucket, address):
        with pytest.raises(DatasetError, match="is not in bucket:other"):
            read(dataset.cache(1, dataset_root="bucket:other"), 0)
        proxy.meddle = lambda sent: THROTTLED
        with pytest.raises(DatasetError, match=r"^Waited .* SlowDown"):
            read(cache, 0)
        proxy.meddle = lambda sent: refusal(403, "AccessDenied")
        with pytest.raises(DatasetError, match=r"^Cannot read shard .* The key is wrong"):
            read(cache, 0)
    proxy.meddle = proxy.forward
    with pytest.raises(DatasetError, match=r"^Waited .* supervisor does not answer"):
        read(cache, 0)
    with serving(proxy.bucket, address):  # A successor, on another port.
        assert read(cache, 0) == content_of(0)


def test_it_serves_only_shards_and_only_with_its_token(proxy, address):
    with serving(proxy.bucket, address):
        found, shard = json.loads(address.read_text()), f"datasets/corpus/{'0' * 64}"
        for key, token in [(shard, "wrong"), ("demo/manifests/0/a.json", found["token"])]:
            url = f"http://127.0.0.1:{found['port']}/{key}/0"
            assert requests.get(url, headers={"Authorization": token}).status_code == 403
    assert proxy.requests == []
