"""Cells and transfers behind an ordinary line, of 100 ms and 3 MB/s, on the stand-in for Colab.

    python -m tests.benchmarks.line [--plainest]

The peer is the line itself: one round trip, and the time that the plain bytes would take on it.
With `--plainest`, the proxy carries none of the faster routes.
"""

import random
import statistics
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from tests.benchmarks.checkpoints import table
from tests.promises.seclusion import secluded
from tests.standin import ColabStandIn
from tests.standin.switches import PLAINEST, TRANSPARENT
from tests.support.sites import Site

LATENCY, RATE, SIZE = 0.1, 3e6, 12_000_000


def round_trips(colab, call):
    """From the time that latency adds, so that pings count too. A person pauses between cells."""
    medians = []
    for colab.faults.latency in (0, 5 * LATENCY):
        times = []
        for _ in range(3):
            time.sleep(2.5)
            began = time.perf_counter()
            call()
            times.append(time.perf_counter() - began)
        medians.append(statistics.median(times))
    return f"{(medians[1] - medians[0]) / (5 * LATENCY):.1f}"


def transfer(colab, call):
    before, began = sum(colab.line.carried.values()), time.perf_counter()
    call()
    seconds, carried = time.perf_counter() - began, sum(colab.line.carried.values()) - before
    return f"{seconds:.2f}", f"{seconds / (LATENCY + SIZE / RATE):.2f}", f"{carried / SIZE:.2f}"


def main():
    noise, prose = random.Random(0).randbytes(SIZE), " ".join(topics.values()).encode()
    text = (prose * (SIZE // len(prose) + 1))[:SIZE]  # It repeats further apart than zlib looks.
    with (
        secluded(),
        tempfile.TemporaryDirectory() as scratch,
        ColabStandIn(
            line=True, proxy=PLAINEST if "--plainest" in sys.argv else TRANSPARENT
        ) as colab,
        Site(Path(scratch, "home"), colab) as site,
    ):
        manager, file = site.manager(save_variables=False), Path(scratch, "file")
        manager.run_cell("x = 1")

        def put(data):
            file.write_bytes(data)
            manager.put(file)

        cells = {
            "An empty cell": lambda: manager.run_cell("pass"),
            "A cell that prints": lambda: manager.run_cell("print(1)"),
            "A small `-i`": lambda: manager.run_cell("pass", inputs={"x": random.random()}),
            "A small `-o`": lambda: manager.run_cell("pass", outputs=["x"]),
        }
        table(
            ("", "Round trips"), ((name, round_trips(colab, call)) for name, call in cells.items())
        )
        colab.faults.latency, colab.line.rate = LATENCY, RATE
        transfers = {
            "`-i` of random bytes": lambda: manager.run_cell("", inputs={"x": noise}),
            "The same again": lambda: manager.run_cell("", inputs={"x": noise}),
            "`-o` of random bytes": lambda: manager.run_cell("", outputs=["x"]),
            "`-i` of text": lambda: manager.run_cell("", inputs={"x": text}),
            "`-o` of text": lambda: manager.run_cell("", outputs=["x"]),
            "`put` of random bytes": lambda: put(noise),
            "The same, with an insertion": lambda: put(
                noise[:5_000_000] + b"new" + noise[5_000_000:]
            ),
        }
        header = ("12 MB", "Seconds", "Against the line", "Bytes against the data")
        table(header, ((name, *transfer(colab, call)) for name, call in transfers.items()))


if __name__ == "__main__":
    main()
