"""Plays many: `python -m tests.simulation.schedules 10000`. A failure prints its seed and story."""

import argparse
import faulthandler
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

from tests.simulation.schedules.player import play
from tests.support.bucket import running_minio

_HUNG_SECONDS = 120


def attempt(seed, bucket, is_watched):
    faulthandler.dump_traceback_later(_HUNG_SECONDS, exit=True)
    with tempfile.TemporaryDirectory(prefix=f"seed-{seed}-") as folder:
        try:
            return play(seed, Path(folder), bucket, is_watched)[1] + Counter(passed=1)
        except Exception:
            print(f"seed {seed} FAILED\n{traceback.format_exc()}", flush=True)
            return Counter(failed=1)


def main():
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("count", type=int, help="how many schedules to play")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--bucket", action="store_true", help="save to a MinIO, not to a folder")
    parser.add_argument("--watched", action="store_true", help="with retries and the watcher")
    options, total = parser.parse_args(), Counter()
    with (
        tempfile.TemporaryDirectory() as folder,
        running_minio(Path(folder)) if options.bucket else nullcontext() as minio,
    ):
        for seed in range(options.first, options.first + options.count):
            total += attempt(seed, minio and minio.new_bucket(), options.watched)
            if seed % 500 == 499:
                print(f"up to seed {seed}: {total['failed']} failed", flush=True)
    print(", ".join(f"{name} {count}" for name, count in total.most_common()))
    return bool(total["failed"])


if __name__ == "__main__":
    sys.exit(main())
