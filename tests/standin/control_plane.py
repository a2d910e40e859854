"""Colab's tunnel API. Where Google's behaviour is unconfirmed, this takes the stricter reading."""

import asyncio
import re

from tornado.web import HTTPError

from tests.standin.faults import Consent
from tests.standin.oauth import EMAIL_SCOPE
from tests.standin.web import Handler

VARIANTS = ("DEFAULT", "GPU", "TPU")


def variant_of(accelerator):
    return "DEFAULT" if accelerator == "NONE" else "TPU" if accelerator[0] == "V" else "GPU"


class Tunnel(Handler):
    """Wants a bearer token on every call, and on a POST the XSRF token of the same path."""

    service = "control"

    async def prepare(self):
        await super().prepare()
        bearer = self.request.headers.get("Authorization", "").removeprefix("Bearer ")
        scopes = self.colab.access_tokens.subject(bearer) or ()
        if EMAIL_SCOPE not in scopes or self.faults.sign_in_revoked:
            raise HTTPError(401)
        self.is_stranger = bearer in self.colab.strangers
        if self.get_query_argument("authuser") != "0":
            raise HTTPError(400)
        self.xsrf = self.request.headers.get("X-Goog-Colab-Token")
        path = self.colab.xsrf_tokens.subject(self.xsrf)
        if self.request.method == "POST" and path != self.request.path:
            raise HTTPError(403)

    @property
    def vms(self):
        return [] if self.is_stranger else self.colab.vms

    def offer_xsrf(self, **more):
        self.reply({"token": self.colab.xsrf_tokens.issue(self.request.path), **more})

    def live_vm(self, endpoint):
        for vm in self.vms:
            if vm.endpoint == endpoint:
                return vm
        raise HTTPError(404)

    def describe(self, vm):
        lifetime = self.faults.token_lifetime
        return {
            "endpoint": vm.endpoint,
            "accelerator": vm.accelerator,
            "variant": VARIANTS.index(variant_of(vm.accelerator)),
            "machineShape": int(vm.high_mem),
            "runtimeProxyInfo": {
                "token": self.colab.proxy_tokens.issue(vm.endpoint, lifetime),
                "tokenExpiresInSeconds": lifetime,
                "url": vm.url,
            },
        }


class Assign(Tunnel):
    async def prepare(self):
        await super().prepare()
        self.nbh = self.get_query_argument("nbh")
        self.accelerator = self.get_query_argument("accelerator")
        self.variant = self.get_query_argument("variant")
        well_formed = re.fullmatch(r"[A-Za-z0-9._-]{44}", self.nbh)
        if not well_formed or self.variant != variant_of(self.accelerator):
            raise HTTPError(400)

    def get(self):
        for vm in self.vms:
            if vm.notebook_hash == self.nbh:
                return self.reply(self.describe(vm))
        return self.offer_xsrf(acc=self.accelerator, nbh=self.nbh, p=False, variant=self.variant)

    async def post(self):
        if self.faults.refusal:
            status, outcome = self.faults.refusal.value
            self.set_status(status)
            return self.reply({"outcome": outcome} if outcome else {})
        if self.accelerator not in ("NONE", *self.colab.eligible):
            raise HTTPError(400)
        if self.accelerator in self.faults.out_of_stock:
            raise HTTPError(503)
        if len(self.vms) == self.faults.most_vms:
            raise HTTPError(412)
        accelerator = self.faults.granted_accelerator or self.accelerator
        high_mem = self.get_query_argument("shape", None) == "hm"
        await self.wait_while("grant_held")
        if self.faults.assign_reply_lost:
            self.colab.late_vms[self.nbh] = (accelerator, high_mem)
            return self.detach().close()
        # A retry takes the place of a late VM. A POST for a VM that exists makes a second one.
        self.colab.late_vms.pop(self.nbh, None)
        vm = self.colab.add_vm(accelerator, high_mem, self.nbh)
        await self.wait_while("assign_reply_held")
        if self.faults.assign_reply_sparse:
            return self.reply({})
        return self.reply({**self.describe(vm), "outcome": 4, "fit": 5400, "sub": 2, "subTier": 1})


class Assignments(Tunnel):
    def get(self):
        if self.faults.listing_down:
            raise HTTPError(503)
        vms = [] if self.faults.occurs("listing_omissions") else self.vms
        if self.faults.occurs("listing_lags"):
            vms = self.colab.all_vms
        self.reply({"assignments": [self.describe(vm) for vm in vms]})


class Unassign(Tunnel):
    def get(self, endpoint):
        self.offer_xsrf()

    async def post(self, endpoint):
        vm = self.live_vm(endpoint)
        if not self.faults.release_ignored:
            await asyncio.to_thread(vm.destroy, "released")
        self.set_status(204)


class ComputeUnits(Tunnel):
    def get(self):
        if self.faults.usage_down:
            raise HTTPError(503)
        colab = self.colab
        info = {
            "currentBalance": colab.balance,
            "consumptionRateHourly": colab.hourly_rate * len(colab.vms),
            "assignmentsCount": len(colab.vms),
            "eligibleGpus": [name for name in colab.eligible if variant_of(name) == "GPU"],
            "eligibleTpus": [name for name in colab.eligible if variant_of(name) == "TPU"],
        }
        self.reply({name: value for name, value in info.items() if value is not None})


class Propagation(Tunnel):
    """Consent by link counts only for the XSRF tokens of `consent_token`, and not in a dry run."""

    def get(self, endpoint):
        self.live_vm(endpoint)
        links = f"/consent/{endpoint}/{self.get_query_argument('authtype')}/"
        if any(link.startswith(links) for link in self.colab.opened_links):  # Issued after consent.
            self.colab.opened_links.add(f"{links}fresh/{len(self.colab.xsrf_tokens.issued)}")
        self.offer_xsrf()

    def post(self, endpoint):
        vm = self.live_vm(endpoint)
        kind = self.get_query_argument("authtype")
        if kind not in ("dfs_ephemeral", "auth_user_ephemeral"):
            raise HTTPError(400)
        for_real = self.get_query_argument("dryrun") == "false"
        number = self.colab.xsrf_tokens.issued.index(self.xsrf)
        link = f"/consent/{endpoint}/{kind}/{number}"
        if self.faults.consent_token == "fresh":
            consented = f"/consent/{endpoint}/{kind}/fresh/{number}" in self.colab.opened_links
        else:
            consented = link in self.colab.opened_links
        consented |= kind in vm.credentials
        if self.faults.consent is Consent.AUTOMATIC or (for_real and consented):
            if for_real:
                vm.credentials.add(kind)
            self.reply({"success": True})
        else:
            self.reply({"success": False, "unauthorized_redirect_uri": self.colab.url + link})


class ConsentPage(Handler):
    service = "oauth"

    def get(self):
        if self.faults.consent is Consent.WITHHELD:
            raise HTTPError(403)
        self.colab.opened_links.add(self.request.path)


ROUTES = [
    ("/tun/m/assign", Assign),
    ("/tun/m/assignments", Assignments),
    ("/tun/m/unassign/([^/]+)", Unassign),
    ("/tun/m/ccu-info", ComputeUnits),
    ("/tun/m/credentials-propagation/([^/]+)", Propagation),
    ("/consent/.+", ConsentPage),
]
