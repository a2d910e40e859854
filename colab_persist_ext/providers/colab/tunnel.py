"""Signed requests to Colab's tunnel API, with timeouts and bounded retries.

Replies and the errors of `requests` both hold tokens, so neither is quoted or chained.
"""

import json
import logging
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

import requests

from colab_persist_ext.base.backoff import Backoff
from colab_persist_ext.base.connections import Connections
from colab_persist_ext.errors import ProviderError, SignInError
from colab_persist_ext.providers.colab.credentials import GoogleAccount

_log = logging.getLogger(__name__)

RETRIES = Backoff(0.3, 0.6, tries=3)
_CONNECT_TIMEOUT = 10
_READ_TIMEOUT = 30
_PING_TIMEOUT = 3
_LAST_CHANCE = 5  # The shortest timeout, which a request still gets at its deadline.
_TRANSIENT = (None, 429, 500, 502, 503, 504)
_XSSI_PREFIX = b")]}'"


@dataclass(frozen=True)
class Reply:
    """`status` is `None` when no answer came. `body` is empty unless it was a JSON object."""

    status: int | None
    summary: str
    body: Mapping[str, Any] = field(default_factory=dict, repr=False)
    is_overdue: bool = False  # The request was sent, and no answer came in time.

    @property
    def ok(self) -> bool:
        return self.status is not None and 200 <= self.status < 300

    @property
    def xsrf(self) -> str | None:
        """The token that a GET offers for a POST to the same route."""
        token = self.body.get("token")
        return token if self.ok and isinstance(token, str) else None

    def failure(self, action: str) -> ProviderError:
        cause = "a reply that this version does not understand" if self.ok else self.summary
        step = "Try again shortly" if self.status else "Check your connection and try again"
        return ProviderError(f"Could not {action}: Colab gave {cause}. {step}.")


class Tunnel:
    def __init__(self, url: str, account: GoogleAccount) -> None:
        self._url = f"{url.rstrip('/')}/tun/m"
        self._account = account
        self._http = Connections()

    def call(
        self,
        route: str,
        query: Mapping[str, str] | None = None,
        *,
        xsrf: str | None = None,
        form: Mapping[str, str] | None = None,
        deadline: float = math.inf,
    ) -> Reply:
        """Make a request that is safe to repeat: a GET, or with `xsrf` a POST."""

        def send() -> Reply:
            timeout = min(_READ_TIMEOUT, max(deadline - time.monotonic(), _LAST_CHANCE))
            return self.call_once(route, query, xsrf=xsrf, form=form, timeout=timeout)

        outcome: Reply | ProviderError
        for _ in RETRIES.until(deadline).attempts():
            try:
                # A 401 drops the token, so the second request has a fresh one.
                if (outcome := send()).status == 401 and (outcome := send()).status == 401:
                    raise self.rejection()
                if outcome.status not in _TRANSIENT:
                    break
            except ProviderError as error:  # From the token service, so nothing has been sent.
                outcome = error
        if isinstance(outcome, ProviderError):
            raise outcome
        return outcome

    def ping(self, endpoint: str) -> bool:
        """Send a keep-alive. Colab usually never answers one, so a timeout counts as success."""
        route, tunnel = f"{quote(endpoint, safe='')}/keep-alive/", {"X-Colab-Tunnel": "Google"}
        reply = self.call_once(route, extra_headers=tunnel, timeout=_PING_TIMEOUT)
        return reply.ok or reply.is_overdue

    def call_once(
        self,
        route: str,
        query: Mapping[str, str] | None = None,
        *,
        xsrf: str | None = None,
        form: Mapping[str, str] | None = None,
        extra_headers: Mapping[str, str] | None = None,
        timeout: float,
    ) -> Reply:
        sign = self._account.signer()
        step = "keep-alive" if route.endswith("/keep-alive/") else route.partition("/")[0]
        headers = {"Accept": "application/json", "X-Colab-Client-Agent": "colab-persist-ext"}
        headers |= extra_headers or {}
        try:
            response = self._http.request(
                "POST" if xsrf else "GET",
                f"{self._url}/{route}",
                params={**(query or {}), "authuser": "0"},
                headers={**headers, "X-Goog-Colab-Token": xsrf} if xsrf else headers,
                files={name: (None, value) for name, value in (form or {}).items()},
                auth=sign,
                timeout=(min(timeout, _CONNECT_TIMEOUT), timeout),
                allow_redirects=False,
            )
        except (OSError, ValueError) as error:
            _log.info("Colab gave no answer to %s: %s", step, type(error).__name__)
            is_overdue = isinstance(error, requests.ReadTimeout)
            return Reply(None, f"no answer ({type(error).__name__})", is_overdue=is_overdue)
        level = logging.DEBUG if response.ok else logging.INFO
        _log.log(level, "Colab answered %s with HTTP %d", step, response.status_code)
        if response.status_code == 401:
            self._account.forget_token()
        return Reply(response.status_code, f"HTTP {response.status_code}", _parse(response.content))

    def rejection(self) -> SignInError:
        """The error for a 401 that a fresh token does not cure."""
        source = self._account.source()
        return SignInError(
            f"Colab did not accept {source} (HTTP 401). It may lack the scope userinfo.email.",
            source.remedy,
        )


def _parse(content: bytes) -> dict[str, Any]:
    try:
        body = json.loads(content.removeprefix(_XSSI_PREFIX))
    except ValueError:
        return {}
    return body if isinstance(body, dict) else {}
