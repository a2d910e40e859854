"""HTTP for a laptop: its line may be slow, and its open connections die while it sleeps."""

import io
import time
from typing import Any

import requests

_TRUSTED_SECONDS = 10
_SMALL_BODY_BYTES = 64 << 10
# What has left this process can wait in buffers on the way, where we cannot see it move.
_BUFFERED_BYTES = 8 << 20
_SLOWEST_BYTES_PER_SECOND = 25_000  # 100 kB/s, shared by parallel uploads.


class Connections(requests.Session):
    """Its timeouts bound a silence, never a whole upload, and it reuses only fresh connections."""

    _answered_at = 0.0

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        if time.time() - self._answered_at > _TRUSTED_SECONDS:  # The wall clock counts sleep.
            self.close()
        if isinstance(body := request.body, bytes) and len(body) > _SMALL_BODY_BYTES:
            # Bytes would go in one call, under one timeout. A file goes block by block.
            request.body = io.BytesIO(body)  # type: ignore[assignment]
            draining = min(len(body), _BUFFERED_BYTES) / _SLOWEST_BYTES_PER_SECOND
            options["timeout"] = options["timeout"][1] + draining
        try:
            response = super().send(request, **options)
        except requests.RequestException:
            self.close()  # Whatever ended this connection has likely ended the others.
            raise
        self._answered_at = time.time()
        return response
