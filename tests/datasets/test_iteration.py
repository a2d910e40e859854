import shutil
import threading

import pytest

from colab_persist_ext.errors import DatasetError, InvalidRequestError
from tests.datasets.samples import content_of, read
from tests.support.waiting import until


def indexes(stream):
    return [path.read_bytes()[0] for _, path in stream]


@pytest.mark.parametrize("room_for", [1, 2, 3, 8])
def test_an_epoch_serves_every_shard_in_order(dataset, room_for):
    cache = dataset.cache(room_for)
    served = [(shard, path.read_bytes()) for shard, path in cache]
    assert served == [(shard, content_of(i)) for i, shard in enumerate(cache.manifest.shards)]
    assert len(dataset.cached()) == room_for


@pytest.mark.parametrize("room_for", [2, 3])
def test_the_next_shards_arrive_while_the_reader_works(dataset, room_for):
    for index, _ in enumerate(dataset.cache(room_for).iterate(prefetch=2)):
        ahead = set(range(index, min(index + room_for, 8)))
        until(lambda: ahead <= dataset.cached())  # noqa: B023
        assert len(dataset.cached()) <= room_for


def test_prefetched_shards_are_evicted_last_but_block_no_reader(dataset):
    cache = dataset.cache(room_for=3, wait_seconds=0)
    stream = cache.iterate(prefetch=1)
    next(stream)
    until(lambda: dataset.cached() == {0, 1})
    read(cache, 5)
    with cache.lease(6):
        assert dataset.cached() == {0, 1, 6}
        assert read(cache, 7) == content_of(7)
    assert indexes(stream) == list(range(1, 8))


def test_workers_split_the_shards_the_same_way_from_any_start(dataset):
    cache = dataset.cache(room_for=3)

    def shares(**options):
        return [indexes(cache.iterate(worker=n, workers=3, **options)) for n in range(3)]

    assert shares() == [[0, 3, 6], [1, 4, 7], [2, 5]]
    assert shares(start=4) == [[6], [4, 7], [5]]
    assert shares(order=[7, 2, 5, 0], start="train/part-2.bin") == [[0], [2], [5]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"worker": 2, "workers": 2}, "from 0 to workers - 1"),
        ({"workers": 0}, "from 0 to workers - 1"),
        ({"workers": None}, "whole numbers"),
        ({"prefetch": -1}, "prefetch is -1"),
        ({"start": 8}, "not a shard"),
        ({"order": [1, 2], "start": 0}, "a shard of `order`"),
    ],
)
def test_wrong_options_are_refused_at_once(dataset, options, message):
    with pytest.raises(InvalidRequestError, match=message):
        dataset.cache(room_for=2).iterate(**options)


def test_a_bad_shard_fails_in_its_turn(dataset):
    (dataset.root / "train/part-2.bin").write_bytes(content_of(9))
    stream = iter(dataset.cache(room_for=4))
    assert indexes([next(stream)]) + indexes([next(stream)]) == [0, 1]
    with pytest.raises(DatasetError, match="part-2"):
        next(stream)


def test_leaving_the_loop_ends_the_lease_and_a_waiting_prefetch(dataset, tmp_path):
    cache = dataset.cache(room_for=2)
    read(cache, 0)
    shutil.move(tmp_path / "drive/MyDrive", tmp_path / "unmounted")
    for _ in cache:
        until(lambda: dataset.cached("incoming"))
        break
    until(lambda: "shard-prefetch" not in [thread.name for thread in threading.enumerate()])
    assert dataset.cached("incoming") == set()
    shutil.move(tmp_path / "unmounted", tmp_path / "drive/MyDrive")
    assert read(dataset.cache(room_for=1, wait_seconds=0), 5) == content_of(5)
