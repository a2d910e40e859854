"""Keeps a notebook's latest cells as jobs, since a reloaded page or a new kernel has lost them."""

import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from colab_persist_ext.advice import remedy
from colab_persist_ext.errors import RuntimeUnreachableError
from colab_persist_ext.events import Event, Listener, Output, notice
from colab_persist_ext.manager.jobs.following import JobFollower
from colab_persist_ext.manager.ledger import job_logs, tries
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.ledger.job_states import JobChange
from colab_persist_ext.manager.ledger.rows import Allocation, JobRow, Spell
from colab_persist_ext.manager.lifecycle.handover import Handover
from colab_persist_ext.manager.lifecycle.runtimes import CutOffError
from colab_persist_ext.manager.transfers.work import Work
from colab_persist_ext.protocol.courses import Course
from colab_persist_ext.protocol.displays import Displays
from colab_persist_ext.protocol.job_files import as_text, cut_off, ending_of
from colab_persist_ext.protocol.records import CellOutcome, JobRecord

_COUNTED_SECONDS = 0.5
_KEPT_CELLS = 20
_LONG_SECONDS = 300
_KEPT_CHARACTERS = 1 << 20


class CellLeft(KeyboardInterrupt):
    """The caller's kernel is shutting down, and the cell goes on without it."""


class WatchedCell:
    """Listens to a foreground cell, and keeps it in the ledger with the end of its output.

    A cell that ends within a second takes only one write.
    """

    def __init__(
        self,
        ledger: Ledger,
        allocation: Allocation,
        id: str,
        label: str,
        work: Work,
        handover: Handover,
        listener: Listener,
    ) -> None:
        self._ledger, self._listener = ledger, listener
        self._work, self._handover = work, handover
        self._is_kept = work.caller is not None
        self._texts: deque[str] = deque()
        self._size, self._is_end_unseen, self._is_handed_over = 0, False, False
        self._displays = Displays()
        self.row = JobRow(
            id,
            ledger.provider,
            allocation.name,
            work.project,
            kind="cell",
            label=label,
            client=ledger.client,
            stop_after=False,
            allocation=allocation.id,
            submitted=True,
            status="running",
            role="watched",
            delivery=work.delivery,
            **work.place_in_chain,
        )
        self._spell = Spell(id, ledger.provider, allocation.id, work.project, time.time(), None)

    def __call__(self, event: Event) -> None:
        if self._is_kept and isinstance(event, Output):
            self._displays.add(event.kind, event.content)
            self._texts.append(as_text(event.kind, event.content)[-_KEPT_CHARACTERS:])
            self._size += len(self._texts[-1])
            while self._size - len(self._texts[0]) > _KEPT_CHARACTERS:
                self._size -= len(self._texts.popleft())
        self._listener(event)

    @contextmanager
    def counting_time(self) -> Iterator[None]:
        """Record the cell's working time. If we did not see its end, that is left open."""
        try:
            yield
        finally:
            is_left = isinstance(sys.exception(), CellLeft | RuntimeUnreachableError | CutOffError)
            self._is_end_unseen = is_left
            if is_left or time.time() > self._spell.began_at + _COUNTED_SECONDS:
                self._ledger.put(replace(self._spell, ended_at=None if is_left else time.time()))

    def note_running(self, course: Course | None) -> None:
        self._ledger.note_alive(self.row.allocation, time.time())
        if self._is_kept or self._work.goes_on:
            self.become_job()
            if self._ledger.reread(self.row).status == "queued":  # Its row is from its queue.
                self._ledger.change(self.row, JobChange.SEE_RUNNING)
        if course and self._ledger.get(JobRow, self.row.id):
            job_logs.keep_course(self._ledger, self.row.id, course)

    def become_job(self, *changes: JobChange, **fields: Any) -> None:
        """Put the cell on record, with what it takes to resume it."""
        work = self._work
        if not self._ledger.get(JobRow, self.row.id):
            work.recipe.write(self._ledger, self._ledger.add(self.row).id)
        for change in changes:
            self._ledger.change(self.row, change, **fields)
        if (work.goes_on and not self._is_handed_over) or JobChange.LEAVE in changes:
            self._is_handed_over = True
            self._handover.hand(self.row.runtime, work.project, work.secrets)

    def note_end(self, outcome: CellOutcome | None) -> None:
        """`outcome` is `None` if the cell's runtime went away."""
        is_on_record = self._is_kept or self._work.goes_on or self._is_end_unseen
        if not (is_on_record or outcome is None or outcome.stopped == "interrupted"):
            return
        if outcome is None or outcome.stopped or outcome.status != "ok" or self._is_end_unseen:
            self.become_job()
        id, project = self.row.id, self.row.project
        record = (
            ending_of(id, project, outcome)
            if outcome
            else cut_off(JobRecord(id, project, "running"))
        )
        if outcome and outcome.traceback:
            self._texts.append(as_text("error", {"traceback": outcome.traceback}))
        log = "".join(self._texts).encode(errors="replace")
        watched_for = time.time() - self.row.created_at
        record = replace(
            record,
            log_size=len(log),
            log_tail=log.decode(),
            seconds=record.seconds or (None if self._is_end_unseen else watched_for),
            displays=self._displays.kept,
            has_downloads=False,  # They are fetched at once.
        )
        with self._ledger.transaction():
            if self._ledger.get(JobRow, id):
                job_logs.settle(self._ledger, self.row, record)
            else:
                job_logs.add_ended(self._ledger, self.row, record)
            for old in self._ledger.select_everywhere(
                JobRow, _KEPT_CELLS, provider=self.row.provider, role="watched"
            ):
                if old.is_active or tries.awaits_retry(self._ledger, old):
                    continue  # Another notebook's.
                if old.was_run_again or old.resumes or (old.seconds or 0) > _LONG_SECONDS:
                    self._ledger.change(old, JobChange.ADOPT)  # It has a story to tell.
                else:
                    self._ledger.remove(old)
                    job_logs.remove_folder(self._ledger, old.id)


def announce_left_cells(
    ledger: Ledger, jobs: JobFollower, project: str, listener: Listener
) -> None:
    running = ledger.select(JobRow, project=project, role="watched", status="running")
    killed = [row for row in running if not row.owner.is_alive()]
    for row in [*ledger.select(JobRow, project=project, role="left"), *killed]:
        row = jobs.peek(ledger.change(row, JobChange.ADOPT))
        steps = [remedy("{} shows its output.", "job", id=row.id)]
        if row.is_active:
            steps = [
                remedy("Follow it with {},", "job", id=row.id, follow=True),
                remedy("or end it with {}.", "cancel", id=row.id),
            ]
        text = f"The cell `{row.label}` went on as job {row.id} when its kernel here ended."
        queue = row.next and remedy("{} also lists the cells that were queued behind it.", "jobs")
        listener(notice("cell_left", text, f"It is {row.status}.", *steps, queue))
