"""`resume`: runs work that was cut off again, as it was started, so that it goes on."""

import itertools
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from colab_persist_ext.advice import remedy
from colab_persist_ext.errors import CellError, InvalidRequestError
from colab_persist_ext.events import Listener, format_names, notice, warning
from colab_persist_ext.manager.cells.run import Ask
from colab_persist_ext.manager.cells.runner import CellRunner
from colab_persist_ext.manager.jobs import stories
from colab_persist_ext.manager.jobs.endings import Endings
from colab_persist_ext.manager.jobs.following import JobFollower
from colab_persist_ext.manager.jobs.grid import Grid
from colab_persist_ext.manager.jobs.starting import JobStarts, task_in
from colab_persist_ext.manager.jobs.sweeps import Sweeps
from colab_persist_ext.manager.ledger import queues, tries
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.ledger.rows import Allocation, JobRow
from colab_persist_ext.manager.results import Caller, CellResult, Job, QueuedCell, Sweep
from colab_persist_ext.manager.settings import Settings
from colab_persist_ext.manager.transfers.work import Recipe, Work, checksum_of, new_id
from colab_persist_ext.protocol.records import label_of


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
        self._jobs.catch_up()
        row = self._jobs.peek(self._jobs.find(id)) if id else self._newest_cut_off()
        self._recipe_of(row)  # Before the lock, which a follower holds for as long as it runs.
        with self._endings.in_charge(row.chain or row.id):
            recipe = self._recipe_of(self._ledger.reread(row))
            if absent := [name for name in recipe.inputs if name not in namespace]:
                names = format_names(absent)
                text = f"These inputs no longer exist here, so the saved ones are used: {names}."
                listener(warning("inputs_absent", text))
            folder = Path(recipe.folder)
            caller = replace(caller or Caller(folder), folder=folder, notebook=recipe.notebook)
            inputs = {name: namespace[name] for name in recipe.inputs if name in namespace}
            options: dict[str, Any] = {} if retries is None else {"retries": retries}
            _warn_if_edited(recipe, listener)
            text = f"Resuming `{row.label}` in project {row.project!r}."
            listener(notice("resuming_work", text))
            work, behind = self._first_of_queue(
                row, recipe, caller, listener, inputs=inputs, **options
            )
            if recipe.order.script or recipe.order.is_detached:
                return self._run_as_job(work, True, listener)
            result = self._cells.run(work.order.code, work, namespace, ask, None, listener)
        if behind and not self._ledger.reread(row).was_run_again:  # It had completed after all.
            return self._resume_next(row, retries, namespace, ask, caller, listener) or result
        for number, cell in enumerate(behind, 1):
            listener(notice("resuming_queue", f"Running `{label_of(cell.code)}`, queued next."))
            own = replace(caller, request=cell.key, queued=partial(iter, behind[number:]))
            work = self._work_for(row, recipe.for_queued(cell), False, caller=own, **options)
            with self._endings.in_charge(work.chain):
                result = self._cells.run(cell.code, work, namespace, ask, None, listener)
        return result

    def retry(self, row: JobRow, secrets: Mapping[str, str], listener: Listener) -> None:
        """Start the next try of work whose caller has gone. A cell goes on as a job."""
        recipe = self._recipe_of(row)
        if recipe.inputs:
            raise InvalidRequestError(
                f"It was sent {format_names(recipe.inputs)}, which only its notebook has."
            )
        work, _ = self._first_of_queue(
            row,
            recipe,
            Caller(Path(recipe.folder), recipe.notebook),
            listener,
            retries=row.retries - 1,
            outputs=(),
            is_retry=True,
            environment={**os.environ, **secrets},
        )
        _warn_if_edited(recipe, listener)
        self._run_as_job(work, False, listener, row.request_id)

    def _first_of_queue(
        self, row: JobRow, recipe: Recipe, caller: Caller, listener: Listener, **options: Any
    ) -> tuple[Work, list[QueuedCell]]:
        """The work to go on with, and the cells that were queued behind it.

        That is `row`, unless Drive lost the saves of the cells before it in its queue.
        """
        work = self._work_for(row, recipe, True, caller=caller, **options)
        cells = queues.read(self._ledger, row.id)
        if not row.was_cut_off:
            return work, []
        if not cells:
            self._require_earlier_work(row, recipe, work, listener)
            return work, []
        start = at = [cell.id for cell in cells].index(row.id)
        lost = self._ledger.get(Allocation, row.allocation)
        while lost and lost.storage.writes_back and start and cells[start].goes_on:
            before = cells[start - 1]
            if not (before.goes_on and before.code):
                break
            if self._endings.has_work_of(before.id, work, listener):
                break
            start -= 1
        if start == 0:
            self._require_earlier_work(row, recipe, work, listener)
        if start < at:
            labels = format_names([f"`{label_of(cell.code)}`" for cell in cells[start:at]])
            text = f"The reclaim took the work of earlier cells, so they run again first: {labels}."
            listener(notice("replaying", text))
            recipe = recipe.for_queued(cells[start])
        for n, cell in enumerate(cells):  # Cells that run again share the retries that are left.
            if work.is_retry and (n <= at or cell.is_retry):
                cells[n] = replace(cell, retries=work.retries, is_retry=True)
        behind = [replace(cell, key=new_id(), id="") for cell in cells[start + 1 :]]
        if not all(cell.code for cell in behind):
            behind = list(itertools.takewhile(lambda cell: cell.code, behind))
            text = "A later cell held a secret, and is not on record. Run the notebook from there."
            listener(warning("queue_cut_short", text))
        if behind:
            caller = replace(caller, queued=partial(iter, behind))
        return self._work_for(row, recipe, True, caller=caller, **options), behind

    def _require_earlier_work(
        self, row: JobRow, recipe: Recipe, work: Work, listener: Listener
    ) -> None:
        """Only the notebook had the code of the cells before, so nobody here can run them again."""
        lost = self._ledger.get(Allocation, row.allocation)
        if not (recipe.after and lost and lost.storage.writes_back):
            return
        if not any(self._endings.has_work_of(id, work, listener) for id in (recipe.after, row.id)):
            raise CellError(
                f"The reclaim took the work of the cells before `{row.label}`, so it cannot go on "
                "alone. Run the notebook again."
            )

    def _resume_next(
        self,
        row: JobRow,
        retries: int | None,
        namespace: dict[str, Any],
        ask: Ask | None,
        caller: Caller,
        listener: Listener,
    ) -> CellResult | Job | Sweep | None:
        """Go on with the first cell behind `row` that did not complete, if there is one."""
        row = self._ledger.reread(row)
        while row.status == "completed":
            if (later := self._ledger.get(JobRow, row.next)) is None:
                return None
            row = self._jobs.peek(later)
        if not row.was_cut_off:
            text = f"The later cell `{row.label}` is {row.status}, so nothing was left to resume."
            raise CellError(text, remedy("{} shows its output.", "job", id=row.id))
        return self.resume(row.id, retries, namespace, ask, caller, listener)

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
            if is_open and (row := self._jobs.peek(row)).was_cut_off:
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

    def _work_for(self, row: JobRow, recipe: Recipe, resumes: bool, **options: Any) -> Work:
        """The work as it was asked for, on the hardware and the store that it had."""
        target = replace(recipe.target, start=True)
        if had := self._ledger.get(Allocation, row.allocation):
            target = replace(target, hardware=target.hardware or had.hardware, store=had.store)
        return Work(
            self._settings,
            self._ledger,
            target,
            recipe.order,
            resumes=row if resumes else None,
            **(recipe.options | options),
        )


def _warn_if_edited(recipe: Recipe, listener: Listener) -> None:
    path = Path(recipe.order.script)
    if recipe.order.script and path.is_file() and checksum_of(path) != recipe.checksum:
        listener(warning("edited", f"{path.name} has been edited since, and runs as it is now."))
