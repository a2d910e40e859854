"""This computer's private copy of each job's log, and of how the job ended."""

from pathlib import Path

from colab_persist_ext.manager.context import Context
from colab_persist_ext.manager.ledger import Allocation, JobRow
from colab_persist_ext.manager.release import cleanup_of
from colab_persist_ext.manager.results import Job
from colab_persist_ext.vm.job_files import read_log
from colab_persist_ext.vm.records import JobRecord

TAIL_BYTES = 64 << 10


def folder(context: Context, id: str) -> Path:
    path = context.home / "jobs" / id
    path.parent.mkdir(mode=0o700, exist_ok=True)
    path.mkdir(mode=0o700, exist_ok=True)
    return path


def log_file(context: Context, id: str) -> Path:
    path = folder(context, id) / "log"
    if not path.exists():
        path.touch(mode=0o600)
    return path


def write_at(path: Path, offset: int, text: str) -> None:
    """Two followers may write one page at once, and then they write the same bytes."""
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(text.encode())


def read_page(context: Context, id: str, offset: int) -> str:
    return read_log(log_file(context, id), offset, TAIL_BYTES)


def settle(context: Context, row: JobRow, record: JobRecord) -> JobRow:
    """Record a job's end, from the runtime or from the checkpoint that it left."""
    log = log_file(context, row.id)
    have, tail = log.stat().st_size, record.log_tail.encode()
    if (missing := record.log_size - have) > len(tail):
        gap = "\n[The part in between is in the project's outputs/run.log.]\n"
        write_at(log, have, gap + record.log_tail)
    elif missing > 0:
        write_at(log, have, tail[-missing:].decode(errors="ignore"))
    return context.ledger.update(
        row,
        status=record.status,
        exit_code=record.exit_code,
        detail=record.detail,
        checkpoint=record.checkpoint,
    )


def describe(context: Context, row: JobRow) -> Job:
    log = log_file(context, row.id)
    allocation = context.ledger.get(Allocation, row.allocation)
    if row.kind == "compute":  # Its runtime's name is on record before the runtime is.
        allocation = next(iter(context.ledger.select(Allocation, name=row.runtime)), None)
    return Job(
        id=row.id,
        runtime=row.runtime,
        project=row.project,
        label=row.label,
        status=row.status,
        exit_code=row.exit_code,
        detail=row.detail,
        log_tail=read_log(log, max(log.stat().st_size - TAIL_BYTES, 0), TAIL_BYTES),
        log_path=str(log),
        checkpoint=row.checkpoint,
        runtime_cleanup="pending" if row.status == "queued" else cleanup_of(allocation),
    )
