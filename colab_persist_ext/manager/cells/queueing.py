"""Hands a runtime the cells that wait behind a long one, so that they run with no client too."""

import itertools
import re
from dataclasses import dataclass, field, replace

from colab_persist_ext.base.logs import logged
from colab_persist_ext.errors import ColabPersistError, RuntimeLostError
from colab_persist_ext.events import format_count, notice
from colab_persist_ext.manager.cells.recent import WatchedCell
from colab_persist_ext.manager.connection.runtime import Runtime
from colab_persist_ext.manager.jobs.following import JobFollower
from colab_persist_ext.manager.ledger import queues
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.ledger.job_states import JobChange
from colab_persist_ext.manager.ledger.rows import JobRow, Spell
from colab_persist_ext.manager.results import QueuedCell
from colab_persist_ext.manager.transfers.work import Work, new_id
from colab_persist_ext.protocol import calls
from colab_persist_ext.protocol.records import MOST_QUEUED_CELLS, CellRequest

_ASKS_A_PERSON = re.compile(
    r"(?<![\w.])(input|breakpoint)\(|%debug\b"
    r"|\b(getpass|set_trace|files\.upload|authenticate_user|notebook_login)\("
)


@dataclass(frozen=True)
class Turn:
    """A cell that its runtime was handed earlier, and may have begun."""

    runtime: Runtime
    generation: str
    id: str


@dataclass
class _Handed:
    runtime: Runtime
    project: str
    generation: str
    cells: list[QueuedCell]  # The cell that led the queue, and all that have followed it.
    known_there: tuple[str, ...] = ()  # The ids that the runtime was last given.


@dataclass
class Queueing:
    """Only work whose caller has a queue touches `_handed`, and that is one cell at a time."""

    _ledger: Ledger
    _jobs: JobFollower
    _handed: _Handed | None = field(default=None, init=False)

    def turn_of(self, work: Work) -> Turn | None:
        if not (work.caller and work.caller.queued and (handed := self._handed)):
            return None
        for cell in handed.cells[1:]:
            if cell.key == work.caller.request:
                return Turn(handed.runtime, handed.generation, cell.id)
        self.drop()  # The notebook has gone on to something else.
        return None

    def claim(self, turn: Turn, project: str) -> str:
        """Whether the cell is `queued` for us to send, is `withdrawn`, or else may have begun."""
        try:
            news = turn.runtime.control.call(calls.ClaimCell(project, turn.id, turn.generation))
        except RuntimeLostError:
            return "unknown"
        if news.state == "withdrawn":  # It gets another id, so this one was never a cell.
            if row := self._ledger.get(JobRow, turn.id):
                self._ledger.remove(row)
            if spell := self._ledger.get(Spell, turn.id):
                self._ledger.remove(spell)
        return news.state

    def record(self, runtime: Runtime, request: CellRequest, work: Work, own: WatchedCell) -> None:
        """Put on record the cells that have been queued behind this one since the last look."""
        caller = work.caller
        if not (caller and caller.queued and runtime.control.release.takes_queues):
            return
        handed = self._handed or _Handed(
            runtime, work.project, request.generation, [work.leading_queue(request.id)]
        )
        known = {cell.key for cell in handed.cells}
        waiting = itertools.takewhile(lambda cell: _needs_nobody(cell, runtime), caller.queued())
        new = [
            replace(cell, id=new_id())
            for cell in itertools.islice(waiting, MOST_QUEUED_CELLS)
            if cell.key not in known
        ]
        if new:
            own.become_job()
            # If another client has seen this cell end, the next has inherited the older record.
            with logged(OSError), self._ledger.transaction():
                if self._ledger.reread(own.row).status != "completed":
                    queues.write(self._ledger, own.row, [*handed.cells, *new])
                    handed.cells, self._handed = [*handed.cells, *new], handed

    def offer(
        self, runtime: Runtime, request: CellRequest, work: Work, own: WatchedCell, generation: str
    ) -> None:
        """Call now and then while a cell runs. It sends nothing unless the queue has changed."""
        self.record(runtime, request, work, own)
        if (handed := self._handed) is None:
            return
        _, *behind = itertools.dropwhile(lambda cell: cell.id != request.id, handed.cells)
        ids = (request.id, *(cell.id for cell in behind))
        # A new generation under a running cell means a new supervisor, which has lost the queue.
        if not behind or (ids, generation) == (handed.known_there, handed.generation):
            return
        first = replace(request, code="", generation=generation, small_inputs={})
        with logged(ColabPersistError):  # Whoever follows the cell deals with an outage or a loss.
            runtime.control.call(calls.QueueCells((first, *queues.requests_for(behind, first))))
            if not handed.known_there:
                text = f"The runtime has the {format_count(len(behind), 'cell')} queued next,"
                own(notice("queue_handed_over", text, "and goes on if this computer sleeps."))
            handed.known_there, handed.generation = ids, generation

    def drop(self) -> None:
        """Have the runtime run no more of the queue."""
        handed, self._handed = self._handed, None
        if handed and (rows := [row for row in self._rows(handed) if row.is_active]):
            with logged(ColabPersistError):
                handed.runtime.control.call(calls.DropQueue(handed.project))
            self._jobs.catch_up(rows)

    def leave(self) -> None:
        """Leave the queue to the runtime, and its retries to the watcher."""
        if handed := self._handed:
            self._handed = None
            for row in self._rows(handed):
                if row.role == "watched" and row.status != "completed":
                    owes_files = bool(row.is_active and row.delivery and row.delivery.patterns)
                    self._ledger.change(row, JobChange.ADOPT, owes_files=owes_files)

    def forget(self) -> None:
        """The queue is over on its runtime. A cell that is sent anew leads one of its own."""
        self._handed = None

    def _rows(self, handed: _Handed) -> list[JobRow]:
        return [row for cell in handed.cells if (row := self._ledger.get(JobRow, cell.id))]


def _needs_nobody(cell: QueuedCell, runtime: Runtime) -> bool:
    needs_consent = "drive.mount(" in cell.code and not runtime.allocation.storage.needs_mount
    return not (needs_consent or _ASKS_A_PERSON.search(cell.code))
