"""What the watcher costs while it waits for a job: `python -m tests.benchmarks.watcher`."""

import tempfile
import time
from pathlib import Path

from tests.promises.seclusion import secluded
from tests.standin import ColabStandIn
from tests.support.sites import Site
from tests.support.waiting import until

SECONDS = 120


def main():
    with (
        tempfile.TemporaryDirectory() as scratch,
        secluded(),
        ColabStandIn() as colab,
        Site(Path(scratch, "home"), colab) as site,
    ):
        with site.manager() as manager:
            code = "import time\nfor step in range(999): print(step); time.sleep(1)"
            manager.detach_cell(code, retries=1)
        watcher = until(site.watcher)
        time.sleep(20)  # It looks more often at first.
        before = sum(watcher.cpu_times()[:2])
        time.sleep(SECONDS)
        share = (sum(watcher.cpu_times()[:2]) - before) / SECONDS
        print(f"{share:.2%} of a core, {watcher.memory_info().rss / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()
