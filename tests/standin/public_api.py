"""Colab's v1beta API. Each request and reply must fit Google's own discovery document."""

import asyncio
import functools
import importlib.resources
import json
import re
import time
from datetime import UTC, datetime

import jsonschema
from tornado.web import HTTPError

from tests.standin.control_plane import variant_of
from tests.standin.faults import Refusal
from tests.standin.web import Handler

REASONS = {
    Refusal.TOO_MANY_VMS: "TOO_MANY_ACTIVE_RUNTIMES",
    Refusal.USAGE_TIME_SPENT: "QUOTA_EXCEEDED_USAGE_TIME",
    Refusal.DENYLISTED: "DENYLISTED",
    Refusal.OUT_OF_STOCK: "STOCKOUT",
}


@functools.cache
def discovery(version):
    documents = importlib.resources.files("googleapiclient") / "discovery_cache" / "documents"
    return json.loads((documents / f"colaboratory.{version}.json").read_text())


def methods_in(part):
    yield from part.get("methods", {}).values()
    for resource in part.get("resources", {}).values():
        yield from methods_in(resource)


def as_json_schema(schema, document, is_request):
    """Strictly: no unknown fields, and none in a request that only Google may set."""
    if is_request and schema.get("readOnly"):
        return False
    if "$ref" in schema:
        return as_json_schema(document["schemas"][schema["$ref"]], document, is_request)
    convert = functools.partial(as_json_schema, document=document, is_request=is_request)
    strict = {key: schema[key] for key in ("type", "enum") if schema.get(key, "any") != "any"}
    if "properties" in schema:
        properties = {name: convert(field) for name, field in schema["properties"].items()}
        strict |= {"properties": properties, "additionalProperties": False}
    return strict | ({"items": convert(schema["items"])} if "items" in schema else {})


class Api(Handler):
    service = "control"

    async def prepare(self):
        await super().prepare()
        request = self.request
        if not self.colab.access_tokens.subject(request.headers.get("Authorization", "")[7:]):
            raise HTTPError(401)
        if not request.headers.get("X-Goog-User-Project"):
            raise HTTPError(403)
        self._document = discovery(request.path.split("/")[1])
        (self._method,) = (
            method
            for method in methods_in(self._document)
            if method["httpMethod"] == request.method
            and re.fullmatch(re.sub(r"{\w+}", "[^/:]+", method["flatPath"]), request.path[1:])
        )
        allowed = {
            name for name, p in self._method["parameters"].items() if p["location"] == "query"
        }
        assert request.query_arguments.keys() <= allowed
        if request.body:
            self._validate(json.loads(request.body), "request")

    def reply(self, body):
        self._validate(body, "response")
        self.finish(body)

    def _validate(self, body, side):
        jsonschema.validate(
            body, as_json_schema(self._method[side], self._document, side == "request")
        )

    def named(self, id):
        return next((vm for vm in self.colab.vms if vm.notebook_hash == id), None)

    def describe(self, vm):
        lifetime = self.faults.token_lifetime
        return {
            "name": f"runtimes/{vm.notebook_hash or vm.endpoint}",
            "runtimeSpec": spec_of(vm.accelerator, vm.high_mem),
            "connectionInfo": {
                "url": vm.url,
                "token": self.colab.proxy_tokens.issue(vm.endpoint, lifetime),
                "expireTime": datetime.fromtimestamp(time.time() + lifetime, UTC)
                .isoformat()
                .replace("+00:00", "Z"),
            },
        }


def spec_of(accelerator, high_mem):
    variant = variant_of(accelerator).replace("DEFAULT", "CPU")
    return {
        "variant": f"VARIANT_{variant}",
        "accelerator": accelerator,
        "shape": "SHAPE_HIGHMEM" if high_mem else "SHAPE_STANDARD",
    }


class Runtimes(Api):
    def get(self):
        if self.faults.listing_down:
            raise HTTPError(503)
        self.reply({"runtimes": list(map(self.describe, self.colab.vms))} if self.colab.vms else {})

    def post(self):
        id, spec = (
            self.get_query_argument("runtimeId"),
            json.loads(self.request.body)["runtimeSpec"],
        )
        high_mem = spec["shape"] == "SHAPE_HIGHMEM"
        if not re.fullmatch(r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?", id) or spec != spec_of(
            spec["accelerator"], high_mem
        ):
            raise HTTPError(400)
        if self.named(id):
            raise HTTPError(429)  # As was seen of a repeated request.
        if not self.faults.refusal:
            self.colab.add_vm(spec["accelerator"], high_mem, id)
        if self.faults.assign_reply_lost:
            return self.detach().close()
        return self.reply({"name": f"operations/{id}", "metadata": {"runtime": f"runtimes/{id}"}})


class Runtime(Api):
    def get(self, id):
        if not self.named(id):
            raise HTTPError(404)
        self.reply(self.describe(self.named(id)))

    async def delete(self, id):
        if vm := self.named(id):
            await asyncio.to_thread(vm.destroy, "released")
        elif self.get_query_argument("allowMissing", "") != "true":
            raise HTTPError(404)
        self.reply({})


class Operation(Api):
    def get(self, id):
        outcome = {"response": {"name": f"runtimes/{id}"}}
        if not self.named(id):
            outcome = {"error": {"code": 9, "details": [{"reason": REASONS[self.faults.refusal]}]}}
        self.reply({"name": f"operations/{id}", "done": True, **outcome})


class Specs(Api):
    def get(self):
        keys = (
            spec_of(name, high) for name in ("NONE", *self.colab.eligible) for high in (False, True)
        )
        self.reply({"runtimeSpecs": [{"key": key, "eligible": True} for key in keys]})


class Subscription(Api):
    def get(self):
        self.reply({"name": "subscription", "tier": "SUBSCRIPTION_TIER_PRO"})


ROUTES = [
    ("/v1beta/runtimes", Runtimes),
    ("/v1beta/runtimes/([^/]+)", Runtime),
    ("/v1/operations/([^/]+)", Operation),
    ("/v1beta/runtimespecs", Specs),
    ("/v1beta/subscription", Subscription),
]
