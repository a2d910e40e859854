"""The runtime's half of a transfer. Bytes travel as blobs, through Jupyter's file routes."""

import io
import os
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from pathlib import Path

from colab_persist_ext.base.locks import Lock, Rank
from colab_persist_ext.checkpoints import MissingObjectError, Store
from colab_persist_ext.checkpoints.upkeep import whole_projects
from colab_persist_ext.protocol import blobs, files
from colab_persist_ext.protocol.records import (
    Activity,
    Blob,
    FileChunk,
    FileEntry,
    FileTree,
    Slice,
)
from colab_persist_ext.protocol.wire import UnpreparedError
from colab_persist_ext.stores.base import Storage
from colab_persist_ext.vm.supervisor.gate import Gate
from colab_persist_ext.vm.supervisor.projects.elsewhere import users_entries
from colab_persist_ext.vm.supervisor.projects.projects import Projects

_LEASE_SECONDS = 60  # A transfer whose client has died stops counting as work after this long.
_PARALLEL_PARTS = 3
_PIECE_BYTES = 1 << 18  # Small enough for the allocator to reuse, which is faster.


@dataclass
class Transfers:
    _blobs: Path
    _storage: Storage
    _gate: Gate
    _projects: Projects

    def __post_init__(self) -> None:
        self._lock = Lock(Rank.LEASES)  # Owns the next.
        self._leases: dict[str, float] = {}  # When each lapses.

    def scan(self, lease: Activity, path: str) -> FileTree:
        root = self._locate(lease, path, only_reads=True)
        if root != self._blobs.parents[1]:
            return files.scan(root)
        own = {entry.name for entry in users_entries(root)}  # Not Drive, and not our own files.
        found = files.scan(root, lambda below, is_folder: below.partition("/")[0] not in own)
        return replace(found, left_out=tuple(p for p in found.left_out if "/" in p or p in own))

    def look_up(self, lease: Activity, path: str, names: list[str]) -> dict[str, FileEntry]:
        return files.look_up(self._locate(lease, path), names)

    def chunk(
        self, lease: Activity, path: str, names: list[str]
    ) -> dict[str, tuple[FileChunk, ...]]:
        root = self._locate(lease, path)
        return {name: files.chunks_of(files.inside(root, name)) for name in names}

    def read(self, lease: Activity, path: str, slices: tuple[Slice, ...]) -> Blob:
        source = self._locate(lease, path, only_reads=True)
        return self.offer(lease, files.read_batch(source, slices))

    def write(self, lease: Activity, path: str, slices: tuple[Slice, ...], blob: Blob) -> None:
        target = self._locate(lease, path)
        self._storage.require_for_work()  # Files that cannot be saved keep the runtime up.
        written = files.write_batch(target, slices, self._take(blob))
        for file in written:
            if file.suffix == ".py":  # Python would miss a same-size edit within one second.
                for compiled in file.parent.glob(f"__pycache__/{file.stem}.*.pyc"):
                    compiled.unlink(missing_ok=True)
        self._projects.get(lease.project).kernel.note_upload(written)

    def list_objects(self, lease: Activity, folder: str) -> dict[str, int]:
        """This and the next few let a client use a mounted Drive, which it cannot reach itself."""
        return self._store(lease).list(folder)

    def list_folders(self, lease: Activity) -> list[str]:
        return sorted(self._store(lease).folders())

    def write_object(self, lease: Activity, key: str, parts: tuple[Blob, ...]) -> None:
        self._store(lease).write(key, io.BytesIO(b"".join(map(self._take, parts))))

    def copy_object(self, lease: Activity, source: str, target: str) -> None:
        whole_projects.copy_object(self._store(lease), source, target)

    def delete_object(self, lease: Activity, key: str) -> None:
        self._store(lease).delete(key)

    def read_object(
        self, lease: Activity, key: str, offset: int, length: int | None
    ) -> Blob | None:
        self._storage.require()
        with suppress(MissingObjectError):
            return self.offer(lease, self._storage.store.read(key, offset, length))
        return None

    def offer(self, lease: Activity, data: bytes) -> Blob:
        """Put bytes where the client can fetch them."""
        self.renew(lease)
        blob, payload = blobs.wrap(f"{lease.id}-{os.urandom(4).hex()}", data)
        if payload is not None:
            (self._blobs / blob.name).write_bytes(payload)
        return blob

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

    def require(self, names: Iterable[str]) -> None:
        """Raise unless these inputs are still here. Another client may have replaced one."""
        if not all((self._blobs / name).exists() for name in names):
            raise UnpreparedError("An input is no longer on the runtime.")

    def join(self, lease: Activity, name: str, parts: tuple[Blob, ...]) -> None:
        """Join uploaded parts into one input, which replaces that variable's earlier value."""
        self.renew(lease)
        draft = self._blobs / f"{lease.id}-joined"

        def place(part: Blob, offset: int) -> None:
            with draft.open("r+b") as file:
                file.seek(offset)
                file.writelines(self._take_in_pieces(part))

        draft.write_bytes(b"")
        with ThreadPoolExecutor(_PARALLEL_PARTS) as pool:
            list(
                pool.map(
                    place,
                    parts,
                    accumulate((part.plain_size or part.size for part in parts), initial=0),
                )
            )
        self._drop(f"{name.rpartition('-')[0]}-*")
        draft.replace(self._blobs / name)

    def renew(self, lease: Activity, only_reads: bool = False) -> None:
        with self._lock:
            self._gate.admit(lease, only_reads)
            self._leases[lease.id] = time.monotonic() + _LEASE_SECONDS

    def end(self, id: str) -> None:
        self._give_up(id)
        self._drop(f"{id}-*")

    def tick(self) -> None:
        with self._lock:
            for id in [id for id, expiry in self._leases.items() if time.monotonic() > expiry]:
                self._give_up(id)

    def _give_up(self, lease: str) -> None:
        with self._lock:
            self._leases.pop(lease, None)
            self._gate.finish(lease)

    def _store(self, lease: Activity) -> Store:
        self.renew(lease)
        self._storage.require()
        return self._storage.store

    def _locate(self, lease: Activity, path: str, only_reads: bool = False) -> Path:
        # Drive need not be mounted: this is also how files are rescued when it cannot be.
        self.renew(lease, only_reads)
        return files.inside(self._projects.get(lease.project).folder, path)

    def _take(self, blob: Blob) -> bytes:
        return b"".join(self._take_in_pieces(blob))

    def _drop(self, pattern: str) -> None:
        for path in self._blobs.glob(pattern):
            path.unlink(missing_ok=True)

    def _take_in_pieces(self, blob: Blob) -> Iterator[bytes]:
        if blob.inline is not None:
            yield blobs.inline_data(blob)
            return
        with (path := self._blobs / blob.name).open("rb", buffering=0) as file:
            path.unlink()
            yield from blobs.unwrap(blob, iter(partial(file.read, _PIECE_BYTES), b""))
