"""One cache under several processes."""

import importlib.util
import json
import multiprocessing
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from colab_persist_ext.errors import DatasetError
from tests.datasets.samples import content_of, read
from tests.support.environments import unavailable
from tests.support.waiting import until

FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@pytest.fixture
def start_worker():
    workers = []

    def start(target, *arguments):
        workers.append(worker := FORK.Process(target=target, args=arguments))
        worker.start()
        return worker

    yield start
    for worker in workers:
        worker.kill()
        worker.join()


def hold_for_ever(cache, index, holding):
    with cache.lease(index):
        holding.touch()
        signal.pause()


def read_share(dataset, cache, worker):
    """What one of four workers read in five epochs, and the most shards that it saw on disk."""
    seen, most = [], 0
    for _ in range(5):
        for _, path in cache.iterate(worker=worker, workers=4):
            with cache._files._guard():
                most = max(most, len(dataset.cached("incoming") | dataset.cached()))
            seen.append(path.read_bytes())
    return seen, most


@pytest.mark.parametrize(("method", "room_for"), [("fork", 1), ("fork", 5), ("spawn", 3)])
def test_workers_share_one_budget(dataset, method, room_for):
    cache = dataset.cache(room_for)
    with multiprocessing.get_context(method).Pool(4) as pool:
        shares = pool.starmap(read_share, [(dataset, cache, worker) for worker in range(4)])
    for worker, (seen, most) in enumerate(shares):
        assert seen == [content_of(worker), content_of(worker + 4)] * 5
        assert most <= room_for


def test_a_lease_holds_across_processes_and_dies_with_its_worker(dataset, start_worker, tmp_path):
    cache = dataset.cache(room_for=1)
    worker = start_worker(hold_for_ever, cache, 0, tmp_path / "holding")
    until((tmp_path / "holding").exists)
    with pytest.raises(DatasetError, match="use fewer workers"):
        read(dataset.cache(room_for=1, wait_seconds=0.05), 1)
    with ThreadPoolExecutor() as pool:
        reader = pool.submit(read, cache, 1)
        assert read(cache, 0) == content_of(0)
        worker.kill()
        assert reader.result() == content_of(1)
    assert dataset.cached() == {1}


def test_a_copy_that_dies_with_its_worker_is_taken_over(dataset, start_worker, tmp_path):
    cache = dataset.cache(room_for=1)
    (tmp_path / "drive/MyDrive").rename(tmp_path / "unmounted")
    worker = start_worker(read, cache, 0)
    until(lambda: dataset.cached("incoming"))
    with ThreadPoolExecutor() as pool:
        reader = pool.submit(read, cache, 0)
        worker.kill()
        worker.join()
        assert dataset.cached() == set()
        (tmp_path / "unmounted").rename(tmp_path / "drive/MyDrive")
        assert reader.result() == content_of(0)
    assert dataset.cached("incoming") == set()


def test_a_forked_worker_does_not_keep_its_parents_lease(dataset, start_worker, tmp_path):
    cache = dataset.cache(room_for=2, wait_seconds=0)
    with cache.lease(0):
        start_worker(hold_for_ever, cache, 1, tmp_path / "holding")
        until((tmp_path / "holding").exists)
    read(cache, 2)
    assert dataset.cached() == {1, 2}


DATA_LOADER = """
import json, sys
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from colab_persist_ext.datasets import ShardCache

class Samples(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        for shard, path in cache.iterate(worker=info.id, workers=info.num_workers):
            for _ in range(4):
                yield path.read_bytes()[0]

cache = ShardCache(json.loads(sys.argv[1]), dataset_root=sys.argv[2], cache_root=sys.argv[3],
                   cache_bytes=3 * 4096, reserve_bytes=0)
loader = DataLoader(Samples(), batch_size=2, num_workers=2, multiprocessing_context="fork")
print([sorted(sample for batch in loader for sample in batch.tolist()) for epoch in range(2)])
"""


def test_a_torch_data_loader_sees_every_sample_once_an_epoch(dataset):
    if not importlib.util.find_spec("torch"):
        unavailable("needs torch")
    arguments = [json.dumps(dataset.manifest), dataset.root, dataset.cache_root]
    printed = subprocess.check_output([sys.executable, "-c", DATA_LOADER, *arguments])
    assert json.loads(printed) == [sorted(list(range(8)) * 4)] * 2
    assert len(dataset.cached()) <= 3
