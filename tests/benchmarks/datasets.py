"""How much of a slow source does prefetching hide? `python -m tests.benchmarks.datasets`

The consumer waits a fixed time for each shard, as it would for a GPU. The source is the loopback
Drive stand-in, throttled to send one shard in that same time.
"""

import hashlib
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from colab_persist_ext.datasets import upload_dataset
from tests.datasets.samples import Dataset
from tests.drive_standin.server import DriveStandIn

SHARDS = 30
SHARD_BYTES = 2 * 1024**2
ROOM_FOR = 4
SECONDS_PER_SHARD = 0.25
ROUNDS = 3
TARGET = 1.15


def epoch_ratio(cache, prefetch):
    """An epoch's time, over the time spent in the consumer."""
    began, consuming = time.perf_counter(), 0
    for _, path in cache.iterate(prefetch=prefetch):
        arrived = time.perf_counter()
        path.read_bytes()
        time.sleep(SECONDS_PER_SHARD)
        consuming += time.perf_counter() - arrived
    return (time.perf_counter() - began) / consuming


def median_seconds(action):
    def once():
        began = time.perf_counter()
        action()
        return time.perf_counter() - began

    return statistics.median(once() for _ in range(100))


def main(folder, drive):
    dataset = Dataset.create(folder / "source", folder / "cache", SHARDS, SHARD_BYTES)
    root = upload_dataset(dataset.manifest, dataset.root, drive.access)
    drive.access().write(folder / "access.json")
    os.environ["COLAB_DRIVE_ACCESS"] = str(folder / "access.json")
    drive.faults.download_bytes_per_second = SHARD_BYTES / SECONDS_PER_SHARD

    def cold_cache():
        dataset.cache_root = Path(tempfile.mkdtemp(dir=folder))
        return dataset.cache(ROOM_FOR, dataset_root=root)

    print(f"on demand:   {epoch_ratio(cold_cache(), prefetch=0):.2f} x the consumer's time")
    ratios = sorted(epoch_ratio(cold_cache(), prefetch=2) for _ in range(ROUNDS))
    median = statistics.median(ratios)
    print(f"prefetching: {median:.2f} x ({ratios[0]:.2f} to {ratios[-1]:.2f}; target {TARGET})")

    cache = cold_cache()

    def hit():
        with cache.lease(0) as path:
            return path

    content = hit().read_bytes()
    hashing = median_seconds(lambda: hashlib.sha256(content))
    print(f"a hit:       {median_seconds(hit) * 1e3:.2f} ms (hashing it: {hashing * 1e3:.2f} ms)")
    return median <= TARGET


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, DriveStandIn() as stand_in:
        sys.exit(0 if main(Path(scratch), stand_in) else 1)
