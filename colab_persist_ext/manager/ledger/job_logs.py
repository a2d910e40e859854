"""This computer's private copy of each job's log, and of how the job ended."""

from dataclasses import dataclass
from pathlib import Path

from colab_persist_ext.manager.context import ClientContext
from colab_persist_ext.manager.ledger.database import Allocation, JobRow
from colab_persist_ext.manager.release import cleanup_of
from colab_persist_ext.manager.results import Cleanup, Job
from colab_persist_ext.protocol.records import JobRecord
from colab_persist_ext.vm.job_files import read_log

TAIL_BYTES = 64 << 10


@dataclass(frozen=True)
class Page:
    """The text from byte `start` to byte `end` of a log that has `size` bytes."""

    text: str
    start: int
    end: int
    size: int


def folder(context: ClientContext, id: str) -> Path:
    path = context.home / "jobs" / id
    path.parent.mkdir(mode=0o700, exist_ok=True)
    path.mkdir(mode=0o700, exist_ok=True)
    return path


def log_file(context: ClientContext, id: str) -> Path:
    path = folder(context, id) / "log"
    if not path.exists():
        path.touch(mode=0o600)
    return path


def write_at(path: Path, offset: int, text: str) -> None:
    """Two followers may write one page at once, and then they write the same bytes."""
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(text.encode())


def page(log: Path, offset: int | None = None) -> Page:
    """Whole characters from `offset` on, or else the last ones."""
    size = log.stat().st_size
    start = max(size - TAIL_BYTES, 0) if offset is None else offset
    if start >= size:
        return Page("", start, start, size)
    with log.open("rb") as file:
        file.seek(start)
        start += next((n for n, byte in enumerate(file.read(3)) if byte >> 6 != 0b10), 3)
    text = read_log(log, start, max(min(TAIL_BYTES, size - start), 0))
    return Page(text, min(start, size), min(start + len(text.encode()), size), size)


def settle(context: ClientContext, row: JobRow, record: JobRecord) -> JobRow:
    """Record a job's end, from the runtime or from the checkpoint that it left."""
    log = log_file(context, row.id)
    have, tail = log.stat().st_size, record.log_tail.encode()
    if (missing := record.log_size - have) > len(tail):
        gap = "\n[The part in between is in the project's outputs/run.log.]\n"
        write_at(log, have, gap + record.log_tail)
    elif missing > 0:
        write_at(log, have, tail[-missing:].decode(errors="ignore"))
    return context.ledger.advance(
        row,
        status=record.status,
        exit_code=record.exit_code,
        detail=record.detail,
        checkpoint=record.checkpoint,
    )


def cleanup(context: ClientContext, row: JobRow) -> Cleanup:
    allocation = context.ledger.get(Allocation, row.allocation)
    if row.kind == "compute":  # Its runtime's name is on record before the runtime is.
        allocation = next(iter(context.ledger.select(Allocation, name=row.runtime)), None)
    may_yet_allocate = row.status == "queued" or (row.stop_after and allocation is None)
    return "pending" if may_yet_allocate else cleanup_of(allocation)


def describe(context: ClientContext, row: JobRow) -> Job:
    log = log_file(context, row.id)
    return Job(
        id=row.id,
        runtime=row.runtime,
        project=row.project,
        label=row.label,
        status=row.status,
        exit_code=row.exit_code,
        detail=row.detail,
        log_tail=page(log).text,
        log_path=str(log),
        checkpoint=row.checkpoint,
        runtime_cleanup=cleanup(context, row),
    )
