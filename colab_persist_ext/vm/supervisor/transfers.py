"""The runtime's half of a transfer. Bytes travel as blobs, through Jupyter's file routes."""

import hashlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path

from colab_persist_ext.checkpoints import MissingObjectError
from colab_persist_ext.errors import TransferError
from colab_persist_ext.events import Listener
from colab_persist_ext.protocol.records import (
    Activity,
    Blob,
    FileEntry,
    FileTree,
    History,
    JobRecord,
    Slice,
)
from colab_persist_ext.vm import files
from colab_persist_ext.vm.history import survey
from colab_persist_ext.vm.job_files import read_stored_job
from colab_persist_ext.vm.supervisor.context import Context
from colab_persist_ext.vm.supervisor.projects.project import Project
from colab_persist_ext.vm.supervisor.projects.projects import Projects

_LEASE_SECONDS = 60  # A transfer whose client has died stops counting as work after this long.
_PARALLEL_PARTS = 3


class Transfers:
    def __init__(self, context: Context, projects: Projects) -> None:
        self._context = context
        self._projects = projects
        self._blobs = context.layout.blobs
        self._leases: dict[str, float] = {}

    def scan(self, lease: Activity, path: str) -> FileTree:
        return files.scan(self._locate(lease, path, only_reads=True))

    def look_up(self, lease: Activity, path: str, names: list[str]) -> dict[str, FileEntry]:
        return files.look_up(self._locate(lease, path), names)

    def read(self, lease: Activity, path: str, slices: tuple[Slice, ...]) -> Blob:
        source = self._locate(lease, path, only_reads=True)
        return self.offer(lease, files.read_batch(source, slices))

    def write(self, lease: Activity, path: str, slices: tuple[Slice, ...], blob: Blob) -> None:
        target = self._locate(lease, path)
        if self._context.storage:  # Files that cannot be saved would keep the runtime up for good.
            self._context.storage.require()
        written = files.write_batch(target, slices, self._take(blob))
        for file in written:
            if file.suffix == ".py":  # Python would miss a same-size edit within one second.
                for compiled in file.parent.glob(f"__pycache__/{file.stem}.*.pyc"):
                    compiled.unlink(missing_ok=True)
        self._projects.get(lease.project).note_upload(written)

    def offer(self, lease: Activity, data: bytes) -> Blob:
        """Put bytes where the client can fetch them."""
        self.renew(lease)
        name = f"{lease.id}-{os.urandom(4).hex()}"
        (self._blobs / name).write_bytes(data)
        return Blob(name, len(data), hashlib.sha256(data).hexdigest())

    def part(self, lease: Activity, name: str, offset: int) -> Blob:
        """One batch of a blob, for a route that cannot carry it whole."""
        with (self._blobs / name).open("rb") as file:
            file.seek(offset)
            return self.offer(lease, file.read(files.BATCH_BYTES))

    def drop(self, names: tuple[str, ...]) -> None:
        for name in names:
            (self._blobs / name).unlink(missing_ok=True)

    def missing(self, lease: Activity, names: list[str]) -> list[str]:
        self.renew(lease)
        return [name for name in names if not (self._blobs / name).exists()]

    def join(self, lease: Activity, name: str, parts: tuple[Blob, ...]) -> None:
        """Make one input of its parts, in place of that variable's earlier value."""
        self.renew(lease)
        draft = self._blobs / f"{lease.id}-joined"

        def place(part: Blob, offset: int) -> None:
            with draft.open("r+b") as file:
                file.seek(offset)
                file.write(self._take(part))

        draft.write_bytes(b"")
        with ThreadPoolExecutor(_PARALLEL_PARTS) as pool:
            list(pool.map(place, parts, accumulate((part.size for part in parts), initial=0)))
        self._drop(f"{name.rpartition('-')[0]}-*")
        draft.replace(self._blobs / name)

    def renew(self, lease: Activity, only_reads: bool = False) -> None:
        self._context.gate.admit(lease, only_reads)
        self._leases[lease.id] = time.monotonic() + _LEASE_SECONDS

    def end(self, id: str) -> None:
        self._leases.pop(id, None)
        self._context.gate.finish(id)
        self._drop(f"{id}-*")

    def tick(self) -> None:
        for id, expiry in list(self._leases.items()):
            if time.monotonic() > expiry:
                del self._leases[id]
                self._context.gate.finish(id)

    def _locate(self, lease: Activity, path: str, only_reads: bool = False) -> Path:
        # Drive need not be mounted: this is also how files are rescued when it cannot be.
        self.renew(lease, only_reads)
        return files.inside(self._projects.get(lease.project).root, path)

    def _take(self, blob: Blob) -> bytes:
        path = self._blobs / blob.name
        data = path.read_bytes()
        path.unlink()
        if hashlib.sha256(data).hexdigest() != blob.sha256:
            raise TransferError("An upload was damaged on its way to the runtime. Send it again.")
        return data

    def _drop(self, pattern: str) -> None:
        for path in self._blobs.glob(pattern):
            path.unlink(missing_ok=True)


class Catalog:
    def __init__(self, context: Context, projects: Projects, transfers: Transfers) -> None:
        self._context = context
        self._projects = projects
        self._transfers = transfers

    def list_checkpoints(
        self, project: str, client: str, verify: bool, prune: bool, listener: Listener
    ) -> History:
        target = self._readable(project)
        if not (verify or prune):
            return survey(target.repository, target.stamp)
        activity = Activity(f"check-{os.urandom(3).hex()}", "transfer", project, client)
        with self._context.gate.working(activity), self._context.store_lock:
            return survey(target.repository, target.stamp, verify, prune, listener)

    def stored_job(self, project: str, id: str) -> JobRecord | None:
        return read_stored_job(self._readable(project).repository, id)

    def list_objects(self, lease: Activity, folder: str) -> dict[str, int]:
        self._transfers.renew(lease)
        return self._readable(lease.project).storage.store.list(folder)

    def read_object(
        self, lease: Activity, key: str, offset: int, length: int | None
    ) -> Blob | None:
        try:
            data = self._readable(lease.project).storage.store.read(key, offset, length)
        except MissingObjectError:
            return None
        return self._transfers.offer(lease, data)

    def _readable(self, name: str) -> Project:
        project = self._projects.get(name)
        project.storage.require()
        return project
