"""The tries of one piece of work. Each is a job of its own, and they share a `chain`."""

import math
from collections.abc import Iterable

from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.ledger.rows import Allocation, JobRow
from colab_persist_ext.manager.ledger.spending import Life, lives
from colab_persist_ext.manager.ledger.states import LEAVING, State


def of(ledger: Ledger, row: JobRow) -> list[JobRow]:
    """Newest first. One try of a sweep has a job for each runtime."""
    return ledger.select(JobRow, chain=row.chain) if row.chain else [ledger.reread(row)]


def successor(ledger: Ledger, row: JobRow) -> JobRow | None:
    """The newest later try, unless that never reached a runtime."""
    for other in of(ledger, row):
        is_later = other.created_at > row.created_at and other.resumes != row.resumes
        if is_later and (other.submitted or other.is_active):
            return other
    return None


def was_stopped(ledger: Ledger, row: JobRow) -> bool:
    """Whether a client released the work's runtime. A retry would undo what the user did."""
    allocation = ledger.get(Allocation, row.allocation)
    return allocation is not None and allocation.state in (*LEAVING, State.RELEASED)


def awaits_retry(ledger: Ledger, row: JobRow) -> bool:
    if not (row.retries and row.may_be_reclaimed) or row.was_run_again:
        return False
    return not (was_stopped(ledger, row) or successor(ledger, row) or _was_begun_anew(ledger, row))


def _was_begun_anew(ledger: Ledger, row: JobRow) -> bool:
    """Whether the user has started the same work again since the loss, as after a reboot."""
    alike = ledger.select(JobRow, project=row.project, digest=row.digest) if row.digest else []
    return any(
        other.created_at > row.created_at and other.allocation != row.allocation
        for other in alike
        if not other.resumes and (other.submitted or other.is_active)
    )


def runtimes_of(ledger: Ledger, rows: Iterable[JobRow]) -> dict[str | None, Life]:
    """The life of each runtime that these ran on, by its allocation."""
    since = {row.allocation: row.created_at for row in rows}
    found = lives(ledger, min(since.values(), default=math.inf))
    return {life.allocation.id: life for life in found if life.allocation.id in since}


def call_off(ledger: Ledger, rows: Iterable[JobRow]) -> list[JobRow]:
    """Leave these with no retries. Returns those that this has changed, as they were."""
    had = [row for row in rows if row.retries or (row.next and not row.is_called_off)]
    for row in had:
        ledger.update(row, retries=0, is_called_off=True)
    return had


def call_off_on(ledger: Ledger, runtime: str) -> list[JobRow]:
    """Likewise for the work under a runtime's name. A sweep's other shares would rent it again."""
    rows = [row for row in ledger.unfinished_jobs(runtime) if row.is_active or row.may_be_reclaimed]
    return call_off(ledger, {each.id: each for row in rows for each in of(ledger, row)}.values())
