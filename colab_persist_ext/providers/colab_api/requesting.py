"""Signed requests. Replies and the errors of `requests` hold tokens, so neither is quoted."""

import json
from typing import Any

import requests

from colab_persist_ext.base import logs
from colab_persist_ext.base.connections import Connections
from colab_persist_ext.errors import SignInError
from colab_persist_ext.providers.colab.credentials import GoogleAccount
from colab_persist_ext.providers.colab.tunnel import Reply

_TIMEOUTS = (10, 30)


class ApiCaller:
    def __init__(self, url: str, account: GoogleAccount, quota_project: str | None) -> None:
        self._url, self._account = url.rstrip("/"), account
        self._headers = {"X-Goog-User-Project": quota_project} if quota_project else {}
        self._http = Connections()

    def call(self, method: str, path: str, **options: Any) -> Reply:
        """It is sent again only after a 401, since Google limits a repeated create."""
        for _ in range(2):
            if (reply := self._send(method, path, options)).status != 401:
                return reply
            self._account.forget_token()
        source = self._account.source()
        raise SignInError(f"Google did not accept {source} (HTTP 401).", source.remedy)

    def _send(self, method: str, path: str, options: dict[str, Any]) -> Reply:
        bearer = self._account.token()
        logs.hidden.add([bearer])

        # As `auth`, since requests would replace a plain header with a login from ~/.netrc.
        def sign(request: requests.PreparedRequest) -> requests.PreparedRequest:
            request.headers["Authorization"] = f"Bearer {bearer}"
            return request

        try:
            response = self._http.request(
                method,
                f"{self._url}/{path}",
                headers=self._headers,
                auth=sign,
                timeout=_TIMEOUTS,
                allow_redirects=False,
                **options,
            )
            body = dict(json.loads(response.content)) if response.ok else {}
        except (OSError, ValueError, TypeError) as error:
            return Reply(None, f"no usable answer ({type(error).__name__})")
        return Reply(response.status_code, f"HTTP {response.status_code}", body)
