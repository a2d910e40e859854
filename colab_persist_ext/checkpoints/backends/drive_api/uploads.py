"""Uploads one file. Its id is chosen beforehand, so that a retry cannot make a duplicate."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, BinaryIO
from urllib.parse import urlsplit

import requests

from colab_persist_ext.checkpoints.backends.drive_api.client import FILES, Client, document
from colab_persist_ext.checkpoints.backends.drive_api.failures import NotFoundError, TransientError

FIELDS = "id,name,size,sha256Checksum,md5Checksum,trashed"
CHUNK_BYTES = 16 * 1024**2  # Drive takes only multiples of 256 KiB.
_MULTIPART_BYTES = 4 * 1024**2
_UPLOAD = "/upload" + FILES


def upload(
    client: Client,
    metadata: dict[str, Any],
    source: BinaryIO,
    size: int,
    advance: Callable[[int], None],
) -> dict[str, Any]:
    """Upload `source`, and return Drive's description of the new file."""
    if size > _MULTIPART_BYTES:
        response = _Resumable(client, metadata, source, size, advance).run()
    else:
        source.seek(0)
        response = _multipart(client, metadata, source.read(size))
        advance(size)
    if response.status_code == 409:  # An earlier try worked, and its reply was lost.
        return client.get(f"{FILES}/{metadata['id']}", fields=FIELDS)
    return document(response)


def _multipart(client: Client, metadata: dict[str, Any], content: bytes) -> requests.Response:
    boundary = os.urandom(16).hex()
    head = (
        f"--{boundary}\r\nContent-Type: application/json\r\n\r\n{json.dumps(metadata)}\r\n"
        f"--{boundary}\r\nContent-Type: application/octet-stream\r\n\r\n"
    )
    return client.request(
        "POST",
        _UPLOAD,
        params={"uploadType": "multipart", "fields": FIELDS},
        headers={"Content-Type": f"multipart/related; boundary={boundary}"},
        data=head.encode() + content + f"\r\n--{boundary}--".encode(),
    )


@dataclass(repr=False)  # The session's address is a credential.
class _Resumable:
    client: Client
    metadata: dict[str, Any]
    source: BinaryIO
    size: int
    advance: Callable[[int], None]
    _session: str | None = None
    _stored: int | None = None  # The bytes that Drive holds. Unknown after a failure.
    _furthest: int = 0

    def run(self) -> requests.Response:
        # Retries start afresh only after progress, so sessions that keep expiring end in an error.
        while (response := self.client.retry(self._send_more)) is None:
            pass
        self.advance(self.size - self._furthest)
        return response

    def _send_more(self) -> requests.Response | None:
        """Drive's final reply, or None as soon as Drive holds more of the file than ever before."""
        if self._session is None:
            if (response := self._open_session()).status_code == 409:
                return response
            # Only the path is kept, so that the token goes to no other host.
            address = urlsplit(response.headers.get("Location", ""))
            self._session, self._stored = f"{address.path}?{address.query}", 0
        while True:
            before = self._stored
            if (response := self._put(self._session)).status_code != 308:
                return response
            last_byte = response.headers.get("Range", "").rpartition("-")[2]
            self._stored = int(last_byte) + 1 if last_byte else 0
            if self._stored > self._furthest:
                self.advance(self._stored - self._furthest)
                self._furthest = self._stored
                return None
            if before is not None and self._stored <= before:
                raise TransientError("Drive keeps none of what is sent. Try again later.")

    def _open_session(self) -> requests.Response:
        return self.client.send(
            "POST",
            _UPLOAD,
            params={"uploadType": "resumable", "fields": FIELDS},
            headers={"X-Upload-Content-Length": str(self.size)},
            json=self.metadata,
        )

    def _put(self, session: str) -> requests.Response:
        """Send the next chunk or, after a failure, ask how much arrived."""
        offset, self._stored = self._stored, None
        chunk, extent = b"", "*"
        if offset is not None:
            self.source.seek(offset)
            if chunk := self.source.read(min(CHUNK_BYTES, self.size - offset)):
                extent = f"{offset}-{offset + len(chunk) - 1}"
        headers = {"Content-Range": f"bytes {extent}/{self.size}"}
        try:
            return self.client.send("PUT", session, headers=headers, data=chunk)
        except NotFoundError:
            self._session = None
            raise TransientError("Drive dropped the upload. Try again later.") from None
