"""Runs the cells that a notebook has queued, when its client is not there to send them.

A client that is there claims each cell and sends it itself, so that prompts and widgets work. Both
use the id that the cell was handed over with, and `Cells` admits an id only once.
"""

import time
from dataclasses import dataclass, field, replace
from functools import partial

from colab_persist_ext.base.locks import Lock, Rank
from colab_persist_ext.base.logs import logged
from colab_persist_ext.errors import ColabPersistError, KernelCrashedError
from colab_persist_ext.events import ignore
from colab_persist_ext.protocol.records import (
    FOLLOWER_SECONDS,
    CellNews,
    CellRequest,
    CellTicket,
    JobRecord,
)
from colab_persist_ext.protocol.wire import QueueAheadError
from colab_persist_ext.vm.supervisor.cells import Cells
from colab_persist_ext.vm.supervisor.chores import Chores
from colab_persist_ext.vm.supervisor.gate import Gate
from colab_persist_ext.vm.supervisor.projects.projects import Projects
from colab_persist_ext.vm.supervisor.saving.saver import Saver

_TICK_SECONDS = 0.25
_MOST_REFUSALS = 3


@dataclass
class _Queue:
    cells: tuple[CellRequest, ...]  # The first is a cell or a job that its client has sent.
    # The client has until then to send the next cell itself. `None` once it has let a turn pass.
    due: float | None = field(default_factory=lambda: time.monotonic() + FOLLOWER_SECONDS)
    refusals: int = 0


@dataclass
class Queues:
    _gate: Gate
    _chores: Chores
    _projects: Projects
    _cells: Cells
    _saver: Saver

    def __post_init__(self) -> None:
        self._lock = Lock(Rank.JOBS, "queues")  # Owns the next two, and each queue's fields.
        self._queues: dict[str, _Queue] = {}  # By project.
        self._served: set[str] = set()  # The projects that have a thread here.

    def hand_over(self, cells: tuple[CellRequest, ...]) -> None:
        """The first of `cells` has been admitted. They replace their project's earlier queue."""
        project = cells[0].project
        with self._lock:
            self._queues[project] = _Queue(cells)
            self._gate.note_queue(project, cells[0].client)
            if project not in self._served:
                self._served.add(project)
                self._chores.every(_TICK_SECONDS, partial(self._advance, project))

    def claim(self, project: str, id: str, generation: str) -> CellNews:
        """Say what became of a cell. If it is still queued, its client is given time to send it."""
        with self._lock:
            self._give_client_time(project)
            if self.as_job(id):
                return CellNews("queued")
        return self._cells.settle(id, generation)

    def drop(self, project: str) -> None:
        """Interrupt the cell whose turn it is, or bar it if it has not begun. None follows it."""
        with self._lock:
            if cell := self._turn_in(project):
                self._cells.interrupt(cell.id, "cancelled")
            self._end(project)

    def begin_cell(self, request: CellRequest) -> CellTicket:
        """A cell from another kernel waits for a queue, as it would in Jupyter. Jobs need not."""
        with self._lock:
            turn = self._turn_in(request.project)
            is_job = any(work.id in (request.id, request.job) for work in self._gate.activities())
            if turn and not (is_job or turn.id == request.id):
                raise QueueAheadError(f"Cells are queued in project {request.project!r}.")
        return self._cells.begin(request)

    def as_job(self, id: str) -> JobRecord | None:
        """`None` unless the cell is waiting for its turn."""
        with self._lock:
            for project, queue in list(self._queues.items()):
                is_in_it = any(cell.id == id for cell in queue.cells)
                if is_in_it and self._turn_in(project) and not self._cells.has_begun(id):
                    return JobRecord(id, project, "queued")
        return None

    def _turn_in(self, project: str) -> CellRequest | None:
        """The cell that is running or is next. A queue with no such cell is ended."""
        admitted = {work.id for work in self._gate.activities()}  # A job is, until it has saved.
        cells = queue.cells if (queue := self._queues.get(project)) else ()
        for number, cell in enumerate(cells):
            record = self._cells.as_job(cell.id)
            is_running = cell.id in admitted or (record and record.status == "running")
            if is_running or (record is None and number > 0):
                return cell
            if record is None or record.status != "completed":
                break
        self._end(project)
        return None

    def _end(self, project: str) -> None:
        if self._queues.pop(project, None):
            self._gate.note_queue(project, None)

    def _advance(self, project: str) -> None:
        while cell := self._unclaimed_in(project):
            is_refused = True
            with logged(ColabPersistError):
                is_refused = not self._send(cell)
            self._note_try(project, is_refused)

    def _send(self, cell: CellRequest) -> bool:
        """False if the cell could not begin. It is left to its client if that turns up first."""
        if (kernel := self._projects.get(cell.project).kernel.running) is None:
            return False
        with logged(KernelCrashedError):  # Sending the cell tells of that too.
            kernel.wait_until_free()  # The client's request may be waiting behind a long capture.
        if cell.has_retries and self._unclaimed_in(cell.project) == cell:
            with logged(ColabPersistError):
                self._saver.save_before_work(ignore, cell.project, cell.client, is_durable=False)
        if self._unclaimed_in(cell.project) != cell:
            self._give_client_time(cell.project)
            return True
        kernel.run_cell(replace(cell, is_unattended=True), lambda: None)
        return self._cells.has_begun(cell.id)

    def _unclaimed_in(self, project: str) -> CellRequest | None:
        with self._lock:
            if (cell := self._turn_in(project)) is None:
                return None
            queue, now = self._queues[project], time.monotonic()
            is_held_up = self._gate.is_closed or any(
                work.id == cell.id or (work.client, work.kind) == (cell.client, "transfer")
                for work in self._gate.activities()
            )
            if is_held_up or self._cells.has_begun(cell.id) or cell is queue.cells[0]:
                queue.due = now + FOLLOWER_SECONDS
            elif queue.due is None or now > queue.due:
                queue.due = None
                return cell
            return None

    def _give_client_time(self, project: str) -> None:
        with self._lock:
            if queue := self._queues.get(project):
                queue.due = time.monotonic() + FOLLOWER_SECONDS

    def _note_try(self, project: str, was_refused: bool) -> None:
        """A refusal may be due to a save. But a queue that cannot go on must not hold a runtime."""
        with self._lock:
            if (queue := self._queues.get(project)) and (was_refused or queue.due is not None):
                self._give_client_time(project)
                queue.refusals += was_refused
                if queue.refusals >= _MOST_REFUSALS:
                    self._end(project)
