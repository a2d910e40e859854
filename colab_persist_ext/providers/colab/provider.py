"""The provider for Colab: machines, consent and the account's units."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self
from urllib.parse import quote

from colab_persist_ext.base.addresses import is_private
from colab_persist_ext.errors import (
    AllocationRefusedError,
    InvalidRequestError,
    ProviderError,
    SignInError,
)
from colab_persist_ext.protocol.records import CONSENTS, FOR_ACCOUNT, FOR_DRIVE
from colab_persist_ext.providers.base import Machine, Provider, ProviderOptions, SignIn, Usage
from colab_persist_ext.providers.colab.allocation import AssignRequest
from colab_persist_ext.providers.colab.assignments import (
    hardware_named,
    machine_from,
    number,
    variant,
)
from colab_persist_ext.providers.colab.credentials import GoogleAccount
from colab_persist_ext.providers.colab.tunnel import Reply, Tunnel
from colab_persist_ext.providers.hardware import CPU, Hardware

GOOGLE_URL = "https://colab.research.google.com"
_ELIGIBILITY_FIELDS = {"GPU": "eligibleGpus", "TPU": "eligibleTpus"}
_GRANTED = {FOR_DRIVE: "Drive", FOR_ACCOUNT: "your Google account"}
_CONSENT_QUERY = {"version": "2", "propagate": "true", "record": "false"}


@dataclass(frozen=True)
class _ConsentRequest:
    """A consent link with the XSRF token that got it, as consent may count only for that one."""

    xsrf: str = field(repr=False)
    link: str | None


class ColabProvider(Provider):
    """Rents machines through the API that Google's own Colab clients use."""

    def __init__(
        self,
        home: Path,
        credentials: Path | None = None,
        url: str = GOOGLE_URL,
        version: str | None = None,
    ) -> None:
        if not is_private(url):
            raise InvalidRequestError(
                f"Colab's address must be HTTPS or loopback, not {url!r}. Correct `colab_url`."
            )
        self.account = GoogleAccount(home, credentials)
        self._version = version
        self._tunnel = Tunnel(url, self.account)
        self._awaiting_consent: dict[tuple[str, str], _ConsentRequest] = {}

    @classmethod
    def create(cls, options: ProviderOptions) -> Self:
        return cls(options.home, options.credentials, options.colab_url, options.runtime_version)

    def check(self, hardware: Hardware) -> None:
        reply = self._tunnel.call("ccu-info")
        if reply.status is None:
            raise reply.failure("check your account")
        # Refuse only if Colab lists what is eligible. With no list, the assign request decides.
        names = reply.body.get(_ELIGIBILITY_FIELDS.get(variant(hardware), ""))
        if reply.ok and names and isinstance(names, list):
            eligible = [hardware_named(str(name)).accelerator for name in names]
            if hardware.accelerator not in eligible:
                raise AllocationRefusedError(
                    f"Your Colab account is not eligible for {hardware.accelerator}. "
                    f"Choose from {', '.join([*eligible, CPU])}, or change your Colab plan."
                )

    def allocate(self, key: str, hardware: Hardware, timeout: float) -> Machine:
        return self._machine_in(
            AssignRequest(self._tunnel, key, hardware, timeout, self._version).obtain()
        )

    def find(self, key: str, hardware: Hardware) -> Machine | None:
        reply = AssignRequest(self._tunnel, key, hardware, version=self._version).look()
        if reply.xsrf and "endpoint" not in reply.body:
            return None
        return self._machine_in(reply)

    def machines(self) -> list[Machine]:
        reply = self._tunnel.call("assignments")
        assignments = reply.body.get("assignments")
        if reply.ok and isinstance(assignments, list):
            machines = [machine for entry in assignments if (machine := machine_from(entry))]
            # An unreadable entry may be a machine of ours that still bills.
            if len(machines) == len(assignments):
                return machines
        raise reply.failure("list your runtimes")

    def release(self, endpoint: str) -> None:
        for kind in CONSENTS:
            self._awaiting_consent.pop((endpoint, kind), None)
        route = f"unassign/{quote(endpoint, safe='')}"
        reply = self._tunnel.call(route)
        if xsrf := reply.xsrf:
            reply = self._tunnel.call(route, xsrf=xsrf)
        if not (xsrf and reply.ok) and reply.status != 404:
            raise reply.failure(f"release {endpoint}")

    def authorize_drive(self, endpoint: str) -> str | None:
        return self._authorize(endpoint, FOR_DRIVE)

    def authorize_account(self, endpoint: str) -> str | None:
        return self._authorize(endpoint, FOR_ACCOUNT)

    def keep_alive(self, endpoint: str) -> bool:
        return self._tunnel.ping(endpoint)

    def owner(self) -> str | None:
        return self.account.fingerprint()

    def usage(self) -> Usage:
        reply = self._tunnel.call("ccu-info")
        info = reply.body if reply.ok else {}
        return Usage(number(info.get("currentBalance")), number(info.get("consumptionRateHourly")))

    def sign_in(self, verify: bool = True) -> SignIn:
        return self.account.check(self.machines if verify else None)

    def _machine_in(self, reply: Reply) -> Machine:
        machine = machine_from(reply.body) if reply.ok else None
        if machine is None:
            raise reply.failure("look for the runtime")
        if machine.url and {"accelerator", "machineShape"} <= reply.body.keys():
            return machine
        # Every field of a grant is optional, while the listing has them all.
        try:
            listed = {machine.endpoint: machine for machine in self.machines()}
        # To the caller of `allocate`, a SignInError would mean that no machine was made.
        except SignInError as error:
            raise ProviderError(str(error)) from error
        machine = listed.get(machine.endpoint, machine)
        if not machine.url:
            raise ProviderError(
                f"Colab has made {machine.endpoint} but gives no address for it yet. Try again."
            )
        return machine

    def _authorize(self, endpoint: str, kind: str) -> str | None:
        route = f"credentials-propagation/{quote(endpoint, safe='')}"
        earlier = self._awaiting_consent.get((endpoint, kind))
        request = earlier or self._request_consent(route, kind)
        # The dry run goes on saying no after consent, so only the real call can tell.
        reply = self._propagate(route, kind, request.xsrf, dry_run=False)
        if _is_granted(reply) or (earlier and self._is_granted_afresh(route, kind)):
            self._awaiting_consent.pop((endpoint, kind), None)
            return None
        if reply.ok and (link := request.link or _link_in(reply)):
            self._awaiting_consent[endpoint, kind] = _ConsentRequest(request.xsrf, link)
            return link
        if earlier and reply.status in (400, 403):  # The XSRF token has grown too old.
            self._awaiting_consent.pop((endpoint, kind), None)
            return self._authorize(endpoint, kind)
        raise reply.failure(f"give the runtime access to {_GRANTED[kind]}")

    def _is_granted_afresh(self, route: str, kind: str) -> bool:
        """Reports differ on whether consent counts for the old token or a new one, so try both."""
        xsrf = self._offer(route, kind).xsrf
        return xsrf is not None and _is_granted(self._propagate(route, kind, xsrf, dry_run=False))

    def _offer(self, route: str, kind: str) -> Reply:
        return self._tunnel.call(route, {**_CONSENT_QUERY, "authtype": kind, "dryrun": "true"})

    def _request_consent(self, route: str, kind: str) -> _ConsentRequest:
        reply = self._offer(route, kind)
        if not (xsrf := reply.xsrf):
            raise reply.failure(f"ask for access to {_GRANTED[kind]}")
        return _ConsentRequest(xsrf, _link_in(self._propagate(route, kind, xsrf, dry_run=True)))

    def _propagate(self, route: str, kind: str, xsrf: str, dry_run: bool) -> Reply:
        query = {**_CONSENT_QUERY, "authtype": kind, "dryrun": str(dry_run).lower()}
        return self._tunnel.call(route, query, xsrf=xsrf, form={"file_id": "empty.ipynb"})


def _is_granted(reply: Reply) -> bool:
    return reply.ok and bool(reply.body.get("success"))


def _link_in(reply: Reply) -> str | None:
    link = reply.body.get("unauthorized_redirect_uri")
    return link if isinstance(link, str) and is_private(link) else None
