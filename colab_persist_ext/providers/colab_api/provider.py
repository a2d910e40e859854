"""The provider for Colab's public API. We choose each machine's id, so a key cannot make two."""

import json
import re
import time
import uuid
from collections.abc import Mapping
from datetime import datetime
from typing import Any, Self
from urllib.parse import quote

from colab_persist_ext.base.backoff import Backoff
from colab_persist_ext.base.connections import Connections
from colab_persist_ext.base.logs import logged
from colab_persist_ext.errors import (
    AllocationRefusedError,
    ConsentError,
    ProviderError,
    SignInError,
)
from colab_persist_ext.providers.base import Machine, Provider, ProviderOptions, SignIn
from colab_persist_ext.providers.colab.assignments import hardware_named, variant
from colab_persist_ext.providers.colab.credentials import GoogleAccount
from colab_persist_ext.providers.colab.provider import GOOGLE_URL
from colab_persist_ext.providers.colab.tunnel import Reply
from colab_persist_ext.providers.hardware import Hardware

API_URL = "https://colaboratory.googleapis.com"
_TIMEOUTS = (10, 30)
_LONGEST_PAUSE_SECONDS = 3
_ALREADY_EXISTS, _PRECONDITION_FAILED = 6, 9
_REASONS = {
    "TOO_MANY_ACTIVE_RUNTIMES": "your account has too many runtimes. Stop one.",
    "QUOTA_EXCEEDED_USAGE_TIME": "your account has used up its time. Wait, or add compute units.",
    "DENYLISTED": "your account is blocked from Colab. Open Colab in a browser to see why.",
}
_NOT_ENABLED = "Enable the Colaboratory API on a Cloud project, and name that in quota_project."


class PublicApiProvider(Provider):
    stores = ("drive-api", "bucket")
    reports_units = False
    caveats = (
        "Colab's public API gives no balance or rates, so max_units cannot hold, and cells cannot "
        "mount Drive. Nobody has confirmed that its runtimes can release themselves, so stop this "
        "one yourself."
    )

    def __init__(self, options: ProviderOptions) -> None:
        self._account = GoogleAccount(options.home, options.credentials)
        url = API_URL if options.colab_url == GOOGLE_URL else options.colab_url
        self._api = _Api(url, self._account, options.quota_project)
        self._version = options.runtime_version

    @classmethod
    def create(cls, options: ProviderOptions) -> Self:
        return cls(options)

    def check(self, hardware: Hardware) -> None:
        specs = self._get("runtimespecs", "check your account").get("runtimeSpecs", [])
        eligible = [_hardware_in(spec.get("key", {})) for spec in specs if spec.get("eligible")]
        if eligible and not any(offer.satisfies(hardware) for offer in eligible):
            raise AllocationRefusedError(
                f"Your Colab account is not eligible for {hardware}. "
                f"Choose from {', '.join(dict.fromkeys(map(str, eligible)))}."
            )

    def allocate(self, key: str, hardware: Hardware, timeout: float) -> Machine:
        backoff = Backoff(0.15, _LONGEST_PAUSE_SECONDS).until(time.monotonic() + timeout)
        machine = self.find(key, hardware)
        operation = {} if machine else self._create(key, hardware)
        for _ in backoff.attempts():
            # From here on, a SignInError would promise that no machine comes.
            with logged(ProviderError, SignInError):
                if re.fullmatch(r"operations/[\w.-]+", name := operation.get("name", "")):
                    operation = self._api.call("GET", f"v1/{name}").body or operation
                machine = self.find(key, hardware)
            if machine and machine.url:
                return machine
            _raise_refusal(operation.get("error", {}), hardware)
        raise ProviderError(f"Colab did not start the {hardware} runtime in {timeout:g} s.")

    def find(self, key: str, hardware: Hardware) -> Machine | None:
        reply = self._api.call("GET", f"v1beta/runtimes/{_id_of(key)}")
        return None if reply.status == 404 else _machine_in(_body(reply, "look for the runtime"))

    def machines(self) -> list[Machine]:
        return list(
            map(_machine_in, self._get("runtimes", "list your runtimes").get("runtimes", []))
        )

    def release(self, endpoint: str) -> None:
        path = f"v1beta/runtimes/{quote(endpoint, safe='')}"
        _body(
            self._api.call("DELETE", path, params={"allowMissing": "true"}), f"release {endpoint}"
        )

    def authorize_drive(self, endpoint: str) -> str | None:
        raise ConsentError("Colab's public API has no route for consent. Use the colab provider.")

    authorize_account = authorize_drive

    def owner(self) -> str | None:
        return self._account.fingerprint()

    def is_paid(self) -> bool | None:
        """True for a Pro tier, else unknown, since one who only buys units is on the free tier."""
        tier = self._api.call("GET", "v1beta/subscription").body.get("tier", "")
        return "PRO" in tier or None

    def sign_in(self, verify: bool = True) -> SignIn:
        return self._account.check(self.machines if verify else None)

    def _get(self, path: str, action: str) -> Mapping[str, Any]:
        return _body(self._api.call("GET", f"v1beta/{path}"), action)

    def _create(self, key: str, hardware: Hardware) -> Mapping[str, Any]:
        """Ask for the machine, and return Google's operation, or nothing after an unclear reply."""
        kind = variant(hardware)
        spec = {
            "variant": f"VARIANT_{'CPU' if kind == 'DEFAULT' else kind}",
            "accelerator": "NONE" if kind == "DEFAULT" else hardware.accelerator.upper(),
            "shape": "SHAPE_HIGHMEM" if hardware.high_mem else "SHAPE_STANDARD",
        }
        body = {"runtimeSpec": spec, **({"version": self._version} if self._version else {})}
        query = {"runtimeId": _id_of(key), "requestId": key}
        reply = self._api.call("POST", "v1beta/runtimes", params=query, json=body)
        if reply.status in (400, 403, 429):
            step = (
                "Try again in a few minutes."
                if reply.status == 429
                else "Check the hardware and runtime_version."
            )
            refusal = AllocationRefusedError(
                f"Colab refused the {hardware} runtime ({reply.summary}).", step
            )
            refusal.may_pass = reply.status == 429
            raise refusal
        return reply.body


class _Api:
    """Signed requests. Replies and the errors of `requests` hold tokens, so neither is quoted."""

    def __init__(self, url: str, account: GoogleAccount, quota_project: str | None) -> None:
        self._url, self._account = url.rstrip("/"), account
        self._headers = {"X-Goog-User-Project": quota_project} if quota_project else {}
        self._http = Connections()

    def call(self, method: str, path: str, **options: Any) -> Reply:
        """Send a request. It is repeated only after a 401, since Google limits repeated creates."""
        for _ in range(2):
            if (reply := self._send(method, path, options)).status != 401:
                return reply
            self._account.forget_token()
        source = self._account.source()
        raise SignInError(f"Google did not accept {source} (HTTP 401).", source.remedy)

    def _send(self, method: str, path: str, options: dict[str, Any]) -> Reply:
        sign = self._account.signer()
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


def _id_of(key: str) -> str:
    return f"cp-{uuid.UUID(key).hex}"


def _body(reply: Reply, action: str) -> Mapping[str, Any]:
    if not reply.ok:
        raise ProviderError(reply.failure(action), reply.status == 403 and _NOT_ENABLED)
    return reply.body


def _raise_refusal(error: Mapping[str, Any], hardware: Hardware) -> None:
    if error.get("code") == _PRECONDITION_FAILED:
        reasons = (_REASONS.get(detail.get("reason")) for detail in error.get("details", ()))
        reason = next(filter(None, reasons), None)
        refusal = AllocationRefusedError(
            f"Colab refused the {hardware} runtime:", reason or "none is available right now."
        )
        refusal.may_pass = reason is None
        raise refusal
    if error and error.get("code") != _ALREADY_EXISTS:
        raise ProviderError(f"Colab failed to start the {hardware} runtime. Try again.")


def _hardware_in(spec: Mapping[str, Any]) -> Hardware:
    return hardware_named(
        str(spec.get("accelerator", "unknown")), spec.get("shape") == "SHAPE_HIGHMEM"
    )


def _machine_in(runtime: Mapping[str, Any]) -> Machine:
    """Read a runtime. One that is still starting has no address, and bills all the same."""
    try:
        endpoint, hardware = (
            runtime["name"].removeprefix("runtimes/"),
            _hardware_in(runtime.get("runtimeSpec", {})),
        )
        match runtime.get("connectionInfo"):
            case {"url": str(url), "token": str(token), **rest}:
                until = rest.get("expireTime")
                expires_at = (
                    datetime.fromisoformat(str(until)).timestamp() if until else time.time() + 3600
                )
                headers = {"X-Colab-Runtime-Proxy-Token": token}
                return Machine(endpoint, hardware, url.rstrip("/"), headers, expires_at)
    except (LookupError, AttributeError, TypeError, ValueError):
        raise ProviderError("Colab gave a reply that this version does not understand.") from None
    return Machine(endpoint, hardware, url="", headers={}, expires_at=0)
