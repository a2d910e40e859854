"""Measures the checkpoint engine, and prints Markdown tables. Needs Linux or macOS.

    python -m tests.benchmarks.checkpoints [compare] [--restic PATH] [--repeat 6] [--no-tar]
    python -m tests.benchmarks.checkpoints size | files | history | training

Every timed step is a process of its own, so its start-up and its memory count.
"""

import argparse
import itertools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from colab_persist_ext.checkpoints import FolderStore, Repository, SaveOptions, Workspace

MIB = 1 << 20
STEPS = ("First save", "No change", "After one step", "Verified restore")
ENGINE = """
import sys
from pathlib import Path
from colab_persist_ext.checkpoints import FolderStore, Repository, Workspace
action, store, root, cache = sys.argv[1], *map(Path, sys.argv[2:])
repository = Repository(FolderStore(store), "bench")
workspace = Workspace(repository, root, None, cache)
if action == "save":
    workspace.save("final")
    repository.store.sync()  # restic syncs what it writes too.
elif action == "restore":
    workspace.restore()
elif action == "prune":
    repository.prune(workspace.head.snapshot, now=workspace.head.created_at + 7200)
else:
    getattr(repository, action)()
"""
TRAINER = """
import os, time
while True:
    sum(range(100_000))
    os.write(1, b"%f\\n" % time.time())
"""


class Cost(NamedTuple):
    seconds: float
    cpu: float
    peak_mib: float
    bytes: int
    objects: int

    def cells(self):
        times = f"{self.seconds:.2f}", f"{self.cpu:.2f}", f"{self.peak_mib:.0f}"
        return *times, f"{self.bytes / MIB:.2f}", str(self.objects)


COLUMNS = ("Seconds", "CPU seconds", "Peak MiB", "MiB written", "Objects")


def measure(command, store, **options):
    def objects():
        return {path: path.stat().st_size for path in store.rglob("*") if path.is_file()}

    before = objects()
    os.sync()
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, **options)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{command[0]} failed with status {process.returncode}")
    new = [size for path, size in objects().items() if path not in before]
    peak = usage.ru_maxrss / (MIB if sys.platform == "darwin" else 1024)
    return Cost(seconds, usage.ru_utime + usage.ru_stime, peak, sum(new), len(new))


class Engine:
    def __init__(self, folder):
        self.folder = folder
        # An installed package has its bytecode, whatever this environment says about writing it.
        self.environment = {**os.environ, "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
        self.environment.pop("PYTHONDONTWRITEBYTECODE", None)
        warm_up = "import colab_persist_ext.checkpoints, pyfastcdc, zstandard"
        subprocess.run([sys.executable, "-c", warm_up], env=self.environment, check=True)

    def run(self, action, root, cache="cache"):
        store = self.folder / "store"
        command = [sys.executable, "-c", ENGINE, action, store, root, self.folder / cache]
        return measure(command, store, env=self.environment)

    def save(self, root):
        return self.run("save", root)

    def restore(self, target):
        return self.run("restore", target, "other-cache")


class Command(Engine):
    """What users run, with all its imports."""

    def __init__(self, folder):
        super().__init__(folder)
        self.environment["COLAB_PERSIST_HOME"] = str(folder / "home")
        (folder / "empty").mkdir(parents=True)
        self.run("save", "--from", folder / "empty", store="warm-up")

    def run(self, *arguments, store="store"):
        program = Path(sys.executable).with_name("colab-persist")
        command = [program, *arguments, "--store", self.folder / store]
        return measure(
            command, self.folder / store, env=self.environment, stderr=subprocess.DEVNULL
        )

    def save(self, root):
        return self.run("save", "--from", root)

    def restore(self, target):
        return self.run("restore", "--to", target)


class Restic:
    def __init__(self, folder, program):
        self.store = folder / "store"
        self.command = [program, "--quiet", "--repo", self.store, "--cache-dir", folder / "cache"]
        self.run("init")

    def run(self, *arguments, cwd=None):
        environment = {**os.environ, "RESTIC_PASSWORD": "benchmark"}
        return measure([*self.command, *arguments], self.store, env=environment, cwd=cwd)

    def save(self, root):
        return self.run("backup", ".", cwd=root)

    def restore(self, target):
        # restic checks each blob as it decrypts it; --verify would read the files a second time.
        return self.run("restore", "latest", "--target", target)


class Tar:
    def __init__(self, folder):
        self.store = folder
        self.store.mkdir(parents=True)
        self.count = 0

    def save(self, root):
        self.count += 1
        return measure(["tar", "-czf", self.store / f"{self.count}", "-C", root, "."], self.store)

    def restore(self, target):
        target.mkdir()
        return measure(["tar", "-xzf", self.store / f"{self.count}", "-C", target], self.store)


def workload(*arguments):
    # In a process of its own, since children inherit this one's peak memory.
    subprocess.run([sys.executable, "-m", "tests.benchmarks.workload", *arguments], check=True)


def four_steps(tools, root, mutate):
    """Take each step with every tool before the next step, so that all meet the same noise."""
    for step in STEPS:
        if step == "After one step":
            mutate()
        for name, tool in tools.items():
            if step != "Verified restore":
                yield step, name, tool.save(root)
                continue
            target = root.with_name("restored")
            yield step, name, tool.restore(target)
            subprocess.run(["diff", "-rq", root, target], check=True)
            shutil.rmtree(target)


def table(header, rows):
    for row in (header, ["---"] * len(header)):
        print("|", " | ".join(row), "|")
    for row in rows:
        print("|", " | ".join(row), "|", flush=True)
    print()


def compare(scratch, options):
    program = shutil.which(options.restic) or sys.exit("Install restic, or pass --restic PATH.")
    runs = defaultdict(list)
    for index in range(options.repeat):
        folder = scratch / str(index)
        root = folder / "workspace"
        workload("make", root, f"--scale={options.scale}")
        tools = {"ours": Command(folder / "ours"), "restic": Restic(folder / "restic", program)}
        if index % 2:  # The tool that goes second finds memory that the first has just freed.
            tools = dict(reversed(tools.items()))
        if options.tar and index == 0:
            tools["tar.gz"] = Tar(folder / "tar")
        for step, name, cost in four_steps(tools, root, lambda at=root: workload("mutate", at)):
            runs[step, name].append(cost)
        shutil.rmtree(folder)
    costs = {
        key: Cost(*map(statistics.median_low, zip(*found, strict=True)))
        for key, found in runs.items()
    }
    table(("Step", "Tool", *COLUMNS), ((*key, *cost.cells()) for key, cost in costs.items()))

    def ratios(step):
        ours, theirs = costs[step, "ours"], costs[step, "restic"]
        pairs = zip(runs[step, "ours"], runs[step, "restic"], strict=True)
        each = ", ".join(f"{a.seconds / b.seconds:.2f}" for a, b in pairs)
        size = f"{ours.bytes / theirs.bytes:.3f}" if ours.bytes else "none"
        time_and_cpu = (f"{ours[field] / theirs[field]:.3f}" for field in (0, 1))
        return step, *time_and_cpu, size, each

    table(("Against restic", "Time", "CPU", "Bytes", "Time in each run"), map(ratios, STEPS))


def size(scratch, options):
    def rows(scale):
        root = scratch / "run/workspace"
        workload("make", root, f"--scale={scale}")
        tools = {f"{scale:g}": Engine(scratch / "run")}
        for step, name, cost in four_steps(tools, root, lambda: workload("mutate", root)):
            yield name, step, *cost.cells()
        shutil.rmtree(scratch / "run")

    scales = (options.scale, 10 * options.scale)
    table(("Scale", "Step", *COLUMNS), (row for scale in scales for row in rows(scale)))


def files(scratch, options):
    def rows(count):
        root = scratch / f"{count}/workspace"
        for index in range(count):
            (root / f"{index // 200}").mkdir(parents=True, exist_ok=True)
            (root / f"{index // 200}/{index}.txt").write_text(f"sample {index}\n" * 20)
        tools = {run: Command(root.parent / str(run)) for run in range(options.repeat)}
        steps = four_steps(tools, root, lambda: (root / "0/0.txt").write_text(""))
        for step, runs in itertools.groupby(steps, lambda found: found[0]):
            costs = zip(*(cost for _, _, cost in runs), strict=True)
            yield f"{count:,}", step, *Cost(*map(statistics.median_low, costs)).cells()

    counts = (round(20_000 * options.scale), round(200_000 * options.scale))
    table(("Files", "Step", *COLUMNS), (row for count in counts for row in rows(count)))


def history(scratch, options):
    def rows(count):
        engine, root = Engine(scratch / str(count)), scratch / f"{count}/workspace"
        root.mkdir(parents=True)
        repository = Repository(FolderStore(engine.folder / "store"), "bench")
        workspace = Workspace(repository, root, None, engine.folder / "cache")
        for index in range(count):
            (root / f"result-{index}.bin").write_bytes(os.urandom(2048))
            workspace.save("timed")
        (root / "one-more").write_bytes(os.urandom(2048))
        yield f"{count:,}", "save", *engine.save(root).cells()
        yield f"{count:,}", "restore", *engine.restore(root.with_name("restored")).cells()
        for action in ("listing", "verify", "prune"):
            yield f"{count:,}", action, *engine.run(action, root).cells()

    counts = (round(100 * options.scale), round(1000 * options.scale))
    table(("Checkpoints", "Call", *COLUMNS), (row for count in counts for row in rows(count)))


def training(scratch, options):
    """Count the steps that busy loops make while a save runs, against their rate just before."""
    root = scratch / "workspace"
    workload("make", root, f"--scale={options.scale}")
    repository = Repository(FolderStore(scratch / "store"), "bench")
    workspace = Workspace(repository, root, None, scratch / "cache")
    workspace.save("timed")

    def row(loops, low_priority):
        workload("mutate", root)
        workspace.options = SaveOptions(low_priority=low_priority)
        with tempfile.TemporaryFile("a+") as log:
            command = [sys.executable, "-c", TRAINER]
            trainers = [subprocess.Popen(command, stdout=log) for _ in range(loops)]
            try:
                time.sleep(4)
                start = time.time()
                workspace.save("timed")
                seconds = time.time() - start
            finally:
                for trainer in trainers:
                    trainer.kill()
                    trainer.wait()
            log.seek(0)
            steps = [float(line) - start for line in log if line.endswith("\n")]
        before = sum(-3 <= at < 0 for at in steps) / 3
        slowdown = 1 - sum(0 <= at < seconds for at in steps) / seconds / before
        priority = "low" if low_priority else "normal"
        return (
            str(loops),
            priority,
            f"{seconds:.1f}",
            f"{slowdown:.0%}",
            f"{slowdown * seconds:.2f}",
        )

    table(
        ("Busy loops", "Priority", "Save, seconds", "Slowdown meanwhile", "Seconds lost"),
        (row(loops, low) for loops in (1, os.cpu_count()) for low in (False, True)),
    )


def main():
    scenarios = {run.__name__: run for run in (compare, size, files, history, training)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("scenario", nargs="?", choices=scenarios, default="compare")
    parser.add_argument("--scale", type=float, default=1.0, help="1 is about 1 GiB")
    parser.add_argument("--repeat", type=int, default=6, help="runs to take the median of")
    parser.add_argument("--restic", default="restic", help="the restic program")
    parser.add_argument("--no-tar", dest="tar", action="store_false", help="skip the slow tar.gz")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        scenarios[options.scenario](Path(scratch), options)


if __name__ == "__main__":
    main()
