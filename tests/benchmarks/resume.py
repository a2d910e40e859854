"""The morning's wait: from a cell to its first output, for a real LoRA session, by phase.

    python -m tests.benchmarks.resume [--runs 3] [--uv PATH]

The session is that of notebooks/finetune.ipynb, with three more packages, on the stand-in for Colab
behind a line of 100 ms. With `--uv`, the runtime has that program too. The peer is plain
Python, which imports the same libraries and loads the same model and data.
"""

import argparse
import itertools
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import nbformat

from colab_persist_ext.events import Output, Progress
from tests.benchmarks.checkpoints import table
from tests.promises.seclusion import secluded
from tests.standin import ColabStandIn, image
from tests.support.environments import install
from tests.support.hub import Hub
from tests.support.sites import Site
from tests.support.wheels import index_in
from tests.test_finetune import LIBRARIES

PACKAGES = ("humanize", "tabulate", "sortedcontainers")
NOTEBOOK = Path(__file__).parents[2] / "notebooks" / "finetune.ipynb"


def resume(manager):
    """The seconds of each phase, as the progress bar names it."""
    marks = [("", time.monotonic())]

    def listen(event):
        if isinstance(event, Progress | Output):
            name = event.text if isinstance(event, Progress) else None
            name = name and re.sub(r"variable .*", "variables", name)
            marks.append((name, time.monotonic()))

    manager.run_cell("print(trainer.state.global_step)", listener=listen)
    phases = defaultdict(float)
    for (name, began), (_, ended) in itertools.pairwise(marks):
        if name is None:
            break
        phases[name or "Checking"] += ended - began
    manager.stop()
    return phases


def plainly(code, hub, folder):
    """The seconds that plain Python takes for `code`, with a new machine's empty cache."""
    environment = os.environ | {"HF_ENDPOINT": hub.url, "HF_HOME": tempfile.mkdtemp(dir=folder)}
    began = time.monotonic()
    subprocess.run(
        [sys.executable, "-c", f"{code}\nimport os; os._exit(0)"],
        cwd=folder,
        env=environment,
        capture_output=True,
        check=True,
    )
    return time.monotonic() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--uv", type=Path)
    options = parser.parse_args()
    cells = [cell.source for cell in nbformat.read(NOTEBOOK, 4).cells if cell.cell_type == "code"]
    with tempfile.TemporaryDirectory() as scratch:
        wheels = Path(scratch, "wheels")
        Path(scratch, "borrowed").mkdir()
        install(sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", wheels, *PACKAGES)
        with (
            image.borrowing(LIBRARIES, Path(scratch, "borrowed")),
            Hub("HuggingFaceTB/SmolLM2-135M") as hub,
            secluded(),
            ColabStandIn() as colab,
            Site(Path(scratch, "home"), colab) as site,
        ):
            colab.vm_environment = index_in(wheels) | {
                "HF_ENDPOINT": hub.url,
                "STANDIN_FULL_IMPORTS": "1",
            }
            colab.vm_environment |= {"UV_FIND_LINKS": str(wheels), "UV_OFFLINE": "1"}
            colab.faults.latency, manager = 0.1, site.manager()
            manager.run_cell(f"!pip install -q {' '.join(PACKAGES)}")
            manager.run_cell(cells[2].partition("\n")[2])
            manager.run_cell(cells[4].partition("\n")[2], stop=True)
            if options.uv:
                (programs := Path(scratch, "bin")).mkdir()
                (programs / "uv").symlink_to(options.uv.resolve())
                colab.vm_environment["PATH"] = f"{programs}{os.pathsep}{os.defpath}"
            loading = cells[2].partition("\n")[2] + "\nnew_trainer('plain')"
            turns = [(resume(manager), plainly(loading, hub, scratch)) for _ in range(options.runs)]
    found, plain = zip(*turns, strict=True)
    phases = {name: statistics.median(run[name] for run in found) for name in list(found[0])}
    table(("Phase", "Seconds"), ((name, f"{seconds:.1f}") for name, seconds in phases.items()))
    total = sum(phases.values())
    peer = statistics.median(plain)
    print(f"{total:.1f} s in all, and {peer:.1f} s in plain Python: ratio {total / peer:.2f}")


if __name__ == "__main__":
    main()
