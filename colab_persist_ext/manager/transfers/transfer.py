"""One transfer's traffic with a runtime, verified by hash. It counts as work while it lasts."""

import hashlib
import itertools
import threading
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Concatenate, ParamSpec, Self, TypeVar

from colab_persist_ext.errors import ColabPersistError, TransferError
from colab_persist_ext.logs import logged
from colab_persist_ext.manager.connection.runtime import Runtime
from colab_persist_ext.protocol import calls, layout
from colab_persist_ext.protocol.records import Activity, Blob
from colab_persist_ext.protocol.wire import Request
from colab_persist_ext.vm.files import BATCH_BYTES

_FOLDER = f"content/{layout.BLOBS}"
_RENEW_SECONDS = 15

P = ParamSpec("P")
R = TypeVar("R")


class FileTransfer:
    """Its first call takes a lease, unless the runtime has already `granted` one."""

    def __init__(
        self, runtime: Runtime, project: str, client: str, granted: Activity | None = None
    ) -> None:
        self.project = project
        self._runtime = runtime
        self._lease = granted or Activity(
            f"copy-{uuid.uuid4().hex[:8]}", "transfer", project, client
        )
        self._is_held = granted is not None
        self._numbers = itertools.count()
        self._ended = threading.Event()
        self._renewal = threading.Thread(target=self._renew, daemon=True)

    def __enter__(self) -> Self:
        self._renewal.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._renewal.join()  # Or a last renewal could come after the end.
        with logged(ColabPersistError):  # The lease also lapses by itself.
            self._runtime.control.call(calls.EndTransfer(self._lease.id))

    def call(
        self,
        request: Callable[Concatenate[Activity, P], Request[R]],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R:
        """Make a request whose first field is the lease."""
        reply = self._runtime.control.call(request(self._lease, *args, **kwargs))
        self._is_held = True
        return reply

    def upload(self, data: bytes | memoryview, sha256: str | None = None) -> Blob:
        name = f"{self._lease.id}-up{next(self._numbers)}"
        self._runtime.server.upload(f"{_FOLDER}/{name}", data)
        return Blob(name, len(data), sha256 or hashlib.sha256(data).hexdigest())

    def fetch(self, blob: Blob) -> bytes:
        """Read a blob, and remove it from the runtime."""
        data = self._runtime.server.read(f"{_FOLDER}/{blob.name}")
        _verify(blob, hashlib.sha256(data).hexdigest())
        self._runtime.control.call(calls.DropBlobs((blob.name,)))
        return data

    def fetch_to_file(self, blob: Blob, path: Path) -> None:
        def write(pieces: Iterable[bytes]) -> str:
            digest = hashlib.sha256()
            with path.open("wb") as file:
                for piece in pieces:
                    digest.update(piece)
                    file.write(piece)
            return digest.hexdigest()

        if blob.size <= BATCH_BYTES or self._can_stream():
            _verify(blob, self._runtime.server.download(f"{_FOLDER}/{blob.name}", write))
            return
        parts = (
            self.call(calls.ReadBlob, blob.name, offset)
            for offset in range(0, blob.size, BATCH_BYTES)
        )
        _verify(blob, write(map(self.fetch, parts)))

    def _can_stream(self) -> bool:
        """The other route holds a whole file in memory, several times over."""
        runtime = self._runtime
        if runtime.server.serves_raw_files is None:
            runtime.control.report()
        return runtime.server.serves_raw_files or not runtime.control.knows(calls.ReadBlob)

    def _renew(self) -> None:
        """On a slow line, one request can outlast a lease."""
        while not self._ended.wait(_RENEW_SECONDS):
            if self._is_held:
                with logged(ColabPersistError):
                    self.call(calls.MissingBlobs, [])


def _verify(blob: Blob, sha256: str) -> None:
    if sha256 != blob.sha256:
        raise TransferError("A download was damaged on its way from the runtime. Fetch it again.")
