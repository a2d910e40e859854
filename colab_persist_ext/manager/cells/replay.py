"""Makes sure that a cell with `--retries` finds the work of the cells before it, after any reclaim.

The project is saved before each such cell. On the Drive mount a save is certain only after a flush,
which takes too long to make before every cell of a notebook. So only the first of a row of such
cells waits for one. If a reclaim takes the later saves, the cells that they held are run again.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from colab_persist_ext.base import logs
from colab_persist_ext.errors import CellError
from colab_persist_ext.events import Event, Listener, Output, format_names, notice
from colab_persist_ext.manager.connection.runtime import Runtime
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.ledger.rows import Allocation, JobRow
from colab_persist_ext.manager.ledger.states import State
from colab_persist_ext.manager.lifecycle.runtimes import CutOffError
from colab_persist_ext.manager.transfers.work import Work
from colab_persist_ext.protocol.records import REPLAYABLE_CELLS, CellOutcome, label_of

Ended = tuple[JobRow, CellOutcome]
Run = Callable[[Runtime, str, Work, Listener], Ended]  # Runs a cell's code.


@dataclass
class _Finished:
    id: str
    allocation: Allocation
    code: str
    work: Work
    ending: str

    @property
    def label(self) -> str:
        return f"`{logs.hidden.mask(label_of(self.code))}`"


class Replay:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        # By project. A kernel runs one cell at a time, so only that cell's thread is at its list.
        self._rows: dict[str, list[_Finished]] = {}

    def note(self, id: str, runtime: Runtime, code: str, work: Work, outcome: CellOutcome) -> None:
        is_repeatable = work.retries and outcome.status in ("ok", "error") and not outcome.stopped
        if is_repeatable and work.project in self._rows:
            cell = _Finished(id, runtime.allocation, code, work, _ending(outcome))
            self._rows[work.project].append(cell)
        else:
            self.forget(work.project)

    def forget(self, project: str) -> None:
        """Something has happened in the project that running cells again would not repeat."""
        self._rows.pop(project, None)

    def secure(self, runtime: Runtime, work: Work, run: Run, listener: Listener) -> None:
        """Before a cell with retries: make up for what a reclaim took, and save."""
        row = self._rows.setdefault(work.project, [])
        states = {self._ledger.reread(cell.allocation).state for cell in row}
        if State.LOST in states and (held := work.save_first(runtime, False, listener)) is not None:
            last_held = max((n for n, cell in enumerate(row, 1) if cell.id in held), default=0)
            if lacking := row[last_held:]:
                self._run_again(runtime, lacking, run, listener)
        starts_a_row = states != {State.ACTIVE} or len(row) >= REPLAYABLE_CELLS
        if work.save_first(runtime, starts_a_row, listener) is None:
            self.forget(work.project)  # An older release's checkpoints do not list their cells.
        elif starts_a_row:
            row.clear()
        work.recipe = replace(work.recipe, after=row[-1].id if row else "")

    def _run_again(
        self, runtime: Runtime, cells: list[_Finished], run: Run, listener: Listener
    ) -> None:
        def without_output(event: Event) -> None:
            if not isinstance(event, Output):
                listener(event)

        labels = format_names([cell.label for cell in cells])
        text = f"The reclaim took the work of earlier cells, so they run again first: {labels}."
        listener(notice("replaying", text))
        for cell in cells:
            try:
                again, outcome = run(runtime, cell.code, cell.work, without_output)
            except CutOffError as error:  # How this one ended says nothing of the cell that waits.
                raise CutOffError(error) from None
            cell.id = again.id
            if (ending := _ending(outcome)) != cell.ending:
                self.forget(cell.work.project)
                raise CellError(
                    f"The cell {cell.label} ran again after a reclaim, and ended differently "
                    f"({ending}). No later cell was run. Run them again from that one."
                )


def _ending(outcome: CellOutcome) -> str:
    return outcome.stopped or outcome.ename or outcome.status
