"""`resume`: runs work that was cut off again, as it was started, so that it goes on."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from colab_persist_ext.advice import remedy
from colab_persist_ext.errors import InvalidRequestError
from colab_persist_ext.events import Listener, format_names, notice, warning
from colab_persist_ext.manager.cells.run import Ask
from colab_persist_ext.manager.cells.runner import CellRunner
from colab_persist_ext.manager.jobs.following import JobFollower
from colab_persist_ext.manager.jobs.grid import Grid
from colab_persist_ext.manager.jobs.starting import JobStarts, task_in
from colab_persist_ext.manager.jobs.sweeps import Sweeps
from colab_persist_ext.manager.ledger import job_logs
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
        recipe = self._recipe_of(row)
        work = self._work_for(row, recipe, retries, namespace, caller, listener)
        order, path = recipe.order, Path(recipe.order.script)
        if order.script and path.is_file() and checksum_of(path) != recipe.checksum:
            listener(
                warning("edited", f"{path.name} has been edited since, and runs as it is now.")
            )
        listener(notice("resuming_work", f"Resuming `{row.label}` in project {row.project!r}."))
        if order.grid:
            return self._sweeps.run(Grid(order, work.source), work, True, listener)
        if not (order.script or order.is_detached):
            return self._cells.run(order.code, work, namespace, ask, None, listener)
        job = task_in(order, listener) if order.script else order.code
        return job_logs.describe(self._ledger, self._starts.run(job, work, None, listener))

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
        if row.is_active:
            step = remedy("Follow it with {}.", "job", id=row.id, follow=True)
            raise InvalidRequestError(f"Job {row.id} is still {row.status}.", step)
        if row.status == "completed" or row.was_run_again:
            how = "been run again" if row.was_run_again else "completed"
            raise InvalidRequestError(f"Job {row.id} has {how}, so there is nothing to resume.")
        if (recipe := Recipe.read(self._ledger, row.id)) is None:
            raise InvalidRequestError(
                f"How `{row.label}` was started is not on record: it held a secret, or an earlier "
                "release started it.",
                remedy("Run it again yourself, with {}.", retries=1),
            )
        return recipe

    def _work_for(
        self,
        row: JobRow,
        recipe: Recipe,
        retries: int | None,
        namespace: dict[str, Any],
        caller: Caller | None,
        listener: Listener,
    ) -> Work:
        allocation = self._ledger.get(Allocation, row.allocation)
        hardware = recipe.target.hardware or (allocation.hardware if allocation else None)
        if absent := [name for name in recipe.inputs if name not in namespace]:
            text = (
                f"Not here to be sent again, so as the checkpoint has them: {format_names(absent)}."
            )
            listener(warning("inputs_absent", text))
        options: dict[str, Any] = recipe.options | ({} if retries is None else {"retries": retries})
        folder = Path(recipe.folder)
        return Work(
            self._settings,
            self._ledger,
            replace(recipe.target, hardware=hardware, start=True),
            recipe.order,
            inputs={name: namespace[name] for name in recipe.inputs if name in namespace},
            caller=replace(caller or Caller(folder), folder=folder, notebook=recipe.notebook),
            resumes=row.id,
            **options,
        )
