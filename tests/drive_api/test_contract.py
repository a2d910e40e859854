"""The store contract, on a Drive that behaves and on Drives that do not."""

import io
import math

import pytest

from tests.checkpoints.test_store_contract import *  # noqa: F403
from tests.drive_standin.files import FOLDER


def calm(drive):
    pass


def awkward_listings(drive):
    drive.faults.page_size, drive.faults.empty_pages, drive.faults.list_lag = 2, True, 2
    drive.faults.omit_sha256 = True


def twins(drive):
    """Everything that is made gets a twin, and the top folder has one from the start."""
    drive.files.add({"name": "colab-persist-api", "mimeType": FOLDER})
    add = drive.files.add

    def add_twice(metadata, content=b""):
        file = add(metadata, content)
        add({key: value for key, value in metadata.items() if key != "id"}, content)
        return file

    drive.files.add = add_twice


def lost_replies(drive):
    for operation in ("create", "upload_whole", "start_upload", "upload_chunk", "delete"):
        drive.faults.inject("lost_reply", operation, times=2)
    drive.faults.inject("cut_reply", "download", times=2)
    drive.faults.inject("cut_reply", "list", times=math.inf, every=5)


def broken_transfers(drive):
    drive.faults.inject("short_write", "upload_chunk")
    drive.faults.inject("expired_upload", "upload_chunk", after=1)
    drive.faults.inject("ignored_range", "download", times=math.inf)


def rate_limits(drive):
    drive.faults.quota_bytes, drive.faults.quota_project = 2**30, "mine"
    for fault, every in [("rate_limit", 7), ("too_many_requests", 11), ("server_error", 13)]:
        drive.faults.inject(fault, times=math.inf, every=every)


@pytest.fixture(params=[calm, awkward_listings, twins, lost_replies, broken_transfers, rate_limits])
def store(request, drive_api, connect):
    request.param(drive_api)
    return connect()


@pytest.fixture
def limit_room(store, drive_api):
    def limit():
        drive_api.faults.quota_bytes = None
        assert store.free_space() is None
        store.write("demo/taken", io.BytesIO(bytes(4000)))
        drive_api.faults.quota_bytes = drive_api.files.usage + 1000
        return 1000

    return limit
