"""One transfer's traffic with a runtime, verified by hash. It counts as work while it lasts."""

import hashlib
import itertools
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from colab_persist_ext.errors import ColabPersistError, TransferError
from colab_persist_ext.manager.runtime import Runtime
from colab_persist_ext.vm import layout
from colab_persist_ext.vm.records import Activity, Blob

_FOLDER = f"content/{layout.BLOBS}"


class Courier:
    def __init__(self, runtime: Runtime, project: str, client: str) -> None:
        self.project = project
        self._runtime = runtime
        self._lease = Activity(f"copy-{uuid.uuid4().hex[:8]}", "transfer", project, client)
        self._numbers = itertools.count()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(ColabPersistError):  # The lease also lapses by itself.
            self._runtime.control.call("end_transfer", id=self._lease.id)

    def call(self, method: str, **arguments: object) -> Any:
        return self._runtime.control.call(method, lease=self._lease, **arguments)

    def upload(self, data: bytes | memoryview, sha256: str | None = None) -> Blob:
        name = f"{self._lease.id}-up{next(self._numbers)}"
        self._runtime.server.upload(f"{_FOLDER}/{name}", data)
        return Blob(name, len(data), sha256 or hashlib.sha256(data).hexdigest())

    def fetch(self, blob: Blob) -> bytes:
        """Read a blob, and remove it from the runtime."""
        data = self._runtime.server.read(f"{_FOLDER}/{blob.name}")
        _verify(blob, hashlib.sha256(data).hexdigest())
        self._runtime.control.call("drop_blobs", names=[blob.name])
        return data


def fetch_to_file(runtime: Runtime, blob: Blob, path: Path) -> None:
    def write(pieces: Iterator[bytes]) -> str:
        digest = hashlib.sha256()
        with path.open("wb") as file:
            for piece in pieces:
                digest.update(piece)
                file.write(piece)
        return digest.hexdigest()

    _verify(blob, runtime.server.download(f"{_FOLDER}/{blob.name}", write))


def _verify(blob: Blob, sha256: str) -> None:
    if sha256 != blob.sha256:
        raise TransferError("A download was damaged on its way from the runtime. Fetch it again.")
