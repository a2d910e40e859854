"""Authorized requests to Drive, tried again while that can help."""

import logging
import time
from collections.abc import Callable
from typing import Any, TypeVar

import requests

from colab_persist_ext.base.backoff import Backoff
from colab_persist_ext.base.connections import Connections
from colab_persist_ext.checkpoints.backends.drive_api.access import AccessLapsedError, DriveAccess
from colab_persist_ext.checkpoints.backends.drive_api.failures import (
    TransientError,
    explain,
    without_session_id,
)
from colab_persist_ext.errors import StoreError

T = TypeVar("T")

FILES = "/drive/v3/files"
_TIMEOUTS = (20, 120)
# These are not failures: 308 is an unfinished upload, 409 a repeat of our own create, and 416 a
# range past the end.
_EXPECTED = (308, 409, 416)

_BACKOFF = Backoff(1, 32, tries=8)  # As Google advises.


class Client:
    def __init__(self, access: Callable[[], DriveAccess], backoff: Backoff | None = None) -> None:
        self._access = access
        self._backoff = backoff or _BACKOFF
        self._session = Connections()
        for name in ("urllib3.connectionpool", "urllib3.connection"):
            logging.getLogger(name).addFilter(_hide_session_ids)

    def retry(self, attempt: Callable[[], T]) -> T:
        return self._backoff.retry(attempt, TransientError, "Drive")

    def poll(self, condition: Callable[[], bool]) -> bool:
        return any(condition() for _ in self._backoff.attempts())

    def request(self, method: str, path: str, **options: Any) -> requests.Response:
        """Send a request, with retries. It must be safe to repeat."""
        return self.retry(lambda: self.send(method, path, **options))

    def get(self, path: str, **params: str | int | None) -> dict[str, Any]:
        return self.retry(lambda: document(self.send("GET", path, params=params)))

    def send(self, method: str, path: str, **options: Any) -> requests.Response:
        """Send a request once, and again after a 401 in case the token has just been renewed."""
        for _ in range(2):
            access = self._access()
            if access.expires_at <= time.time():
                raise AccessLapsedError("The Drive token has expired")
            response = self._exchange(access, method, path, options)
            if response.status_code < 300 or response.status_code in _EXPECTED:
                return response
            if response.status_code != 401:
                raise explain(response, access)
        raise AccessLapsedError("Drive no longer accepts the token")

    def free_space(self) -> int | None:
        quota = self.get("/drive/v3/about", fields="storageQuota")["storageQuota"]
        return max(int(quota["limit"]) - int(quota["usage"]), 0) if "limit" in quota else None

    def _exchange(
        self, access: DriveAccess, method: str, path: str, options: dict[str, Any]
    ) -> requests.Response:
        # As `auth`, since requests lets a .netrc file replace a plain Authorization header.
        def authorize(request: requests.PreparedRequest) -> requests.PreparedRequest:
            request.headers["Authorization"] = f"Bearer {access.token}"
            if access.quota_project:
                request.headers["x-goog-user-project"] = access.quota_project
            return request

        url = access.url.rstrip("/") + path
        try:
            return self._session.request(
                method,
                url,
                auth=authorize,
                timeout=_TIMEOUTS,
                allow_redirects=method == "GET",
                **options,
            )
        except (OSError, ValueError) as error:
            cause = type(error).__name__  # The error itself holds the address and the token.
        raise TransientError(f"Drive did not answer ({cause}). Check the network, and try again.")


def document(response: requests.Response) -> dict[str, Any]:
    try:
        content = response.json()
    except ValueError:
        content = None
    if not isinstance(content, dict):
        raise StoreError("Drive's answer is not JSON. Check the drive_url setting, and any proxy.")
    return content


def _hide_session_ids(record: logging.LogRecord) -> bool:
    """urllib3 logs every address, and that of an upload session is a credential."""
    record.msg, record.args = without_session_id(record.getMessage()), ()
    return True
