"""Plays many schedules: `python -m tests.promises 200`. A failure prints its seed and story."""

import argparse
import sys
import tempfile
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.promises.machine import play
from tests.promises.seclusion import secluded


def attempt(seed):
    with tempfile.TemporaryDirectory() as folder:
        try:
            tally = play(seed, Path(folder))
        except Exception:
            print(f"seed {seed} FAILED\n{traceback.format_exc()}", flush=True)
            return Counter(failed=1)
    print(f"seed {seed} passed {dict(tally)}", flush=True)
    return tally + Counter(passed=1)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.promises", description=__doc__)
    parser.add_argument("count", type=int, help="how many schedules to play")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--also", type=int, nargs="+", default=[], help="seeds to play before")
    parser.add_argument("--jobs", type=int, default=1, help="how many to play at once")
    options = parser.parse_args()
    with secluded(), ThreadPoolExecutor(options.jobs) as pool:
        seeds = [*options.also, *range(options.first, options.first + options.count)]
        total = sum(pool.map(attempt, seeds), Counter())
    print(", ".join(f"{name} {count}" for name, count in total.most_common()))
    return bool(total["failed"])


if __name__ == "__main__":
    sys.exit(main())
