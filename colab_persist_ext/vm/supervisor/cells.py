"""Admits each cell at most once, remembers how it ended, and interrupts it when asked."""

import json
import logging
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from colab_persist_ext.base.locks import Lock, Rank
from colab_persist_ext.base.logs import logged
from colab_persist_ext.base.masking import Secrets
from colab_persist_ext.errors import CellError, ColabPersistError
from colab_persist_ext.protocol import wire
from colab_persist_ext.protocol.displays import Display, displays_in
from colab_persist_ext.protocol.job_files import ending_of
from colab_persist_ext.protocol.layout import RUNNING_CELLS, Layout
from colab_persist_ext.protocol.records import (
    MOST_QUEUED_CELLS,
    Activity,
    CellNews,
    CellOutcome,
    CellRequest,
    CellTicket,
    JobRecord,
    StopCause,
    output_lease,
)
from colab_persist_ext.protocol.wire import UnpreparedError
from colab_persist_ext.vm.kernels import Kernel
from colab_persist_ext.vm.supervisor.gate import Gate
from colab_persist_ext.vm.supervisor.news import News
from colab_persist_ext.vm.supervisor.projects.projects import Projects
from colab_persist_ext.vm.supervisor.transfers import Transfers
from colab_persist_ext.vm.supervisor.warnings import Warnings

_REMEMBERED = MOST_QUEUED_CELLS + 20
_JOURNAL_PAGE = 2 << 20
_log = logging.getLogger(__name__)


@dataclass
class _Cell:
    activity: Activity
    kernel: Kernel
    is_job: bool
    job: str | None = None  # The notebook job that it is part of, if any.
    deadline: float | None = None
    stopped: StopCause | None = None
    killed: bool = False
    is_unattended: bool = False
    began_at: float = field(default_factory=lambda: time.time())
    outcome: CellOutcome | None = None


@dataclass
class Cells:
    _layout: Layout
    _gate: Gate
    _secrets: Secrets
    _warnings: Warnings
    _projects: Projects
    _transfers: Transfers
    _news: News

    def __post_init__(self) -> None:
        self._lock = Lock(Rank.CELLS)  # Owns the next three, and the fields of each cell.
        self._cells: dict[str, _Cell] = {}
        self._begun: set[str] = set()  # Never forgotten, so that no cell runs twice.
        self._withdrawn: set[str] = set()
        # A file for each running cell, for the next supervisor, should this one be killed.
        self._running = self._layout.content / RUNNING_CELLS
        self._running.mkdir(exist_ok=True)
        for file in self._running.iterdir():
            with logged(ValueError):  # A half-written file means that its cell never began.
                self._adopt(wire.decode(_Cell, json.loads(file.read_bytes())))

    def begin(self, request: CellRequest) -> CellTicket:
        gate = self._gate
        self._end_all_in(request.project)
        with self._lock:
            if (taken := self._cells.get(request.id)) and taken.is_unattended:
                raise UnpreparedError("The runtime has run this cell itself, from its queue.")
            if request.id in self._begun or request.id in self._withdrawn:
                raise CellError(f"Cell {request.id} was withdrawn, or has already run.")
            activity = Activity(request.id, "cell", request.project, request.client)
            is_job = any(other.id == (request.job or request.id) for other in gate.activities())
            if not is_job:
                gate.admit(activity)
            try:
                # A job was checked when it was admitted, and has kept restores out since.
                project = self._projects.get(request.project)
                if not is_job:
                    has_client = not request.is_unattended
                    self._projects.ready(request.project, request.generation, has_client)
                    self.require_inputs(request)
                if (kernel := project.kernel.running) is None:
                    raise UnpreparedError(f"Project {request.project!r} has no kernel.")
            except ColabPersistError:
                if not is_job:
                    gate.finish(request.id)
                raise
            deadline = time.monotonic() + request.timeout if request.timeout else None
            self._cells[request.id] = cell = _Cell(activity, kernel, is_job, request.job, deadline)
            cell.is_unattended = request.is_unattended
            self._begun.add(request.id)
            if not is_job:
                self._news.note_start(request.id, request.project, is_cell=True)
            with logged(OSError):  # Cells must run on a full disk, or none could clear it.
                (self._running / request.id).write_text(wire.dumps(cell))
        self._secrets.add(request.secrets.values())
        label = self._secrets.mask(request.label)
        has_retries = request.has_retries and not is_job
        project.kernel.note_cell_began(request.id, label, has_retries, request.is_unattended)
        return CellTicket(project.view(), self._secrets.values, is_job)

    def require_inputs(self, request: CellRequest) -> None:
        self._transfers.require(request.inputs.values())

    def end(self, id: str, outcome: CellOutcome) -> CellOutcome:
        if (cell := self._cells.get(id)) is None:
            return outcome
        project = self._projects.get(cell.activity.project)
        was_cut_off = outcome.status == "crashed" or cell.stopped == "interrupted"
        if was_cut_off or not cell.job:  # A notebook job's loops last until its last cell.
            project.end_run(cell.job or id, was_cut_off)
        if not cell.is_job:
            outcome = replace(outcome, course=project.course_of(id))
        with self._lock:
            if cell.outcome:  # Its kernel and `tick` may both report the end.
                return cell.outcome
            if time.monotonic() > (cell.deadline or math.inf):
                cell.stopped = "timed_out"
            seconds = time.time() - cell.began_at
            cell.outcome = replace(
                outcome, stopped=cell.stopped, seconds=seconds, was_unattended=cell.is_unattended
            )
            (self._running / id).unlink(missing_ok=True)
            if outcome.status in ("ok", "error"):
                project.kernel.note_cell_ended(id)
            if not cell.is_job:
                self._news.note_end(ending_of(id, project.name, cell.outcome))
                cell.outcome = self._hand_back(cell.activity, cell.outcome)
            for old in [key for key, cell in self._cells.items() if cell.outcome][:-_REMEMBERED]:
                del self._cells[old]
                (self._layout.journals / old).unlink(missing_ok=True)
        _log.info("Cell %s: %s after %.2f s", id, cell.stopped or outcome.status, seconds)
        return cell.outcome

    def settle(self, id: str, generation: str) -> CellNews:
        """Say what became of a cell. One that has not begun is barred from ever beginning."""
        self.tick()
        with self._lock:
            if cell := self._cells.get(id):
                return CellNews("ended" if cell.outcome else "running", cell.outcome)
            if id in self._begun or not self._projects.remembers(generation):
                return CellNews("unknown")  # Either reason also keeps it from beginning.
            self._withdrawn.add(id)
            return CellNews("withdrawn")

    def interrupt(self, id: str, cause: StopCause) -> bool:
        """Returns whether the cell had begun. If not, it never will."""
        with self._lock:
            if (cell := self._cells.get(id)) is None:
                self._withdrawn.add(id)
            elif cell.outcome is None:
                cell.stopped, cell.deadline = cell.stopped or cause, None
                cell.kernel.interrupt()
            return cell is not None

    def terminate(self, id: str, cause: StopCause, grace: float) -> None:
        """Interrupt a cell, and kill its kernel if it is still running after `grace` seconds."""
        self.interrupt(id, cause)
        deadline = time.monotonic() + grace
        while (cell := self._cells.get(id)) and cell.outcome is None:
            if time.monotonic() > deadline:
                with self._lock:
                    cell.stopped, cell.killed = cause, True
                cell.kernel.kill()
            time.sleep(0.05)
            self.tick()

    def has_begun(self, id: str) -> bool:
        return id in self._cells

    def outcome_of(self, id: str) -> CellOutcome | None:
        return cell.outcome if (cell := self._cells.get(id)) else None

    def introspect(
        self, project: str, kind: str, content: dict[str, Any], seconds: float
    ) -> dict[str, Any] | None:
        kernel = self._projects.get(project).kernel.running
        return kernel.introspect(kind, content, seconds) if kernel else None

    def as_job(self, id: str) -> JobRecord | None:
        """Describe a foreground cell as a job with no log, for a client that asks later."""
        if (cell := self._cells.get(id)) is None:
            barred = JobRecord(id, "", "cancelled", detail="It did not begin.", seconds=0)
            return barred if id in self._withdrawn else None
        project = cell.activity.project
        return (
            ending_of(id, project, cell.outcome)
            if cell.outcome
            else JobRecord(id, project, "running")
        )

    def displays_of(self, id: str) -> tuple[Display, ...]:
        return displays_in(self._layout.journals / id) if self.outcome_of(id) else ()

    def entries(self, id: str, offset: int) -> Iterator[tuple[int, str, dict[str, Any]]]:
        """Each output from `offset` on, as the offset of the next one, its kind and its content."""
        while page := self.journal(id, offset):
            for line in page.split("\n")[:-1]:
                offset += len(line.encode(errors="surrogateescape")) + 1
                kind, content = json.loads(line)
                yield offset, kind, content

    def journal(self, id: str, offset: int) -> str:
        """Whole lines from `offset` on, or nothing where the journal does not reach."""
        try:
            with (self._layout.journals / id).open("rb") as file:
                file.seek(offset)
                page = file.read(_JOURNAL_PAGE) + file.readline()
        except FileNotFoundError:
            return ""
        return page[: page.rfind(b"\n") + 1].decode(errors="surrogateescape")

    def tick(self) -> None:
        for id, cell in self._unfinished():
            if not cell.kernel.is_alive():
                journal = self._layout.journals / id
                size = journal.stat().st_size if journal.exists() else 0
                self.end(id, CellOutcome("killed" if cell.killed else "crashed", journal_size=size))
            elif time.monotonic() > (cell.deadline or math.inf):
                self.interrupt(id, "timed_out")

    def _unfinished(self) -> list[tuple[str, _Cell]]:
        with self._lock:
            return [(id, cell) for id, cell in self._cells.items() if cell.outcome is None]

    def _hand_back(self, cell: Activity, outcome: CellOutcome) -> CellOutcome:
        """Returns the outcome for the client. Fetching its `-o` counts as work, with no gap."""
        # This copy goes into checkpoints, where a value that holds a secret must not.
        outputs = {name: replace(blob, inline=None) for name, blob in outcome.outputs.items()}
        stored = replace(outcome, outputs=outputs, course=None)
        self._projects.get(cell.project).kernel.note_outcome(cell.client, cell.id, stored)
        lease = replace(cell, id=output_lease(cell.id), kind="transfer")
        if any(blob.inline is None for blob in outcome.outputs.values()) and not outcome.stopped:
            self._transfers.renew(lease)
            outcome = replace(outcome, lease=lease)
        elif outcome.status != "ok" or outcome.outputs:
            self._transfers.end(lease.id)
        self._gate.finish(cell.id)
        return replace(outcome, warnings=outcome.warnings + self._warnings.current())

    def _adopt(self, cell: _Cell) -> None:
        id = cell.activity.id
        self._cells[id] = replace(cell, is_job=False)
        self._begun.add(id)
        self._gate.admit(cell.activity)
        self._news.note_start(id, cell.activity.project, True, since=cell.began_at)
        if cell.is_job:  # Nobody is left to take its log, and its record says that it was cut off.
            self.interrupt(id, "interrupted")

    def _end_all_in(self, project: str) -> None:
        # A kernel runs one cell at a time, so any other that we count there has ended unseen.
        for id, cell in self._unfinished():
            if cell.activity.project == project:
                self.end(id, CellOutcome("crashed"))
