"""Short messages to a phone or a chat, through ntfy, Slack, Discord or a plain webhook.

Whoever knows the address can write there, and on ntfy read too. So no error here repeats it.
"""

import base64
import http.client
import importlib
import json
import logging
import re
import ssl
import threading
import urllib.request
from collections import deque
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from html import escape
from typing import Literal
from urllib.parse import unquote, urlencode, urlsplit

from colab_persist_ext.base.addresses import is_loopback
from colab_persist_ext.base.backoff import Backoff
from colab_persist_ext.base.locks import Lock
from colab_persist_ext.base.logs import logged
from colab_persist_ext.errors import ColabPersistError

_ANSWER_SECONDS = 10
_LAST_WORDS_SECONDS = 2
_RETRIES = Backoff(2, 60, tries=6)
_TOPIC = re.compile(r"/[\w-]{1,64}")
_CHATS: dict[str, Callable[[str], dict[str, object]]] = {  # By the path of their webhooks.
    r"/services/T\w+/B\w+/": lambda text: {"text": escape(text, quote=False)},
    r"/api/(v\d+/)?webhooks/\d+/": lambda text: {
        "content": text,
        "allowed_mentions": {"parse": []},
    },
}
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Note:
    """One message. A plain webhook gets these fields, so they may be added to but not changed."""

    event: Literal[
        "ended", "not_saving", "limit", "silent", "lost", "retried", "not_retried", "click", "test"
    ]
    project: str
    status: str
    detail: str
    step: str | None = None
    units: float | None = None  # What the runtime, and those that it has replaced, have cost.

    @property
    def is_trouble(self) -> bool:
        return self.event not in ("retried", "test") and self.status != "completed"

    @property
    def title(self) -> str:
        return f"{self.project or 'colab-persist'}: {self.status}"

    @property
    def body(self) -> str:
        step = [f"Reached {self.step}."] if self.step else []
        cost = [f"About {self.units:.2f} units so far."] if self.units else []
        return " ".join([self.detail, *step, *cost])


class NotDeliveredError(ColabPersistError):
    """The address did not take a message."""


class _PassingError(NotDeliveredError):
    """Likewise, but another try may work."""


class Endpoint:
    """Its calls wait for the server's answer. A `key` names a message on ntfy, to replace it."""

    def __init__(self, address: str) -> None:
        parts = urlsplit(address)
        self._path, self._query = parts.path, parts.query
        self._origin = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        self._headers = {"User-Agent": "colab-persist-ext"}  # Discord refuses urllib's own.
        if parts.password is not None:
            login = unquote(f"{parts.username}:{parts.password}").encode()
            self._headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"

    def send(self, note: Note, key: str = "") -> None:
        if self._is_ntfy:
            return self._publish(note, sid=key)
        text = f"{note.title}\n{note.body}"
        forms = (form for path, form in _CHATS.items() if re.match(path, self._path))
        fields = form(text) if (form := next(forms, None)) else {"text": text, **asdict(note)}
        self._request("POST", self._path, self._query, json.dumps(fields), "application/json")
        return None

    def postpone(self, note: Note, key: str, seconds: float) -> None:
        """Have ntfy deliver it after `seconds`, unless it is replaced or withdrawn by then."""
        if self._is_ntfy and self._can_withdraw:
            self._publish(note, sid=key, delay=f"{seconds:.0f}s")

    def withdraw(self, key: str) -> None:
        if self._is_ntfy:
            self._request("DELETE", f"{self._path}/{key}", self._query)

    @cached_property
    def _is_ntfy(self) -> bool:
        """Anyone can host it, so a server is asked if its address looks like a topic."""
        is_topic = bool(_TOPIC.fullmatch(self._path))
        return is_topic and b'"healthy"' in self._probe("GET", "/v1/health", "")

    @cached_property
    def _can_withdraw(self) -> bool:
        """An older server would deliver every postponed message, each as a false alarm."""
        return b"message_delete" in self._probe("DELETE", f"{self._path}/probe", self._query)

    def _probe(self, method: str, path: str, query: str) -> bytes:
        try:
            return self._request(method, path, query)
        except _PassingError:
            raise
        except NotDeliveredError:
            return b""

    def _publish(self, note: Note, **options: str) -> None:
        options |= {"title": note.title, "tags": "warning" * note.is_trouble}
        query = urlencode({name: value for name, value in options.items() if value})
        self._request("POST", self._path, f"{query}&{self._query}", note.body)

    def _request(
        self, method: str, path: str, query: str, body: str = "", kind: str = "text/plain"
    ) -> bytes:
        url = f"{self._origin}{path}?{query}".rstrip("?&")
        headers = self._headers | {"Content-Type": kind}
        request = urllib.request.Request(url, body.encode() or None, headers, method=method)
        try:
            with self._opener.open(request, timeout=_ANSWER_SECONDS) as response:
                status, answer = response.status, bytes(response.read(4096))
        except (OSError, http.client.HTTPException, ValueError) as error:
            cause = type(getattr(error, "reason", error)).__name__
            raise _PassingError(
                f"The notify address gave no answer ({cause}). Check it, and the network."
            ) from None
        if status >= 300:
            failure = _PassingError if status in (429, 502, 503, 504) else NotDeliveredError
            raise failure(f"The notify address answered HTTP {status}. Check it, and its limits.")
        return answer

    @cached_property
    def _opener(self) -> urllib.request.OpenerDirector:
        """It follows no redirect, which would carry the address's secret elsewhere."""
        trust = ssl.create_default_context()
        with logged(ImportError, OSError):  # Python on a Mac may have no authorities of its own.
            trust.load_verify_locations(importlib.import_module("certifi").where())
        opener = urllib.request.OpenerDirector()
        opener.add_handler(urllib.request.ProxyHandler({} if is_loopback(self._origin) else None))
        opener.add_handler(urllib.request.HTTPHandler())
        opener.add_handler(urllib.request.HTTPSHandler(context=trust))
        return opener


class Outbox:
    """Makes an `Endpoint`'s calls in order, on a thread of its own. No failure reaches a caller."""

    def __init__(self, address: str) -> None:
        self.address, self._endpoint = address, Endpoint(address)
        self._lock = Lock()  # Owns the next two.
        self._waiting = deque[Callable[[], None]]()  # The first one is being made.
        self._is_failing = False

    def send(self, note: Note, key: str = "") -> None:
        _log.info("Notifying: %s", note.title)
        self._add(partial(self._endpoint.send, note, key))

    def postpone(self, note: Note, key: str, seconds: float) -> None:
        self._add(partial(self._endpoint.postpone, note, key, seconds))

    def withdraw(self, key: str) -> None:
        self._add(partial(self._endpoint.withdraw, key))

    def finish(self) -> None:
        """Before this process or machine goes, give a moment to a server that has not failed."""
        with self._lock:
            self._lock.wait_for(lambda: self._is_failing or not self._waiting, _LAST_WORDS_SECONDS)
            self._is_failing |= bool(self._waiting)

    def _add(self, call: Callable[[], None]) -> None:
        with self._lock:
            self._waiting.append(call)
            if len(self._waiting) == 1:
                threading.Thread(target=self._work_off, name="outbox", daemon=True).start()

    def _work_off(self) -> None:
        while True:
            with logged(NotDeliveredError):
                _RETRIES.retry(self._try_first, _PassingError, "the notify address")
            with self._lock:
                self._waiting.popleft()
                self._lock.notify_all()
                if not self._waiting:
                    return

    def _try_first(self) -> None:
        has_failed = True
        try:
            self._waiting[0]()
            has_failed = False
        finally:
            with self._lock:
                self._is_failing = has_failed
                self._lock.notify_all()
