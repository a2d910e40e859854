"""The REST API. Every request here can safely be repeated, and is, while the server is away."""

import ipaddress
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol, TypeVar
from urllib.parse import quote, urlsplit

import pybase64
import requests

from colab_persist_ext.errors import RuntimeUnreachableError

T = TypeVar("T")
PATIENCE_SECONDS = 180  # A new Colab VM can take this long, and may restart its server once.
_TIMEOUTS = (10, 60)


class Address(Protocol):
    @property
    def url(self) -> str: ...

    @property
    def headers(self) -> Mapping[str, str]: ...


class Access(Protocol):
    def current(self) -> Address: ...

    def renew(self) -> bool:
        """Try to get fresh headers. Raises if the server is known to be gone."""

    def pause(self, seconds: float) -> None:
        """Wait before another try. Raises as soon as there is to be none."""


class NotFoundError(RuntimeUnreachableError):
    """The server lacks this file or kernel, even when asked with a fresh token."""


class AttemptError(Exception):
    """One try failed. Its text never holds a URL or a header."""

    def __init__(self, cause: str, status: int | None = None) -> None:
        super().__init__(cause)
        self.status = status


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class JupyterServer:
    def __init__(self, access: Access) -> None:
        self.access = access
        self._http = requests.Session()

    def open_kernel(self, path: str) -> str:
        """The id of the kernel that goes by this path, which is started if there is none."""
        session = {"path": path, "name": path, "type": "console", "kernel": {"name": "python3"}}
        return str(self._request("POST", "api/sessions", json=session).json()["kernel"]["id"])

    def file_sizes(self, folder: str) -> dict[str, int]:
        listing = self._request("GET", f"api/contents/{quote(folder)}").json()["content"]
        return {item["name"]: item["size"] for item in listing}

    def upload(self, path: str, data: bytes | memoryview) -> None:
        body = b'{"type":"file","format":"base64","content":"%s"}' % pybase64.b64encode(data)
        self._request("PUT", f"api/contents/{quote(path)}", data=body)

    def read(self, path: str, patience: float = PATIENCE_SECONDS) -> bytes:
        return self._request("GET", f"files/{quote(path)}", patience).content

    def download(self, path: str, consume: Callable[[Iterator[bytes]], T]) -> T:
        """Stream a file into `consume`, which starts over if the connection breaks."""

        def attempt(address: Address) -> T:
            with self._send(address, "GET", f"files/{quote(path)}", stream=True) as response:
                return consume(response.iter_content(1 << 20))

        return self.persist(attempt)

    def persist(self, attempt: Callable[[Address], T], patience: float = PATIENCE_SECONDS) -> T:
        """Repeat `attempt` until it works, the server is known to be gone, or patience ends."""
        deadline, pause, renewed = time.monotonic() + patience, 0.1, False
        while True:
            try:
                return attempt(self.access.current())
            except requests.RequestException as error:
                failure = AttemptError(type(error).__name__)
            except AttemptError as error:
                failure = error
            # An expired token, a missing file and a dead machine can all look like this.
            if failure.status == 404 and renewed and self._is_answering():
                raise NotFoundError("The runtime lacks a file or kernel. Try again.")
            refused = failure.status not in (None, 401, 403, 404, 408, 429, 500, 502, 503, 504)
            if refused or (renewed and time.monotonic() > deadline):
                raise _unreachable(failure)
            if renewed or failure.status not in (401, 403, 404):
                self.access.pause(pause)
                pause = min(pause * 2, 5)
            renewed = self.access.renew()
            if not renewed and time.monotonic() > deadline:
                raise _unreachable(failure)
            if not renewed:
                self.access.pause(pause)

    def close(self) -> None:
        self._http.close()

    def _is_answering(self) -> bool:
        """A machine that is starting or dying is listed, and yet has nothing behind its proxy."""
        try:
            self._send(self.access.current(), "GET", "api").close()
        except (requests.RequestException, AttemptError):
            return False
        return True

    def _request(
        self, method: str, route: str, patience: float = PATIENCE_SECONDS, **options: Any
    ) -> requests.Response:
        return self.persist(lambda address: self._send(address, method, route, **options), patience)

    def _send(self, address: Address, method: str, route: str, **options: Any) -> requests.Response:
        self._http.trust_env = not is_loopback(address.url)
        response = self._http.request(
            method,
            f"{address.url.rstrip('/')}/{route}",
            headers={**address.headers, "Content-Type": "application/json"},
            timeout=_TIMEOUTS,
            allow_redirects=False,  # A redirect would carry the token elsewhere.
            **options,
        )
        if response.status_code >= 300:
            response.close()
            raise AttemptError(f"HTTP {response.status_code}", response.status_code)
        return response


def _unreachable(failure: AttemptError) -> RuntimeUnreachableError:
    return RuntimeUnreachableError(
        f"The runtime does not answer ({failure}), and may still be running. Check your "
        "connection and try again; %colab_stop --discard releases it without saving."
    )
