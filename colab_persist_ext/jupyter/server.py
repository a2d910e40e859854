"""The REST API. Every request here can safely be repeated, and is, while the server is away."""

import json
from collections.abc import Callable, Iterator, Mapping
from email.utils import parsedate_to_datetime
from typing import Any, Protocol, TypeVar
from urllib.parse import quote

import pybase64
import requests

from colab_persist_ext.base.addresses import is_loopback
from colab_persist_ext.base.backoff import Backoff
from colab_persist_ext.base.connections import Connections
from colab_persist_ext.errors import RuntimeUnreachableError
from colab_persist_ext.jupyter.abilities import Abilities

T = TypeVar("T")
PATIENCE_SECONDS = 180  # A new Colab VM can take this long, and may restart its server once.
_TIMEOUTS = (10, 60)
_PASSING = (None, 408, 429, 500, 502, 503, 504)
_STALE_TOKEN = (401, 403, 404)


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


class NoSuchResourceError(RuntimeUnreachableError):
    """The server lacks this file or kernel, even when asked with a fresh token."""


class AttemptError(Exception):
    """One try failed. Its text never holds a URL or a header."""

    def __init__(self, cause: str, status: int | None = None) -> None:
        super().__init__(cause)
        self.status = status


class JupyterServer:
    def __init__(self, access: Access, abilities: Abilities) -> None:
        self.access, self.abilities = access, abilities
        self.clock = 0.0  # The time on the server's side, at its last answer.
        self._http = Connections()

    def open_kernel(self, path: str) -> str:
        """The id of the kernel that goes by this path, which is started if there is none."""
        session = {"path": path, "name": path, "type": "console", "kernel": {"name": "python3"}}
        return str(self._request("POST", "api/sessions", json=session).json()["kernel"]["id"])

    def restart_kernel(self, id: str) -> None:
        self._request("POST", f"api/kernels/{id}/restart")

    def kernel_states(self) -> dict[str, str]:
        kernels = self._request("GET", "api/kernels").json()
        return {kernel["id"]: kernel["execution_state"] for kernel in kernels}

    def file_sizes(self, folder: str) -> dict[str, int | None]:
        """Colab's listing may give no sizes."""
        listing = self._request("GET", f"api/contents/{quote(folder)}").json()["content"]
        return {item["name"]: item.get("size") for item in listing}

    def upload(self, path: str, data: bytes | memoryview) -> None:
        """With the fields that Colab's own clients send. A first chunk replaces the file."""
        fields = {"name": path.rpartition("/")[2], "path": path, "chunk": 1}
        head = json.dumps(fields | {"type": "file", "format": "base64"})[:-1].encode()
        body = b'%s,"content":"%s"}' % (head, pybase64.b64encode(data))
        self._request("PUT", f"api/contents/{quote(path)}", data=body)

    def read(self, path: str, patience: float = PATIENCE_SECONDS) -> bytes:
        return self.download(path, b"".join, patience)

    def download(
        self, path: str, consume: Callable[[Iterator[bytes]], T], patience: float = PATIENCE_SECONDS
    ) -> T:
        """Stream a file into `consume`, which starts over if the connection breaks.

        Colab's own clients never use `/files`, so it may be missing. Their route is the slower.
        """

        def attempt(address: Address) -> T:
            refusal = None
            if self.abilities.has("raw_files") is not False:
                try:
                    response = self._send(address, "GET", f"files/{quote(path)}", stream=True)
                except AttemptError as error:
                    refusal = error.status
                else:
                    self.abilities.note("raw_files", True)
                    with response:
                        return consume(response.iter_content(1 << 20))
            query = {"content": 1, "format": "base64", "type": "file"}
            model = self._send(address, "GET", f"api/contents/{quote(path)}", params=query).json()
            if refusal not in _PASSING:
                self.abilities.note("raw_files", False)
            return consume(iter([pybase64.b64decode(model["content"])]))

        return self.persist(attempt, patience)

    def persist(self, attempt: Callable[[Address], T], patience: float = PATIENCE_SECONDS) -> T:
        """Repeat `attempt` until it works, the server is known to be gone, or patience ends."""

        def with_fresh_access() -> T:
            try:
                return self._try(attempt)
            except AttemptError as failure:
                if failure.status not in (*_PASSING, *_STALE_TOKEN):
                    raise _unreachable(failure) from None
                # An expired token, a missing file and a dead machine can all look alike.
                if not self.access.renew():
                    raise
            try:
                return self._try(attempt)
            except AttemptError as failure:
                if failure.status == 404 and self._is_answering():
                    text = "The runtime lacks a file or kernel. Try again."
                    raise NoSuchResourceError(text) from None
                raise

        try:
            backoff = Backoff(0.1, 5, patience)
            return backoff.retry(with_fresh_access, AttemptError, "the runtime", self.access.pause)
        except AttemptError as failure:
            raise _unreachable(failure) from None

    def close(self) -> None:
        """Drop the open connections. A later request makes a new one."""
        self._http.close()

    def _try(self, attempt: Callable[[Address], T]) -> T:
        try:
            return attempt(self.access.current())
        except requests.RequestException as error:
            cause = type(error).__name__  # The error itself holds the address.
        raise AttemptError(cause)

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
        if date := response.headers.get("Date"):
            self.clock = parsedate_to_datetime(date).timestamp()
        return response


def _unreachable(failure: AttemptError) -> RuntimeUnreachableError:
    return RuntimeUnreachableError(
        f"The runtime does not answer ({failure}), and may still be running. Check your "
        "connection and try again. Left idle, it saves and releases itself."
    )
