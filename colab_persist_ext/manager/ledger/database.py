"""The local record of allocations, jobs and last known checkpoints, shared by all front ends."""

import json
import os
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

from filelock import FileLock

from colab_persist_ext.checkpoints import Checkpoint
from colab_persist_ext.errors import ColabPersistError, NewerFormatError, RuntimeUnreachableError
from colab_persist_ext.processes import ProcessId
from colab_persist_ext.protocol import wire
from colab_persist_ext.protocol.records import ACTIVE, JobStatus, Policy
from colab_persist_ext.providers.hardware import Hardware

_VERSION = 1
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

State = Literal[
    "requested",  # The request may have gone out. No machine has been seen yet.
    "abandoned",  # Likewise, but nobody wants it any more: release it if it appears.
    "granted",  # The machine exists, and no work has touched it.
    "active",  # It may hold unsaved work.
    "releasing",  # It holds nothing that is still wanted.
    "unverified",  # Likewise, and an attempt to prove it gone has failed.
    "released",
    "lost",  # Gone, but not at a client's request.
    "not_allocated",
]
OPEN: tuple[State, ...] = ("requested", "abandoned", "granted", "active", "releasing", "unverified")


@dataclass(frozen=True)
class Allocation:
    id: str  # The key under which the provider knows it; on Colab, the notebook hash.
    provider: str
    name: str
    hardware: Hardware
    store: str | None  # None for an ephemeral runtime.
    state: State = "requested"
    requested_at: float = field(default_factory=time.time)
    endpoint: str | None = None
    hourly_rate: float | None = None
    rate_before: float | None = None  # The account's, when this one was asked for.
    projects: tuple[str, ...] = ()
    clients: dict[str, ProcessId] = field(default_factory=dict)
    owner: str | None = None  # The provider's word for the account that asked for it.
    was_ready: bool = False  # Whether it ever became active.
    fate: str = ""  # How it was lost, where that is known.
    policy: Policy | None = None  # The limits that it was asked for with, whoever sets it up.

    @property
    def is_unclaimed(self) -> bool:
        """Granted and never used, with nobody left who is waiting for it."""
        return self.state == "granted" and not any(map(ProcessId.is_alive, self.clients.values()))


@dataclass(frozen=True)
class JobRow:
    id: str
    provider: str
    runtime: str
    project: str
    kind: Literal["script", "cell", "compute"]
    label: str
    client: str
    stop_after: bool
    request_id: str | None = None
    owner: ProcessId = field(default_factory=lambda: ProcessId.of(os.getpid()))
    created_at: float = field(default_factory=time.time)
    allocation: str | None = None
    submitted: bool = False
    status: JobStatus = "queued"
    exit_code: int | None = None
    detail: str = ""
    checkpoint: Checkpoint | None = None
    shown: int = 0  # How many bytes of its log have been followed.


Row = TypeVar("Row", Allocation, JobRow)
_TABLES = {Allocation: "allocations", JobRow: "jobs"}


def closed_error() -> RuntimeUnreachableError:
    return RuntimeUnreachableError(
        "The manager was closed during this call. Work that had begun goes on: see %colab_status."
    )


class Ledger:
    def __init__(self, home: Path) -> None:
        self._path = home / "ledger.sqlite"
        self._lock = threading.RLock()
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

    def get(self, kind: type[Row], id: str | None) -> Row | None:
        rows = self._run(f"SELECT data FROM {_TABLES[kind]} WHERE id = ?", id)
        return wire.decode(kind, json.loads(rows[0][0])) if rows else None

    def reread(self, row: Row) -> Row:
        return self.get(type(row), row.id) or row

    def select(self, kind: type[Row], /, **wanted: str | tuple[str, ...]) -> list[Row]:
        """The rows whose fields have these values, or one of these values. Newest first."""
        choices = {
            key: (value,) if isinstance(value, str) else value for key, value in wanted.items()
        }
        tests = [
            f"json_extract(data, '$.{key}') IN ({','.join('?' * len(values))})"
            for key, values in choices.items()
        ]
        rows = self._run(
            f"SELECT data FROM {_TABLES[kind]} WHERE {' AND '.join(tests)} ORDER BY rowid DESC",
            *(value for values in choices.values() for value in values),
        )
        return [wire.decode(kind, json.loads(data)) for (data,) in rows]

    def update(self, row: Row, **changes: Any) -> Row:
        with self.transaction():
            row = replace(self.reread(row), **changes)
            table = _TABLES[type(row)]
            for key, value in changes.items():  # By field, which spares those we do not know.
                self._run(
                    f"UPDATE {table} SET data = json_set(data, ?, json(?)) WHERE id = ?",
                    f"$.{key}",
                    wire.dumps(value),
                    row.id,
                )
        return row

    def move(self, row: Allocation, origins: Iterable[State], **changes: Any) -> Allocation:
        """Update an allocation only if it is still in one of these states. Returns it as it is."""
        with self.transaction():
            row = self.reread(row)
            return self.update(row, **changes) if row.state in origins else row

    def advance(self, row: JobRow, **changes: Any) -> JobRow:
        """Update a job unless it has ended, as another follower may have seen. Returns it."""
        with self.transaction():
            row = self.reread(row)
            return self.update(row, **changes) if row.status in (*ACTIVE, "unknown") else row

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
