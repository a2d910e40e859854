"""Deals a grid's unfinished trials out to runtimes, one job for each, and gathers the results.

Two runtimes cannot write one project, so each further runtime works on a copy of it. Each run
of a sweep makes new copies, so that all its trials find the same files. Only a run that was cut off
is continued in the copies that it had.
"""

import copy
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from colab_persist_ext.advice import remedy
from colab_persist_ext.base.logs import logged
from colab_persist_ext.checkpoints import Checkpoint, Repository, Store
from colab_persist_ext.errors import (
    ColabPersistError,
    ConsentError,
    InvalidRequestError,
    ProviderError,
    RuntimeBusyError,
)
from colab_persist_ext.events import Listener, format_count, ignore, notice, warning
from colab_persist_ext.manager.connection.runtime import Runtime
from colab_persist_ext.manager.jobs.endings import Endings
from colab_persist_ext.manager.jobs.following import JobFollower
from colab_persist_ext.manager.jobs.grid import Grid
from colab_persist_ext.manager.jobs.starting import JobStarts
from colab_persist_ext.manager.ledger import job_logs
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.ledger.rows import JobRow
from colab_persist_ext.manager.ledger.states import LIVE
from colab_persist_ext.manager.lifecycle.machines import Machines
from colab_persist_ext.manager.lifecycle.runtimes import CutOffError, Runtimes
from colab_persist_ext.manager.lifecycle.stopping import Stopping
from colab_persist_ext.manager.lifecycle.workspaces import Workspaces
from colab_persist_ext.manager.results import Sweep
from colab_persist_ext.manager.transfers.reading import FileSource, Reading, StoredFiles
from colab_persist_ext.manager.transfers.work import Work, new_id
from colab_persist_ext.protocol import calls
from colab_persist_ext.protocol.records import ACTIVE, FINISHED, SweepPlan, TrialRecord

MAX_RUNTIMES = 8
MAX_PARALLEL = 64


@dataclass
class Sweeps:
    _ledger: Ledger
    _machines: Machines
    _runtimes: Runtimes
    _workspaces: Workspaces
    _stopping: Stopping
    _starts: JobStarts
    _jobs: JobFollower
    _endings: Endings
    _reading: Reading
    _copy_project: Callable[[str, str, str, Listener], Checkpoint]
    _remove_project: Callable[[str, Listener], object]

    def run(self, grid: Grid, work: Work, follow: bool, listener: Listener) -> Sweep:
        order = work.order
        if not (1 <= order.parallel <= MAX_PARALLEL and 1 <= order.runtimes <= MAX_RUNTIMES):
            raise InvalidRequestError(
                f"A sweep runs 1 to {MAX_PARALLEL} trials at once, on 1 to {MAX_RUNTIMES} runtimes."
            )

        last_try: list[JobRow] = []
        if work.is_retry and (lost := self._ledger.get(JobRow, work.resumes)):
            alike = {"chain": lost.chain, "resumes": lost.resumes, "sweep": grid.key}
            last_try = self._ledger.select(JobRow, **alike)

        def attempt(lost: str, is_last: bool) -> Sweep:
            known, last_try[:] = self._start_what_is_left(grid, work, last_try, not lost, listener)
            rows = self._follow(last_try, listener) if follow else last_try
            if not is_last and (cut_off := list(filter(self._endings.may_be_reclaimed, rows))):
                raise CutOffError(work=cut_off[0].id)
            known |= {trial.id: _as_it_stands(trial, row) for row in rows for trial in row.trials}
            described = tuple(job_logs.describe(self._ledger, row) for row in rows)
            return Sweep(tuple(known[trial.id] for trial in grid.trials), described)

        # Each try asks the checkpoints which trials have finished, so it needs no other look.
        return self._endings.with_retries(work, attempt, None, listener)

    def _start_what_is_left(
        self, grid: Grid, work: Work, last_try: list[JobRow], is_first: bool, listener: Listener
    ) -> tuple[dict[str, TrialRecord], list[JobRow]]:
        """Returns the trials that have finished, and the jobs that have the others."""
        runtimes = work.order.runtimes
        earlier = [
            self._jobs.peek(row)
            for row in self._ledger.select(JobRow, sweep=grid.key)
            if self._is_ours(row, grid, work)
        ]
        if active := [row for row in earlier if row.is_active]:
            raise RuntimeBusyError(
                "This sweep is running.",
                remedy("Follow it with {}.", "job", id=active[0].id, follow=True),
            )
        earlier = [row for row in earlier if row.created_at >= work.order.since]
        saved = (
            trial
            for row in reversed(earlier)
            if row.checkpoint and "reclaimed" not in row.troubles
            for trial in row.trials
        )
        done = {trial.id: trial for trial in saved if trial.status in FINISHED}
        rows: list[JobRow] = []
        if waiting := sum(trial.id not in done for trial in grid.trials):
            if runtimes > 1:
                self._machines.require_paid_balance("several runtimes for one sweep")
            rows = self._deal(grid, work, min(runtimes, waiting), done, earlier, last_try, listener)
        for project in {trial.project for trial in done.values()}:
            done |= self._without_outputs(project, list(done.values()), work, listener)
        if is_first and (skipped := sum(trial.id in done for trial in grid.trials)):
            text = f"{format_count(skipped, 'trial')} of this code had finished already."
            listener(notice("trials_finished", text, remedy("{} runs them all.", again=True)))
        return done, rows

    def _deal(
        self,
        grid: Grid,
        work: Work,
        count: int,
        done: dict[str, TrialRecord],
        earlier: list[JobRow],
        last_try: list[JobRow],
        listener: Listener,
    ) -> list[JobRow]:
        """`done` gains the trials that the projects' checkpoints know to have finished."""
        ready: dict[str, tuple[Work, Runtime]] = {}
        rows, earlier_jobs = [], {row.id for row in earlier}
        try:
            self._gather(grid, work, count, _unfinished_copies(earlier, work), ready, listener)
            for share, runtime in ready.values():
                for trial in runtime.control.call(calls.FinishedTrials(share.project, grid.key)):
                    if not work.order.since or trial.job in earlier_jobs:
                        done[trial.id] = trial
            if last_try and not any(self._ledger.reread(row).may_be_reclaimed for row in last_try):
                return last_try  # The restores have shown that something else ended it.
            waiting = [trial for trial in grid.trials if trial.id not in done]
            shares = list(ready.values())
            for n, (share, _) in enumerate(shares[: len(waiting)]):
                plan = SweepPlan(grid.key, tuple(waiting[n :: len(shares)]), work.order.parallel)
                row = self._starts.start(replace(grid.script, sweep=plan), share, None, listener)
                del ready[share.target.runtime]
                rows.append(self._ledger.update(row, trials=plan.queued(share.project)))
        finally:
            for share, runtime in ready.values():
                if share.stop:
                    self._stopping.stop_after_failure(runtime.allocation, listener)
        return rows

    def _gather(
        self,
        grid: Grid,
        work: Work,
        count: int,
        unfinished: list[str],
        ready: dict[str, tuple[Work, Runtime]],
        listener: Listener,
    ) -> None:
        def prepare(share: Work, runtime: Runtime) -> None:
            ready[share.target.runtime] = share, runtime
            runtime.control.release.require(calls.FinishedTrials)
            share.lend_secrets(runtime)
            self._workspaces.prepare(runtime, share.project, listener, False, share.in_content)

        self._runtimes.with_runtime(work.target, partial(prepare, work), listener)
        first = ready[work.target.runtime][1].allocation
        if count > 1:
            self._stopping.save(first.name, "before a sweep", listener)
        for n in range(2, count + 1):
            share = copy.copy(work)
            is_new = not unfinished
            share.project = _copy_prefix(work, grid) + new_id()[:4] if is_new else unfinished.pop()
            share.stop = True
            hardware = work.target.hardware or first.hardware
            share.target = replace(
                work.target,
                runtime=f"sweep-{grid.key}-{n}",
                project=share.project,
                hardware=hardware,
                start=True,
                wait=0,
            )
            if is_new:
                self._copy_project(work.project, share.project, "latest", listener)
            try:
                self._runtimes.with_runtime(share.target, partial(prepare, share), listener)
            except (ProviderError, ConsentError) as error:
                text = f"The sweep goes on with {format_count(n - 1, 'runtime')}."
                listener(warning("fewer_runtimes", error, text))
                if is_new:
                    with logged(ColabPersistError):
                        self._remove_project(share.project, ignore)
                return

    def _without_outputs(
        self, project: str, trials: list[TrialRecord], work: Work, listener: Listener
    ) -> dict[str, TrialRecord]:
        """The project's finished trials whose folders are known to have been deleted since."""
        trials = [trial for trial in trials if trial.project == project and trial.folder]

        def deleted(source: FileSource) -> list[TrialRecord]:
            left = source.scan(trials[0].folder.rpartition("/")[0]).entries
            folders = {entry.path.partition("/")[0] for entry in left}
            return [trial for trial in trials if trial.id not in folders]

        def deleted_from(store: Store) -> list[TrialRecord]:
            repository = Repository(store, project)
            is_removed = not repository.inventory().manifests
            return trials if is_removed else deleted(StoredFiles(repository, "latest"))

        holders = [each.name for each in self._ledger.allocations(LIVE) if project in each.projects]
        gone: list[TrialRecord] = []
        with logged(ColabPersistError):  # The store may be out of reach.
            if trials and holders:
                gone = self._reading.files(holders[0], project, None, deleted, listener)
            elif trials:
                location = self._reading.store_of(work.target.runtime, project)
                gone = self._reading.store(location, project, "look", deleted_from, listener)
        return {trial.id: trial.without_outputs() for trial in gone}

    def _follow(self, rows: list[JobRow], listener: Listener) -> list[JobRow]:
        """All at once, since a runtime whose job nobody follows leaves before it can be asked."""

        def follow(row: JobRow) -> None:
            with logged(ColabPersistError):  # Its row tells how it stands.
                self._jobs.follow(row, listener)

        others = [threading.Thread(target=follow, args=(row,), daemon=True) for row in rows[1:]]
        for thread in others:
            thread.start()
        for row in rows[:1]:
            self._jobs.follow(row, listener)
        for thread in others:
            thread.join()
        return list(map(self._ledger.reread, rows))

    def _is_ours(self, row: JobRow, grid: Grid, work: Work) -> bool:
        return row.project == work.project or row.project.startswith(_copy_prefix(work, grid))


def _copy_prefix(work: Work, grid: Grid) -> str:
    return f"{work.project[:50]}-{grid.key}-"


def _unfinished_copies(earlier: list[JobRow], work: Work) -> list[str]:
    """The copies whose newest job was cut off. Their checkpoints know how far it had come."""
    newest = {row.project: row for row in reversed(earlier) if row.project != work.project}
    return [name for name, row in newest.items() if row.was_cut_off]


def _as_it_stands(trial: TrialRecord, row: JobRow) -> TrialRecord:
    is_cut_off = trial.status in ACTIVE and not row.is_active
    return replace(trial, status=row.status) if is_cut_off else trial
