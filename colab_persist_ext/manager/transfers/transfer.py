"""One transfer's traffic with a runtime, verified by hash. It counts as work while it lasts."""

import itertools
import threading
import uuid
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Concatenate, ParamSpec, Self, TypeVar

from colab_persist_ext.base.logs import logged
from colab_persist_ext.errors import ColabPersistError
from colab_persist_ext.manager.connection.runtime import Runtime
from colab_persist_ext.protocol import blobs, calls, layout
from colab_persist_ext.protocol.files import BATCH_BYTES
from colab_persist_ext.protocol.records import Activity, Blob
from colab_persist_ext.protocol.wire import Request

_FOLDER = f"content/{layout.BLOBS}"
_RENEW_SECONDS = 15

P = ParamSpec("P")
R = TypeVar("R")


class FileTransfer:
    """It counts as work by a lease, which its first call takes unless one was already `granted`."""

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

    def upload(self, data: blobs.Data) -> Blob:
        control = self._runtime.control
        blob, payload = control.release.wrap(self._new_name(), data)
        if payload is None or control.put_blob(blob.name, payload):
            return blob
        name = self._new_name()  # What went by the other route may yet arrive.
        self._runtime.server.upload(f"{_FOLDER}/{name}", payload)
        return replace(blob, name=name)

    def fetch(self, blob: Blob) -> bytes:
        """Read a blob, and remove it from the runtime."""
        if blob.inline is not None:
            return blobs.inline_data(blob)
        data = b"".join(blobs.unwrap(blob, [self._runtime.server.read(f"{_FOLDER}/{blob.name}")]))
        self._runtime.control.call(calls.DropBlobs((blob.name,)))
        return data

    def fetch_to_file(self, blob: Blob, path: Path) -> None:
        def write(pieces: Iterable[bytes]) -> None:
            with path.open("wb") as file:
                file.writelines(blobs.unwrap(blob, pieces))

        if blob.size <= self._runtime.control.release.blob_part_bytes or self._can_stream():
            self._runtime.server.download(f"{_FOLDER}/{blob.name}", write)
        else:
            offsets = range(0, blob.size, BATCH_BYTES)
            write(self.fetch(self.call(calls.ReadBlob, blob.name, at)) for at in offsets)

    def _can_stream(self) -> bool:
        """Whether `/files` works. The contents route holds a file in memory several times over."""
        control, abilities = self._runtime.control, self._runtime.server.abilities
        if abilities.has("raw_files") is None:
            control.report()
        return bool(abilities.has("raw_files"))

    def _renew(self) -> None:
        """On a slow line, one request can outlast a lease."""
        while not self._ended.wait(_RENEW_SECONDS):
            if self._is_held:
                with logged(ColabPersistError):
                    self.call(calls.MissingBlobs, [])

    def _new_name(self) -> str:
        return f"{self._lease.id}-up{next(self._numbers)}"
