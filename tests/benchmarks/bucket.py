"""A bucket against rclone, on one MinIO on loopback: `python -m tests.benchmarks.bucket`

Both move the same files of random bytes, each as a process of its own, in turns. "The store" writes
and reads them as the engine does its packs. "A checkpoint" also chunks, hashes and verifies them.
"""

import argparse
import filecmp
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from colab_persist_ext.checkpoints.format.pack_writer import PACK_SIZE
from tests.support.bucket import running_minio

TARGET = 0.8
OURS = """
import os, sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from colab_persist_ext.base.threads import WORKERS, map_ahead
from colab_persist_ext.checkpoints import Repository, Workspace
from colab_persist_ext.checkpoints.backends.bucket_address import BucketKeys
from colab_persist_ext.checkpoints.backends.bucket_store import BucketStore
from colab_persist_ext.checkpoints.format.pack_reader import _MAX_RANGE
from colab_persist_ext.checkpoints.format.pack_writer import _UPLOADS
action, location, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
names = "ENDPOINT_URL", "REGION", "ACCESS_KEY_ID", "SECRET_ACCESS_KEY"
keys = BucketKeys(*(os.environ[f"AWS_{name}"] for name in names))
store = BucketStore(location, lambda: keys)
if action == "write":
    with ThreadPoolExecutor(_UPLOADS) as pool:
        list(pool.map(lambda f: store.write(f"bench/{f.name}", f.open("rb")), folder.iterdir()))
elif action == "read":
    folder.mkdir()
    with ThreadPoolExecutor(WORKERS) as pool:
        for key, size in store.list("bench").items():
            read = lambda at: store.read(key, at, _MAX_RANGE)
            with (folder / Path(key).name).open("wb") as file:
                file.writelines(map_ahead(pool, read, range(0, size, _MAX_RANGE), 2 * WORKERS))
elif action == "save":
    Workspace(Repository(store, "bench"), folder, None, Path(sys.argv[4])).save("final")
else:
    Repository(store, "bench").restore("latest", folder)
"""


def commands(tool, bucket, files, copy):
    """The one that sends `files`, and the one that fetches them into `copy`."""
    if tool == "rclone":
        remote = f":s3:{bucket.location.removeprefix('s3://')}"
        return ["rclone", "copy", "-q", files, remote], ["rclone", "copy", "-q", remote, copy]
    send, fetch = ("write", "read") if tool == "The store" else ("save", "restore")
    ours, cache = [sys.executable, "-c", OURS], tempfile.mkdtemp(dir=files.parent)
    return [*ours, send, bucket.location, files, cache], [*ours, fetch, bucket.location, copy]


def seconds_of(command, bucket):
    rclone = {
        "RCLONE_CONFIG": os.devnull,
        "RCLONE_S3_PROVIDER": "Minio",
        "RCLONE_S3_NO_CHECK_BUCKET": "true",
        "RCLONE_S3_ENDPOINT": bucket.keys.endpoint,
        "RCLONE_S3_REGION": bucket.keys.region,
        "RCLONE_S3_ACCESS_KEY_ID": bucket.keys.key_id,
        "RCLONE_S3_SECRET_ACCESS_KEY": bucket.keys.secret,
    }
    os.sync()
    began = time.perf_counter()
    subprocess.run(
        command, env={"PATH": os.environ["PATH"]} | rclone | bucket.variables, check=True
    )
    return time.perf_counter() - began


def main(folder, count, rounds):
    files, copy, times = folder / "files", folder / "copy", defaultdict(list)
    files.mkdir()
    for number in range(count):
        (files / str(number)).write_bytes(os.urandom(PACK_SIZE))
    tools = ["rclone", "The store", "A checkpoint"]
    with running_minio(folder) as minio:
        for turn in range(rounds):
            for tool in tools[turn % 3 :] + tools[: turn % 3]:
                bucket = minio.new_bucket()
                for way, command in enumerate(commands(tool, bucket, files, copy)):
                    times[tool, way].append(seconds_of(command, bucket))
                assert all(filecmp.cmp(f, copy / f.name, shallow=False) for f in files.iterdir())
                shutil.rmtree(copy)
                shutil.rmtree(minio.data / bucket.location.split("/")[2])
    mib, load = count * PACK_SIZE >> 20, os.getloadavg()[0]
    print(f"{mib} MiB, medians of {rounds} rounds, load {load:.1f} on {os.cpu_count()} cores\n")
    print(
        "| | Writing, MiB/s | Against rclone | Reading, MiB/s | Against rclone |\n"
        + "|---" * 5
        + "|"
    )
    is_met = True
    for tool in tools:
        cells = [tool]
        for way in (0, 1):
            ratios = [a / b for a, b in zip(times["rclone", way], times[tool, way], strict=True)]
            ratio = statistics.median(ratios)
            is_met &= ratio >= TARGET
            cells.append(f"{mib / statistics.median(times[tool, way]):.0f}")
            cells.append(f"{ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
        print(f"| {' | '.join(cells)} |")
    return is_met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=12, help="of 64 MiB each")
    parser.add_argument("--rounds", type=int, default=6)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(Path(scratch), options.files, options.rounds))
