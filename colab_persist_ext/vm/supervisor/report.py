"""The supervisor's view of the runtime, kept in a file so that reading it wakes no kernel."""

import math
import shutil
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from colab_persist_ext.advice import Advice, remedy
from colab_persist_ext.base.drafts import write_atomically
from colab_persist_ext.base.locks import Lock, Rank
from colab_persist_ext.base.logs import logged
from colab_persist_ext.protocol import wire
from colab_persist_ext.protocol.layout import Layout
from colab_persist_ext.protocol.records import Activity, Report, Resources, Sample
from colab_persist_ext.protocol.terms import Terms
from colab_persist_ext.stores.base import Storage
from colab_persist_ext.vm.supervisor import reserve
from colab_persist_ext.vm.supervisor.gate import Gate
from colab_persist_ext.vm.supervisor.jobs.jobs import Jobs
from colab_persist_ext.vm.supervisor.keeper import Keeper
from colab_persist_ext.vm.supervisor.projects.projects import Projects
from colab_persist_ext.vm.supervisor.reserve import Reserve
from colab_persist_ext.vm.supervisor.saving.timer import Timer
from colab_persist_ext.vm.supervisor.warnings import Warnings
from colab_persist_ext.vm.supervisor.watchdog import Watchdog

_SLOW_FLUSH_INTERVALS = 10
_UNUSED_GPU_SECONDS = 600
_MOST_SAMPLES = 160
_GPU_QUERY = [
    "--query-gpu=utilization.gpu,memory.used,memory.total",
    "--format=csv,noheader,nounits",
]
_NO_MOUNT = Advice(
    "Drive does not mount, so checkpoints are not being saved, and files written under its path do "
    "not reach it. Work goes on, and the runtime stays up until that work is saved.",
    remedy("{} tries again,", "save"),
    remedy("and {} fetches files meanwhile.", "get"),
    kind="store_offline",
)


@dataclass
class Reporter:
    _layout: Layout
    _terms: Terms
    _storage: Storage
    _gate: Gate
    _keeper: Keeper
    _reserve: Reserve
    _warnings: Warnings
    _projects: Projects
    _jobs: Jobs
    _timer: Timer
    _watchdog: Watchdog

    def __post_init__(self) -> None:
        self._lock = Lock(Rank.REPORT)  # Owns the file and `reported_work`.
        self._warnings.risks = self._risks
        self.reported_work: tuple[Activity, ...] = ()
        # The thread that runs `measure` replaces the next two.
        self._samples: list[tuple[float, Resources]] = []
        self._gpu_used_at = time.time()
        self.measure()

    def write(self) -> None:
        self._reserve.make_room(reserve.FOR_A_REPORT)
        with self._lock, logged(OSError):
            write_atomically(self._layout.status, wire.dumps(self._report()))

    def measure(self) -> None:
        self._resources = now = _measure(self._layout.content)
        samples = [*self._samples, (time.time(), now)]
        if len(samples) > _MOST_SAMPLES:  # Thin out where they lie closest.
            gaps = [
                later[0] - earlier[0] for earlier, later in zip(samples, samples[2:], strict=False)
            ]
            del samples[gaps.index(min(gaps)) + 1]
        self._samples = samples
        if now.gpu_percent != 0:
            self._gpu_used_at = time.time()

    def _report(self) -> Report:
        storage = self._storage
        if (state := storage.state()) == "broken" and not storage.is_out_of_reach:
            self._warnings.set("store_offline", "Checkpoints are not being saved.", storage.offline)
        else:
            self._warnings.clear("store_offline")
        projects = self._projects.opened() if storage.keeps else []
        heads = [project.head for project in projects]
        self.reported_work = self._gate.activities()
        steps = tuple(map(str, self._projects.steps()))
        return Report(
            store=state,
            activities=self.reported_work,
            checkpoints=tuple(filter(None, heads)),
            checkpoint_seconds=self._timer.interval,
            release_in=self._watchdog.release_in(),
            warnings=self._warnings.current(),
            resources=self._resources,
            lacks_keeper=self._lacks_keeper(),
            steps=steps or (("saving or restoring",) if self._gate.is_closed else ()),
            written_at=time.time(),
            samples=tuple(_as_sample(*pair) for pair in self._samples),
            save_ages=tuple(round(time.time() - at) for p in projects for at in p.save_times),
            seconds_at_risk=self._gate.seconds_of_work_since(
                min((p.safe_until for p in projects), default=math.inf)
            ),
            queued=self._jobs.queued(),
            generations={p.name: self._projects.generation_of(p) for p in self._projects.opened()},
            courses={
                work.id: course
                for work in self.reported_work
                if work.kind in ("cell", "job")
                and (course := self._projects.get(work.project).course_of(work.id))
            },
        )

    def _lacks_keeper(self) -> bool:
        has_job = any(work.kind == "job" for work in self._gate.activities())
        return has_job and not self._keeper.is_alive()

    def _risks(self) -> Iterator[Advice]:
        policy, since = self._terms.policy, self._gate.flushing_since
        warning_age = policy.budget_warning_seconds
        if warning_age is not None and self._terms.age > warning_age:
            text = "Over 80% of the month's budget is spent. At the cap, the runtime is released."
            yield Advice(text, kind="budget")
        if self._storage.is_out_of_reach:
            yield _NO_MOUNT
        if self._reserve.is_in_use:
            yield reserve.WARNING
        if policy.max_units and policy.hourly_rate is None and not policy.max_seconds:
            text = "Colab gave no rate for this runtime, so max_units cannot hold. Set max_seconds."
            yield Advice(text, kind="no_rate")
        if since and time.monotonic() > since + _SLOW_FLUSH_INTERVALS * policy.checkpoint_seconds:
            yield Advice(
                "Drive is slow to take the last save, and the runtime stays up until it has. "
                "Check that Drive has room.",
                remedy("{} fetches files meanwhile.", "get"),
                kind="slow_flush",
            )
        if self._gate.seconds_of_work_since(self._gpu_used_at) > _UNUSED_GPU_SECONDS:
            yield Advice(
                "The GPU has not been used in the last ten minutes of work.",
                remedy("A CPU would be cheaper: {}.", "switch", hardware={"accelerator": "CPU"}),
                kind="gpu_unused",
            )
        if self._lacks_keeper():
            job = next((work.id for work in self._gate.activities() if work.kind == "job"), "ID")
            yield Advice(
                "The kernel that shows Colab that a job runs is gone, so Colab may reclaim the "
                "runtime as idle.",
                remedy("{} starts another.", "job", id=job, follow=True),
                kind="no_keeper",
            )


def _as_sample(taken_at: float, use: Resources) -> Sample:
    age, ram = round(time.time() - taken_at), round(use.ram_used / use.ram_total, 2)
    if not use.gpu_total:
        return Sample(age, ram)
    return Sample(
        age, ram, (use.gpu_percent or 0) / 100, round((use.gpu_used or 0) / use.gpu_total, 2)
    )


def _measure(disk: Path) -> Resources:
    memory, space = psutil.virtual_memory(), shutil.disk_usage(disk)
    machine = (memory.total - memory.available, memory.total, space.used, space.used + space.free)
    try:
        rows = subprocess.check_output(["nvidia-smi", *_GPU_QUERY], text=True, timeout=5)
        percent, used, total = (float(field) for field in rows.splitlines()[0].split(","))
    except (OSError, ValueError, IndexError, subprocess.SubprocessError):
        return Resources(*machine)
    return Resources(*machine, percent, int(used * 2**20), int(total * 2**20))
