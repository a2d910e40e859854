"""This computer's private copy of each job's log, and of how the job ended."""

import json
import shutil
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from colab_persist_ext.advice import Advice, remedy
from colab_persist_ext.base.drafts import write_atomically
from colab_persist_ext.base.logs import logged
from colab_persist_ext.events import format_age
from colab_persist_ext.manager.ledger import queues, tries
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.ledger.job_states import JobChange
from colab_persist_ext.manager.ledger.rows import Allocation, JobRow, Spell, detailed
from colab_persist_ext.manager.results import Cleanup, Job, LogPage
from colab_persist_ext.protocol import wire
from colab_persist_ext.protocol.courses import Course, read_course
from colab_persist_ext.protocol.displays import Display
from colab_persist_ext.protocol.job_files import read_log
from colab_persist_ext.protocol.records import JobRecord, first_line_of

TAIL_BYTES = 64 << 10
_DISPLAYS = "displays.json"


def folder(ledger: Ledger, id: str) -> Path:
    path = ledger.job_folder(id)
    path.parent.mkdir(mode=0o700, exist_ok=True)
    path.mkdir(mode=0o700, exist_ok=True)
    return path


def log_file(ledger: Ledger, id: str) -> Path:
    path = folder(ledger, id) / "log"
    if not path.exists():
        path.touch(mode=0o600)
    return path


def recipe_file(ledger: Ledger, id: str) -> Path:
    """Says how the work was asked for. It is there for as long as the work can be resumed."""
    return ledger.job_folder(id) / "recipe.json"


def course_of(ledger: Ledger, id: str) -> Course | None:
    return read_course(ledger.job_folder(id) / "course.json")


def keep_course(ledger: Ledger, id: str, course: Course | None) -> None:
    """A checkpoint's may be older than the one that a follower saw just before a reclaim."""
    if course and not ((known := course_of(ledger, id)) and known.at >= course.at):
        with logged(OSError):
            write_atomically(folder(ledger, id) / "course.json", wire.dumps(course))


def displays_of(ledger: Ledger, id: str) -> list[Display]:
    file = folder(ledger, id) / _DISPLAYS
    return json.loads(file.read_bytes()) if file.exists() else []


def write_at(path: Path, offset: int, text: str) -> None:
    """Two followers may write one page at once, and then they write the same bytes."""
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(text.encode())


def page(log: Path, offset: int | None = None) -> LogPage:
    """Whole characters from `offset` on, or else the last ones."""
    size = log.stat().st_size
    start = max(size - TAIL_BYTES, 0) if offset is None else offset
    if start >= size:
        return LogPage("", start, start, size)
    with log.open("rb") as file:
        file.seek(start)
        start += next((n for n, byte in enumerate(file.read(3)) if byte >> 6 != 0b10), 3)
    text = read_log(log, start, max(min(TAIL_BYTES, size - start), 0))
    return LogPage(text, min(start, size), min(start + len(text.encode()), size), size)


def remove_folder(ledger: Ledger, id: str) -> None:
    shutil.rmtree(ledger.job_folder(id), ignore_errors=True)


def settle(ledger: Ledger, row: JobRow, record: JobRecord) -> JobRow:
    """Record a job's end, from the runtime or from the checkpoint that it left."""
    _keep_output(ledger, row, record)
    _end_spell(ledger, row, record)
    with ledger.transaction():
        row = ledger.change(row, JobChange.END, **_fields_at_the_end(row, record))
        if row.status == "completed":
            if row.next:
                queues.advance(ledger, row)
            recipe_file(ledger, row.id).unlink(missing_ok=True)
    return row


def add_ended(ledger: Ledger, row: JobRow, record: JobRecord) -> None:
    """Record a cell that has ended before it was on record, in one write."""
    _keep_output(ledger, row, record)
    ledger.add(replace(row, **_fields_at_the_end(row, record)))


def _keep_output(ledger: Ledger, row: JobRow, record: JobRecord) -> None:
    keep_course(ledger, row.id, record.course)
    if record.displays:
        with logged(OSError):
            write_atomically(folder(ledger, row.id) / _DISPLAYS, json.dumps(record.displays))
    if not record.log_size:
        return
    log = log_file(ledger, row.id)
    have, tail = log.stat().st_size, record.log_tail.encode()
    if (missing := record.log_size - have) > len(tail):
        gap = "\n[The part in between is in the project's outputs/run.log.]\n"
        write_at(log, have, gap + record.log_tail)
    elif missing > 0:
        write_at(log, have, tail[-missing:].decode(errors="ignore"))


def _fields_at_the_end(row: JobRow, record: JobRecord) -> dict[str, Any]:
    has_new_files = bool(record.has_downloads and row.delivery and not row.files)
    return {
        "trials": record.trials or row.trials,
        "status": record.status,
        "exit_code": record.exit_code,
        **detailed(record.detail, *record.remedies),
        "seconds": row.seconds if record.seconds is None else record.seconds,
        "owes_files": row.owes_files or has_new_files,
        "troubles": record.troubles,
        "checkpoint": record.checkpoint,
    }


def _end_spell(ledger: Ledger, row: JobRow, record: JobRecord) -> None:
    if (spell := ledger.get(Spell, row.id)) is None or (spell.ended_at and not spell.was_cut_off):
        return
    if "reclaimed" in record.troubles:
        if record.checkpoint:
            ledger.note_alive(spell.allocation, record.checkpoint.created_at)
        lost = ledger.get(Allocation, spell.allocation)
        ended_at = max(spell.began_at, lost.alive_at if lost else 0)
        ledger.update(spell, ended_at=ended_at, was_cut_off=True)
    elif record.seconds is not None:
        ledger.update(spell, ended_at=spell.began_at + record.seconds, was_cut_off=False)


def cleanup(ledger: Ledger, row: JobRow) -> Cleanup:
    allocation = ledger.get(Allocation, row.allocation)
    if row.kind == "compute":  # Its runtime's name is on record before the runtime is.
        allocation = next(iter(ledger.select(Allocation, name=row.runtime)), None)
    may_yet_allocate = row.status == "queued" or (row.stop_after and allocation is None)
    if may_yet_allocate:
        return "pending"
    return allocation.cleanup if allocation else "not_allocated"


def describe(ledger: Ledger, row: JobRow) -> Job:
    log, has_ended = log_file(ledger, row.id), not row.is_active
    runtime_cleanup, troubles, why_still_up = cleanup(ledger, row), row.troubles, row.why_still_up
    if runtime_cleanup == "verified":
        troubles, why_still_up = tuple(each for each in troubles if each != "not_stopped"), ""
    return Job(
        id=row.id,
        runtime=row.runtime,
        project=row.project,
        label=first_line_of(row.label),
        status=row.status,
        exit_code=row.exit_code,
        detail=Advice(
            row.detail, *row.remedies, why_still_up, _last_seen(ledger, row), *_sequel(ledger, row)
        ),
        log_tail=page(log).text,
        log_path=str(log),
        checkpoint=row.checkpoint,
        runtime_cleanup=runtime_cleanup,
        troubles=(*troubles, "not_fetched") if row.owes_files and has_ended else troubles,
        arguments=row.arguments,
        seconds=time.time() - row.created_at if row.status == "running" else row.seconds,
        files=row.files,
        trials=row.trials,
        is_cell=row.kind == "cell",
        created_at=row.created_at,
    )


def _last_seen(ledger: Ledger, row: JobRow) -> str:
    """Of a job whose end no checkpoint has told yet."""
    lost = ledger.get(Allocation, row.allocation) if row.status == "unknown" else None
    if not (lost and lost.alive_at > row.created_at):
        return ""
    saves = (each for each in lost.last_saves if each.project == row.project)
    saved = "".join(f", and had last saved {format_age(each.created_at)}" for each in saves)
    return f"It was last seen running {format_age(lost.alive_at)}{saved}."


def _sequel(ledger: Ledger, row: JobRow) -> tuple[object, ...]:
    """What follows a try that was cut off."""
    if not row.may_be_reclaimed:
        return ()
    if later := tries.successor(ledger, row):
        return (f"It went on as job {later.id}.",)
    if tries.awaits_retry(ledger, row):
        return ("It is to go on, on a new runtime.",)
    if row.retry_failure:
        step = remedy("{} goes on with it.", "resume", id=row.id)
        return "Its retry failed:", row.retry_failure, step
    return ()
