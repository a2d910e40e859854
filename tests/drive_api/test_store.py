import io
import logging
import math
import os
from dataclasses import replace

import pytest

from colab_persist_ext.checkpoints.backends.drive_api import DriveAccess
from colab_persist_ext.checkpoints.backends.drive_api.uploads import CHUNK_BYTES
from colab_persist_ext.errors import StoreError
from tests.checkpoints.test_store_contract import put

LARGE = os.urandom(CHUNK_BYTES + 1000)
PROJECT = "colab-persist-api/projects/demo"


def test_an_access_file_is_private_and_its_token_stays_out_of_sight(drive_api, tmp_path):
    access, path = drive_api.access(), tmp_path / "state" / "access.json"
    with pytest.raises(StoreError, match="no readable Drive token"):
        DriveAccess.read(path)
    access.write(path)
    assert DriveAccess.read(path) == access
    assert (path.stat().st_mode & 0o777, os.listdir(path.parent)) == (0o600, [path.name])
    assert access.token not in repr(access)


def test_a_check_writes_nothing_and_notices_a_full_drive(drive_api, connect):
    connect().check()
    assert drive_api.files.by_id == {}
    drive_api.faults.quota_bytes = 0
    with pytest.raises(StoreError, match="Drive is full"):
        connect().check()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quota_project": None}, "set quota_project"),
        ({"quota_project": "other"}, "enable drive.googleapis.com --project other"),
        ({"expires_at": 0}, "expired, so saves are paused until a client renews it"),
        ({"token": "revoked"}, "saves are paused until a client renews it"),
    ],
)
def test_wrong_access_names_the_next_step(drive_api, connect, changes, message):
    drive_api.faults.quota_project = "mine"
    with pytest.raises(StoreError, match=message):
        connect(lambda: replace(drive_api.access(), **changes)).check()


@pytest.mark.parametrize(
    ("fault", "message", "tries"),
    [
        ("missing_scope", "drive.file permission", 1),
        ("foreign_project", r"quota_project \(mine\)", 1),
        ("rate_limit", "rate limit", 8),
        ("lost_reply", "did not answer", 8),
    ],
)
def test_only_passing_failures_are_tried_again(drive_api, connect, fault, message, tries):
    drive_api.faults.quota_project = "mine"
    drive_api.faults.inject(fault, times=math.inf)
    with pytest.raises(StoreError, match=message):
        connect().list("demo")
    assert drive_api.calls.total() == tries


def test_an_upload_resumes_where_it_broke_with_a_renewed_token(drive_api, connect):
    def access():
        drive_api.token = f"token-{drive_api.calls.total()}"
        return drive_api.access()

    drive_api.faults.inject("lost_reply", "upload_chunk")
    put(connect(access), "demo/pack", LARGE)
    assert [file.content == LARGE for file in drive_api.files.at(f"{PROJECT}/pack")] == [True]
    assert drive_api.bytes_received < len(LARGE) + 10_000


def test_lost_replies_make_no_twins(drive_api, connect):
    drive_api.faults.inject("lost_reply", "create")
    drive_api.faults.inject("lost_reply", "upload_whole")
    put(connect(), "demo/it's")
    names = sorted(file.name for file in drive_api.files.by_id.values())
    assert names == ["colab-persist-api", "demo", "it's", "projects"]


@pytest.mark.parametrize("omit_sha256", [False, True])
def test_a_damaged_upload_fails_and_is_removed(drive_api, connect, omit_sha256):
    drive_api.faults.omit_sha256 = omit_sha256
    drive_api.faults.inject("corruption", "upload_whole")
    with pytest.raises(StoreError, match="do not match"):
        put(connect(), "demo/a")
    assert connect().list("demo") == {}


@pytest.mark.parametrize("size", [11, len(LARGE)])
def test_a_full_drive_is_not_asked_twice(drive_api, connect, size):
    drive_api.faults.quota_bytes = 10
    with pytest.raises(StoreError, match="Drive is full"):
        put(connect(), "demo/a", LARGE[:size])
    assert drive_api.calls["upload_whole"] + drive_api.calls["start_upload"] == 1


def test_another_client_sees_a_write_at_once_and_reads_only_its_range(drive_api, connect):
    drive_api.faults.list_lag = 3
    put(connect(), "demo/a")
    assert connect().read("demo/a", 2, 3) == b"234"
    assert drive_api.bytes_downloaded == 3


@pytest.mark.parametrize("binned", [False, True])
def test_a_folder_removed_on_the_website_is_made_again(drive_api, connect, binned):
    put(store := connect(), "demo/a")
    [top] = drive_api.files.at("colab-persist-api")
    if binned:
        top.trashed = True
    else:
        drive_api.files.delete(top.id)
    put(store, "demo/b")
    assert connect().list("demo") == {"demo/b": 10}


@pytest.mark.parametrize("fault", ["lost_reply", "expired_upload", "server_error"])
def test_secrets_reach_no_error_and_no_log(drive_api, connect, caplog, fault):
    drive_api.faults.inject(fault, "upload_chunk", times=math.inf)
    with caplog.at_level(logging.DEBUG), pytest.raises(StoreError) as failure:
        connect().write("demo/a", io.BytesIO(LARGE[: 5 * 2**20]))
    text, error = caplog.text, failure.value
    while error:
        text, error = text + repr(error), error.__context__
    assert drive_api.api.uploads
    assert not [secret for secret in (drive_api.token, *drive_api.api.uploads) if secret in text]
