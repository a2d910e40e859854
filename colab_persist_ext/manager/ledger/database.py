"""The local record of allocations, jobs and last known checkpoints, shared by all front ends."""

import json
import logging
import os
import sqlite3
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from colab_persist_ext.advice import remedy
from colab_persist_ext.base import logs
from colab_persist_ext.base.locks import Lock, Rank
from colab_persist_ext.base.processes import ProcessId
from colab_persist_ext.checkpoints import Checkpoint
from colab_persist_ext.errors import ColabPersistError, NewerFormatError, RuntimeUnreachableError
from colab_persist_ext.manager.ledger.job_states import STATE_FIELDS, JobChange
from colab_persist_ext.manager.ledger.rows import (
    Allocation,
    JobRow,
    KnownFiles,
    KnownNotebook,
    LastStop,
    Spell,
    Told,
    Visitor,
    Watch,
)
from colab_persist_ext.manager.ledger.states import GONE, LIVE, OPEN, Change, State
from colab_persist_ext.protocol import wire

_VERSION = 1
_SIGHTING_SECONDS = 10
_log = logging.getLogger(__name__)
# Rows are JSON, so that a later release can add a field without a migration.
_SCHEMA = f"""
BEGIN;
CREATE TABLE allocations (id TEXT PRIMARY KEY, data TEXT NOT NULL);
CREATE INDEX allocations_by_state ON allocations (json_extract(data, '$.state'));
CREATE TABLE jobs (id TEXT PRIMARY KEY, data TEXT NOT NULL);
CREATE TABLE checkpoints (
    store TEXT, project TEXT, snapshot TEXT, data TEXT NOT NULL,
    PRIMARY KEY (store, project, snapshot)
);
PRAGMA user_version = {_VERSION};
COMMIT;
"""


# Earlier releases ignore these tables, so they need no new version.
_LATER_TABLES = "".join(
    f"CREATE TABLE IF NOT EXISTS {name} (id TEXT PRIMARY KEY, data TEXT NOT NULL);"
    for name in ("visitors", "files", "spells", "stops", "notebooks", "watches", "told")
)

Row = TypeVar(
    "Row", Allocation, JobRow, Visitor, KnownFiles, KnownNotebook, Spell, LastStop, Watch, Told
)
_TABLES = {
    Allocation: "allocations",
    JobRow: "jobs",
    Visitor: "visitors",
    KnownFiles: "files",
    KnownNotebook: "notebooks",
    Spell: "spells",
    LastStop: "stops",
    Watch: "watches",
    Told: "told",
}


def closed_error() -> RuntimeUnreachableError:
    return RuntimeUnreachableError(
        "The manager was closed during this call.",
        remedy("Work that had begun goes on: see {}.", "status"),
    )


class _SharedLock(Lock):
    """A lock on a file, so it excludes other processes too, and ends with its holder."""

    def __init__(self, file: Path, rank: Rank, purpose: str) -> None:
        super().__init__(rank, file.name, purpose)
        self._file = FileLock(file)

    def _acquire(self, seconds: float) -> bool:
        with suppress(Timeout):
            self._file.acquire(seconds)
            return True
        return False

    def _release(self) -> None:
        self._file.release()


class Ledger:
    """One client's view of the record: the rows of one provider, and the locks that guard them."""

    def __init__(self, home: Path, provider: str) -> None:
        self.home, self.provider = home, provider
        self.client = uuid.uuid4().hex
        self._path = home / "ledger.sqlite"
        self._lock = Lock(Rank.LEDGER)  # Owns the connection.
        self._closed = False
        with self._explained():
            home.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(home / "ledger.lock"):
                self._path.touch(mode=0o600)
                self._db = sqlite3.connect(
                    self._path, timeout=30, isolation_level=None, check_same_thread=False
                )
                (version,) = self._db.execute("PRAGMA user_version").fetchone()
                if version > _VERSION:
                    self._db.close()
                    raise NewerFormatError(
                        f"{self._path} is from a newer release. Upgrade colab-persist-ext."
                    )
                if not version:
                    self._db.executescript(_SCHEMA)
                self._db.executescript(_LATER_TABLES)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Keeps other threads and processes from writing between a read and a write."""
        with self._lock, self._explained():
            if self._db.in_transaction:
                yield
                return
            with self._db:
                self._db.execute("BEGIN IMMEDIATE")
                yield

    def add(self, row: Row) -> Row:
        self._run(f"INSERT INTO {_TABLES[type(row)]} VALUES (?, ?)", row.id, wire.dumps(row))
        return row

    def put(self, row: Row) -> None:
        with self.transaction():
            self.remove(row)
            self.add(row)

    def remove(self, row: Row) -> None:
        self._run(f"DELETE FROM {_TABLES[type(row)]} WHERE id = ?", row.id)

    def get(self, kind: type[Row], id: str | None) -> Row | None:
        rows = self._run(f"SELECT data FROM {_TABLES[kind]} WHERE id = ?", id)
        return wire.decode(kind, json.loads(rows[0][0])) if rows else None

    def reread(self, row: Row) -> Row:
        return self.get(type(row), row.id) or row

    def select(self, kind: type[Row], /, **wanted: str | tuple[str, ...]) -> list[Row]:
        """The rows whose fields have these values, or one of these values. Newest first."""
        return self.select_everywhere(kind, provider=self.provider, **wanted)

    def select_everywhere(
        self, kind: type[Row], skip: int = 0, /, **wanted: str | tuple[str, ...]
    ) -> list[Row]:
        """Like `select`, across all providers, and without the `skip` newest rows."""
        choices = {
            key: (value,) if isinstance(value, str) else value for key, value in wanted.items()
        }
        tests = [
            f"json_extract(data, '$.{key}') IN ({','.join('?' * len(values))})"
            for key, values in choices.items()
        ]
        rows = self._run(
            f"SELECT data FROM {_TABLES[kind]} WHERE {' AND '.join(tests)} ORDER BY rowid DESC "
            "LIMIT -1 OFFSET ?",
            *(value for values in choices.values() for value in values),
            skip,
        )
        return [wire.decode(kind, json.loads(data)) for (data,) in rows]

    def allocations(self, states: tuple[State, ...] = OPEN, **wanted: str) -> list[Allocation]:
        return self.select(Allocation, state=states, **wanted)

    def running(self, name: str) -> Allocation | None:
        return next(iter(self.allocations(LIVE, name=name)), None)

    def predecessor(self, name: str) -> Allocation | None:
        """The last runtime that was in use under this name, if it was lost rather than stopped."""
        last = next((row for row in self.select(Allocation, name=name) if row.was_ready), None)
        return last if last and last.state == State.LOST else None

    def unfinished_jobs(self, name: str) -> list[JobRow]:
        """Those of a runtime's name that are active, or may be owed something. Newest first."""
        query = """
            SELECT data FROM jobs
            WHERE json_extract(data, '$.provider') = ? AND json_extract(data, '$.runtime') = ? AND (
                json_extract(data, '$.status') IN ('queued', 'running')
                OR json_extract(data, '$.stop_after') OR json_extract(data, '$.owes_files')
                OR json_extract(data, '$.retries') AND json_extract(data, '$.status') != 'completed'
            ) ORDER BY rowid DESC
        """
        rows = self._run(query, self.provider, name)
        return [wire.decode(JobRow, json.loads(data)) for (data,) in rows]

    def watches(self) -> list[Watch]:
        """Those of all providers."""
        return [wire.decode(Watch, json.loads(d)) for (d,) in self._run("SELECT data FROM watches")]

    def end_watch(self, watch: Watch) -> bool:
        """False if a client has handed its runtime over again meanwhile."""
        with self.transaction():
            if is_unchanged := self.reread(watch) == watch:
                self.remove(watch)
        return is_unchanged

    def job_folder(self, id: str) -> Path:
        """Where a job's log, recipe and queue are kept. It may not exist yet."""
        return self.home / "jobs" / id

    def work_lock(self, chain: str) -> Lock:
        return self._shared_lock(f"work.{chain}", Rank.WORK, "going on with this work")

    def job_lock(self, id: str) -> Lock:
        return self._shared_lock(f"job.{id}", Rank.JOB, f"finishing job {id}")

    def name_lock(self, name: str) -> Lock:
        return self._shared_lock(name, Rank.RUNTIME_NAME, f"starting or stopping runtime {name!r}")

    def kernel_lock(self, name: str, project: str) -> Lock:
        doing = f"starting the kernel of project {project!r}"
        return self._shared_lock(f"kernel.{name}.{project}", Rank.KERNEL, doing)

    def claim_lock(self, project: str) -> Lock:
        return self._shared_lock(f"project.{project}", Rank.CLAIM, f"changing project {project!r}")

    def _shared_lock(self, name: str, rank: Rank, doing: str) -> Lock:
        file = self.home / "locks" / f"{self.provider}-{name}.lock"
        return _SharedLock(file, rank, f"another client, which is {doing}")

    def note_stop(self, name: str) -> None:
        self.put(LastStop(f"{self.provider}/{name}", uuid.uuid4().hex))

    def last_stop(self, name: str) -> LastStop | None:
        return self.get(LastStop, f"{self.provider}/{name}")

    def join(self, allocation: Allocation, project: str | None = None) -> Allocation:
        """Record that this client uses a runtime, and a project on it."""
        with self.transaction():
            row = self.reread(allocation)
            projects = tuple(sorted({*row.projects, *filter(None, [project])}))
            clients = row.clients | {self.client: ProcessId.of(os.getpid())}
            return self.update(row, clients=clients, projects=projects)

    def note_alive(
        self, id: str | None, at: float, saves: tuple[Checkpoint, ...] | None = None
    ) -> None:
        """Record a sign of a runtime's life. If it is still there, a few seconds cost no write."""
        if (row := self.get(Allocation, id)) is None:
            return
        if row.state in GONE and at > (row.seen_gone_at or 0):
            return
        saves = row.last_saves if saves is None else saves
        if at > row.alive_at + _SIGHTING_SECONDS * (row.state in LIVE) or saves != row.last_saves:
            self.update(row, alive_at=max(at, row.alive_at), last_saves=saves)

    def note_announced(self, allocation: Allocation, project: str) -> None:
        with self.transaction():
            if project not in (announced := self.reread(allocation).announced):
                self.update(allocation, announced=(*announced, project))

    def leave(self, allocation: Allocation) -> None:
        with self.transaction():
            clients = self.reread(allocation).clients
            if clients.pop(self.client, None):
                self.update(allocation, clients=clients)

    def has_other_users(self, allocation: Allocation, *besides: str) -> bool:
        clients = self.reread(allocation).clients
        return any(clients[id].is_alive() for id in clients.keys() - {self.client, *besides})

    def others_at(self, allocation: Allocation) -> list[Visitor]:
        """The other live notebooks and commands that use a runtime, once for each project."""
        row = self.reread(allocation)
        alive = tuple(
            id for id, process in row.clients.items() if id != self.client and process.is_alive()
        )
        return self.select(Visitor, client=alive, project=row.projects)

    def known_projects(self) -> set[str]:
        saved = {name for (name,) in self._run("SELECT DISTINCT project FROM checkpoints")}
        return saved.union(*(row.projects for row in self.select(Allocation) if row.store))

    def update(self, row: Row, **changes: Any) -> Row:
        assert not changes.keys() & {"state", *STATE_FIELDS}, "A state changes only by its table."
        return self._write(row, changes)

    def _write(self, row: Row, changes: dict[str, Any]) -> Row:
        with self.transaction():
            row = replace(self.reread(row), **changes)
            table = _TABLES[type(row)]
            for key, value in changes.items():  # Field by field, to keep those of newer releases.
                self._run(
                    f"UPDATE {table} SET data = json_set(data, ?, json(?)) WHERE id = ?",
                    f"$.{key}",
                    wire.dumps(value),
                    row.id,
                )
        return row

    def apply(self, row: Allocation, change: Change, **fields: Any) -> Allocation:
        """Make a change, if the allocation's present state allows it. Returns the row as it is."""
        with self.transaction():
            row = self.reread(row)
            if (state := change.value.get(row.state)) is None:
                return row
            story = f"Runtime {row.name!r} was {row.state} and is {state} ({change.name})"
            _log.info("%s, %.1f s after its request", story, time.time() - row.requested_at)
            if state in GONE and row.state not in GONE:
                fields["seen_gone_at"] = time.time()
            return self._write(row, fields | {"state": state})

    def change(self, row: JobRow, change: JobChange, **fields: Any) -> JobRow:
        """Make a change, if the job's present state allows it. Returns the row as it is."""
        with self.transaction():
            row = self.reread(row)
            if row.state not in change.allowed_in:
                if row.state < max(change.allowed_in):
                    logs.fault(f"Job {row.id} cannot {change.name} while it is {row.state.name}")
                return row
            changed = self._write(row, change.fields | fields)
        if changed.state != row.state:
            story = f"Job {row.id} was {row.state.name} and is {changed.state.name}"
            _log.info("%s (%s), %.1f s in", story, changed.status, time.time() - row.created_at)
        return changed

    def remember(self, store: str, checkpoints: Iterable[Checkpoint]) -> None:
        with self.transaction():
            for found in checkpoints:
                values = (store, found.project, found.snapshot, wire.dumps(found))
                self._run("INSERT OR REPLACE INTO checkpoints VALUES (?, ?, ?, ?)", *values)

    def remember_all(self, store: str, project: str, checkpoints: Iterable[Checkpoint]) -> None:
        with self.transaction():
            self._run("DELETE FROM checkpoints WHERE store = ? AND project = ?", store, project)
            self.remember(store, checkpoints)

    def checkpoints(self, store: str, project: str) -> tuple[Checkpoint, ...]:
        query = "SELECT data FROM checkpoints WHERE store = ? AND project = ?"
        known = [
            wire.decode(Checkpoint, json.loads(d)) for (d,) in self._run(query, store, project)
        ]
        return tuple(sorted(known, key=lambda found: found.sequence, reverse=True))

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._db.close()

    def _run(self, statement: str, *values: object) -> list[Any]:
        with self._lock, self._explained():
            return self._db.execute(statement, values).fetchall()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        if self._closed:
            raise closed_error()
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            raise ColabPersistError(
                f"Cannot use the ledger {self._path}: {error}. Check the disk and the home. "
                "Before moving a damaged ledger aside, end its runtimes on Colab's own site."
            ) from error
