"""How many round trips in a row lie between a granted runtime and the first line of output.

    python -m tests.benchmarks.cold_start

The stand-in delays each round trip by 100 ms. A wall clock would mix that delay with the time that
Jupyter and its kernels take to start, so the count comes from the traffic itself: it is the longest
chain of exchanges in which each began after the one before it was answered. That is an upper bound,
since exchanges that merely happen to follow one another count too.
"""

import argparse
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from colab_persist_ext.events import Output
from tests.promises.seclusion import secluded
from tests.standin import ColabStandIn
from tests.support.sites import Site

TARGET = 25


@dataclass(frozen=True)
class ColdStart:
    chain: list  # The longest run of exchanges that follow one another.
    exchanges: int
    seconds: float


def longest_chain(exchanges):
    chain = []
    for exchange in sorted(exchanges, key=lambda exchange: exchange.ended):
        if not chain or exchange.began >= chain[-1].ended:
            chain.append(exchange)
    return chain


def measure(site):
    """From the assign request, which is counted, to the first output of a cell."""
    printed = []

    def listen(event):
        if isinstance(event, Output):
            printed.append(time.monotonic())

    manager, log = site.manager(), site.colab.exchanges
    log.clear()
    manager.run_cell("print('first line')", listener=listen)
    start = next(exchange.began for exchange in log if exchange.label == "POST /tun/m/assign")
    window = [exchange for exchange in log if start <= exchange.began < printed[0]]
    return ColdStart(longest_chain(window), len(window), printed[0] - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--trace", action="store_true", help="list each chain")
    options = parser.parse_args()
    starts = {"new project": [], "resumed project": []}
    with secluded():
        for _ in range(options.runs):
            with ColabStandIn() as colab, tempfile.TemporaryDirectory() as home:
                colab.faults.latency = 0.1
                with Site(Path(home), colab) as site:
                    for found in starts.values():
                        found.append(measure(site))
                        site.manager().stop()
    for name, found in starts.items():
        counts = [len(start.chain) for start in found]
        print(
            f"{name}: {statistics.median(counts):g} round trips in a row (of {counts}; target "
            f"{TARGET}), {statistics.median(start.exchanges for start in found):g} in all, "
            f"{statistics.median(start.seconds for start in found):.1f} s"
        )
        for exchange in found[-1].chain if options.trace else ():
            print(f"  {exchange.ended - exchange.began:5.2f} s  {exchange.label}")
    return any(len(start.chain) > TARGET for found in starts.values() for start in found)


if __name__ == "__main__":
    sys.exit(main())
