"""What a job leaves behind: its log, and the record that travels with the checkpoint."""

import codecs
import json
import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from colab_persist_ext.base.drafts import write_atomically
from colab_persist_ext.base.logs import logged
from colab_persist_ext.base.masking import Secrets, StreamMask
from colab_persist_ext.checkpoints import Repository
from colab_persist_ext.protocol import courses, wire
from colab_persist_ext.protocol.displays import displays_in
from colab_persist_ext.protocol.layout import DOWNLOADS
from colab_persist_ext.protocol.records import ACTIVE, MOST_QUEUED_CELLS, CellOutcome, JobRecord

_KEPT_RECORDS = {"jobs": 50, "cells": 5, "queued-cells": MOST_QUEUED_CELLS}  # By folder.
_KEPT_DOWNLOADS = 20
_JOURNAL_TAIL_BYTES = 1 << 20
_TAIL_BYTES = 8192
_PAGE_BYTES = 1 << 20
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


class JobLog:
    """A job's own log, which followers read, and its copies in the project's folder."""

    def __init__(
        self, path: Path, copies: Sequence[Path], secrets: Secrets, limit: int | None
    ) -> None:
        self._path = path
        self._copies = copies
        self._mask = StreamMask(secrets)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._limit = limit
        self.size = 0
        self.is_full = False
        path.touch()

    def write(self, data: bytes) -> None:
        self._append(self._mask.feed(self._decoder.decode(data)))

    def write_output(self, kind: str, content: dict[str, Any]) -> None:
        """Log a Jupyter output message as text."""
        self._append(as_text(kind, content))

    def close(self) -> None:
        self._append(self._mask.feed(self._decoder.decode(b"", final=True)) + self._mask.drain())

    def tail(self) -> str:
        with self._path.open("rb") as file:
            file.seek(max(self.size - _TAIL_BYTES, 0))
            return file.read().decode(errors="ignore")

    def _append(self, text: str) -> None:
        data = text.encode(errors="replace")
        if self._limit is not None and self.size + len(data) > self._limit:
            self.is_full = True
            data = data[: self._limit - self.size].decode(errors="ignore").encode()
        if not data:
            return
        with logged(OSError):  # A full disk must not stop the job from being watched and saved.
            with self._path.open("ab") as file:
                file.write(data)
            self.size += len(data)
            for copy in self._copies:
                copy.parent.mkdir(parents=True, exist_ok=True)
                with copy.open("ab") as file:
                    file.write(data)


def as_text(kind: str, content: dict[str, Any]) -> str:
    """A Jupyter output message, as a log has it."""
    if kind == "stream":
        return str(content["text"])
    if kind == "error":
        return _COLOURS.sub("", "\n".join(content["traceback"])) + "\n"
    if kind in ("display_data", "execute_result"):
        return f"{content['data'].get('text/plain', '')}\n"
    return ""


def ending_of(id: str, project: str, outcome: CellOutcome) -> JobRecord:
    is_ok = outcome.status == "ok"
    return JobRecord(
        id,
        project,
        outcome.stopped or ("completed" if is_ok else "failed"),
        detail="" if is_ok else f"{outcome.ename or outcome.status}: {outcome.evalue}".strip(": "),
        seconds=outcome.seconds,
        has_downloads=outcome.has_downloads,
        remedies=outcome.remedies,
        course=outcome.course,
    )


def record_of_cell(id: str, project: str, outcome: CellOutcome, journal: Path) -> JobRecord:
    """A cell that had a client, as a job. That client may have slept through its end."""
    start, tail = max(outcome.journal_size - _JOURNAL_TAIL_BYTES, 0), b""
    with suppress(FileNotFoundError), journal.open("rb") as file:
        if start:
            file.seek(start - 1)
            start += len(file.readline()) - 1
        tail = file.read()
    lines = tail.split(b"\n")[:-1]
    log = "".join(as_text(*json.loads(line)) for line in lines)
    return replace(
        ending_of(id, project, outcome),
        log_size=len(log.encode(errors="replace")),
        log_tail=log.encode(errors="replace").decode(),
        displays=displays_in(journal),
        outcome=outcome,
        journal_tail=b"".join(line + b"\n" for line in lines).decode(errors="surrogateescape"),
        journal_start=start,
    )


def read_log(path: Path, offset: int, limit: int = _PAGE_BYTES) -> str:
    """A page of whole characters, so that the reader can count its bytes."""
    with path.open("rb") as file:
        file.seek(offset)
        return codecs.getincrementaldecoder("utf-8")(errors="ignore").decode(file.read(limit))


def downloads_of(folder: Path, run: str) -> Path:
    """A run's own folder for what it hands its client. Those of older runs make way."""
    own = folder / DOWNLOADS / run
    if not own.exists():
        own.mkdir(parents=True)
        for old in sorted(own.parent.glob("*/"), key=os.path.getmtime)[:-_KEPT_DOWNLOADS]:
            shutil.rmtree(old, ignore_errors=True)
    return own


def store_job(state: Path, record: JobRecord) -> None:
    outcome = record.outcome
    kind = "jobs" if outcome is None else "queued-cells" if outcome.was_unattended else "cells"
    folder, kept = state / kind, _KEPT_RECORDS[kind]
    with logged(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / f"{record.id}.json", wire.dumps(replace(record, course=None)))
        for old in sorted(folder.iterdir(), key=lambda file: file.stat().st_mtime)[:-kept]:
            old.unlink()


def stored_jobs(state: Path) -> tuple[JobRecord, ...]:
    records = (_parse_stored_job(file.read_bytes()) for file in state.glob("jobs/*.json"))
    folder = state / courses.FOLDER
    return tuple(replace(r, course=courses.read_course(folder / f"{r.id}.json")) for r in records)


def read_stored_job(repository: Repository, id: str) -> JobRecord | None:
    """The record of a job or a cell in the project's newest checkpoint."""
    for newest in repository.listing().checkpoints[:1]:
        for kind in _KEPT_RECORDS:
            if data := repository.read_state(newest.snapshot, f"{kind}/{id}.json"):
                course = courses.read_stored_course(repository, newest.snapshot, id)
                return replace(_parse_stored_job(data), checkpoint=newest, course=course)
    return None


def _parse_stored_job(data: bytes) -> JobRecord:
    """Read a record whose supervisor is gone: a job that was active then was cut off."""
    record = wire.decode(JobRecord, json.loads(data))
    return cut_off(record) if record.status in ACTIVE else record


def cut_off(record: JobRecord) -> JobRecord:
    detail = "Its runtime went away while it ran."
    return replace(record, status="interrupted", detail=detail, troubles=("reclaimed",))


def unrecorded(id: str, project: str) -> JobRecord:
    """Of work whose runtime is gone, and of which the newest checkpoint has no record."""
    detail = "Its runtime went away before a checkpoint could record its end."
    return replace(cut_off(JobRecord(id, project, "running")), detail=detail)
