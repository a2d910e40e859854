"""`resume`: runs work that was cut off again, as it was started, so that it goes on."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from colab_persist_ext.advice import remedy
from colab_persist_ext.errors import InvalidRequestError
from colab_persist_ext.events import Listener, format_names, notice, warning
from colab_persist_ext.manager.cells.run import Ask
from colab_persist_ext.manager.cells.runner import CellRunner
from colab_persist_ext.manager.jobs import stories
from colab_persist_ext.manager.jobs.endings import Endings
from colab_persist_ext.manager.jobs.following import JobFollower
from colab_persist_ext.manager.jobs.grid import Grid
from colab_persist_ext.manager.jobs.starting import JobStarts, task_in
from colab_persist_ext.manager.jobs.sweeps import Sweeps
from colab_persist_ext.manager.ledger import tries
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.ledger.rows import Allocation, JobRow
from colab_persist_ext.manager.results import Caller, CellResult, Job, Sweep
from colab_persist_ext.manager.settings import Settings
from colab_persist_ext.manager.transfers.work import Recipe, Work, checksum_of


@dataclass
class Resuming:
    _settings: Settings
    _ledger: Ledger
    _jobs: JobFollower
    _endings: Endings
    _starts: JobStarts
    _sweeps: Sweeps
    _cells: CellRunner

    def resume(
        self,
        id: str | None,
        retries: int | None,
        namespace: dict[str, Any],
        ask: Ask | None,
        caller: Caller | None,
        listener: Listener,
    ) -> CellResult | Job | Sweep:
        row = self._jobs.peek(self._jobs.find(id)) if id else self._newest_cut_off()
        self._recipe_of(row)  # Before the lock, which a follower holds for as long as it runs.
        with self._endings.in_charge(row.chain or row.id):
            recipe = self._recipe_of(self._ledger.reread(row))
            if absent := [name for name in recipe.inputs if name not in namespace]:
                names = format_names(absent)
                text = f"These inputs no longer exist here, so the saved ones are used: {names}."
                listener(warning("inputs_absent", text))
            folder = Path(recipe.folder)
            work = self._work_for(
                row,
                recipe,
                inputs={name: namespace[name] for name in recipe.inputs if name in namespace},
                caller=replace(caller or Caller(folder), folder=folder, notebook=recipe.notebook),
                **({} if retries is None else {"retries": retries}),
            )
            _warn_if_edited(recipe, listener)
            text = f"Resuming `{row.label}` in project {row.project!r}."
            listener(notice("resuming_work", text))
            if not (recipe.order.script or recipe.order.is_detached):
                return self._cells.run(recipe.order.code, work, namespace, ask, None, listener)
            return self._run_as_job(work, True, listener)

    def retry(self, row: JobRow, secrets: Mapping[str, str], listener: Listener) -> None:
        """Start the next try of work whose caller has gone. A cell goes on as a job."""
        recipe = self._recipe_of(row)
        if recipe.inputs:
            raise InvalidRequestError(
                f"It was sent {format_names(recipe.inputs)}, which only its notebook has."
            )
        work = self._work_for(
            row,
            recipe,
            caller=Caller(Path(recipe.folder), recipe.notebook),
            retries=row.retries - 1,
            outputs=(),
            is_retry=True,
            environment={**os.environ, **secrets},
        )
        _warn_if_edited(recipe, listener)
        self._run_as_job(work, False, listener, row.request_id)

    def _run_as_job(
        self, work: Work, follow: bool, listener: Listener, request_id: str | None = None
    ) -> Job | Sweep:
        order = work.order
        if order.grid:
            return self._sweeps.run(Grid(order, work.source), work, follow, listener)
        task = task_in(order, listener) if order.script else order.code
        row = self._starts.run(task, work, request_id, follow, listener)
        return stories.describe(self._ledger, row)

    def _newest_cut_off(self) -> JobRow:
        """Work that has been run again since does not count, however that run ended."""
        run_since = set()
        for row in self._ledger.select(JobRow):
            work = row.project, row.label, row.arguments, row.sweep
            is_open = not (work in run_since or row.was_run_again or row.kind == "compute")
            if is_open and (row := self._jobs.peek(row)).status in ("interrupted", "unknown"):
                return row
            run_since.add(work)
        raise InvalidRequestError(
            "No cell, job or sweep is waiting to be resumed.", remedy("{} lists them.", "jobs")
        )

    def _recipe_of(self, row: JobRow) -> Recipe:
        if (later := tries.successor(self._ledger, row)) and later.is_active:
            row = later
        if row.is_active:
            step = remedy("Follow it with {}.", "job", id=row.id, follow=True)
            raise InvalidRequestError(f"Job {row.id} is still {row.status}.", step)
        if row.status == "completed" or row.was_run_again or later:
            how = "completed" if row.status == "completed" else "been run again"
            raise InvalidRequestError(f"Job {row.id} has {how}, so there is nothing to resume.")
        if (recipe := Recipe.read(self._ledger, row.id)) is None:
            raise InvalidRequestError(
                f"How `{row.label}` was started is not on record: it held a secret, or an earlier "
                "release started it.",
                remedy("Run it again yourself, with {}.", retries=1),
            )
        return recipe

    def _work_for(self, row: JobRow, recipe: Recipe, **options: Any) -> Work:
        """The work as it was asked for, on the hardware and the store that it had."""
        target = replace(recipe.target, start=True)
        if had := self._ledger.get(Allocation, row.allocation):
            target = replace(target, hardware=target.hardware or had.hardware, store=had.store)
        return Work(
            self._settings,
            self._ledger,
            target,
            recipe.order,
            resumes=row,
            **(recipe.options | options),
        )


def _warn_if_edited(recipe: Recipe, listener: Listener) -> None:
    path = Path(recipe.order.script)
    if recipe.order.script and path.is_file() and checksum_of(path) != recipe.checksum:
        listener(warning("edited", f"{path.name} has been edited since, and runs as it is now."))
