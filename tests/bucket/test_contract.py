"""The contract of all stores, on a real MinIO, also when each request fails at its first try."""

from dataclasses import replace

import pytest

from tests.checkpoints.test_store_contract import *  # noqa: F403
from tests.support.bucket_proxy import THROTTLED, refusal


def cut_short(proxy, request):
    reply = proxy.forward(request)
    headers = {"Content-Length": len(reply.body)} | reply.headers
    return replace(reply, headers=headers, body=reply.body[: len(reply.body) // 2])


def damaged_upload(proxy, request):
    is_upload = request.method == "PUT" and request.body
    body = bytes([request.body[0] ^ 1]) + request.body[1:] if is_upload else request.body
    return proxy.forward(replace(request, body=body))


FAULTS = {
    "lost requests": lambda proxy, request: None,
    "lost replies": lambda proxy, request: proxy.lose_reply(request),
    "replies cut short": cut_short,
    "damaged uploads": damaged_upload,
    "slow down": lambda proxy, request: THROTTLED,
    "too many requests": lambda proxy, request: refusal(429, "TooManyRequests"),
}


@pytest.fixture(params=["sound", *FAULTS])
def store(request, bucket, proxy):
    if request.param == "sound":
        return bucket.store
    proxy.strike(lambda sent: FAULTS[request.param](proxy, sent))
    return proxy.bucket.store


def test_free_space_is_what_the_medium_has(bucket):
    assert bucket.store.free_space() is None
