"""What a bucket can do that other stores cannot."""

import io
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from colab_persist_ext.base import waits
from colab_persist_ext.checkpoints import MissingObjectError, Repository, Workspace
from colab_persist_ext.checkpoints.backends import bucket_store
from colab_persist_ext.errors import StoreError
from tests.checkpoints.trees import MIB, noise, picture, write
from tests.support.bucket import Bucket
from tests.support.bucket_proxy import FULL, THROTTLED, BucketProxy, Reply, refusal
from tests.support.sites import interrupted


def put(store, key, data=b"0123456789"):
    store.write(key, io.BytesIO(data))


@pytest.fixture
def workspace(proxy, tmp_path):
    write(tmp_path / "root", {"a.txt": "first"})
    repository = Repository(proxy.bucket.store, "demo")
    workspace = Workspace(repository, tmp_path / "root", None, tmp_path / "cache")
    workspace.save("timed")
    write(tmp_path / "root", {"b.bin": noise(MIB)})
    return workspace


def assert_restores(bucket, folder):
    repository = Repository(bucket.store, "demo")
    repository.restore("latest", folder / "copy")
    assert picture(folder / "copy") == picture(folder / "root")
    assert repository.verify().damaged == ()


@pytest.mark.slow
def test_a_listing_has_all_of_its_pages_or_fails(bucket, proxy):
    store, keys = bucket.store, [f"demo/{index}" for index in range(1001)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda key: put(store, key, b""), keys))
    proxy.strike(proxy.lose_reply)
    assert proxy.bucket.store.list("demo").keys() == set(keys)
    proxy.meddle = lambda sent: THROTTLED if "continuation" in sent.path else proxy.forward(sent)
    with pytest.raises(StoreError, match="503 SlowDown"):
        proxy.bucket.store.list("demo")


def test_a_prefix_is_a_store_of_its_own(bucket):
    top = bucket.location.removesuffix("/some/prefix")
    put(bucket.store, "demo/a")
    put(Bucket(f"{bucket.location}2", bucket.keys).store, "other/a")
    assert bucket.store.folders() == {"demo"}
    assert Bucket(top, bucket.keys).store.folders() == {"some"}


def test_a_full_bucket_loses_nothing(bucket, proxy, workspace, tmp_path):
    proxy.meddle = lambda sent: FULL if sent.method == "PUT" else proxy.forward(sent)
    proxy.requests.clear()
    with pytest.raises(StoreError, match="The bucket is full"):
        workspace.save("timed")
    assert [method for method, _ in proxy.requests].count("PUT") == 1
    assert len(Repository(bucket.store, "demo").listing().checkpoints) == 1
    proxy.meddle = proxy.forward
    workspace.save("timed")
    assert_restores(bucket, tmp_path)


@pytest.mark.parametrize("kind", ["packs", "manifests"])
@pytest.mark.parametrize("lands", ["before the next save", "after it"])
@pytest.mark.parametrize("is_undone", [False, True])
def test_a_write_that_was_given_up_may_still_land(
    bucket, proxy, workspace, tmp_path, kind, lands, is_undone
):
    late = []

    def hold_back(sent):
        is_it = sent.method == "PUT" and kind in sent.path
        return late.append(sent) if is_it else proxy.forward(sent)

    proxy.meddle = hold_back
    with pytest.raises(StoreError, match="no answer"):
        workspace.save("timed")
    proxy.meddle = proxy.forward
    if lands == "before the next save":
        assert proxy.forward(late[0]).status == 200
    if is_undone:
        (tmp_path / "root" / "b.bin").unlink()
    else:
        write(tmp_path / "root", {"a.txt": "newer"})
    workspace.save("timed")
    assert proxy.forward(late[-1]).status == 200
    assert_restores(bucket, tmp_path)
    assert len(Repository(bucket.store, "demo").listing().heads) == 1


def test_a_write_that_is_accepted_and_not_kept_is_no_save(proxy):
    accepted = Reply(200, {"ETag": '"0"'})
    proxy.meddle = lambda sent: accepted if sent.method == "PUT" else proxy.forward(sent)
    with pytest.raises(StoreError, match="does not have it"):
        put(proxy.bucket.store, "demo/a")


def test_a_large_object_goes_up_in_parts(proxy, monkeypatch):
    monkeypatch.setattr(bucket_store, "_SINGLE_UPLOAD_BYTES", MIB)
    monkeypatch.setattr(bucket_store, "_PART_BYTES", 5 * MIB)
    lost = []

    def lose_the_first_ending(sent):
        reply = proxy.forward(sent)
        is_ending = sent.method == "POST" and "uploadId" in sent.path
        return lost.append(sent) if is_ending and not lost else reply

    proxy.meddle = lose_the_first_ending
    put(proxy.bucket.store, "demo/large", data := noise(6 * MIB))
    assert lost
    assert proxy.bucket.store.read("demo/large") == data


def test_a_read_follows_a_redirect_and_leaves_its_signature_behind(bucket, proxy):
    put(bucket.store, "demo/a")
    with BucketProxy(bucket) as mirror:

        def redirect(sent):
            reply = proxy.forward(sent)
            mirror.meddle = lambda again: None if "authorization" in again.headers else reply
            return Reply(302, {"Location": f"{mirror.url}/elsewhere"})

        proxy.meddle = redirect
        assert proxy.bucket.store.read("demo/a", 2, 3) == b"234"


def test_an_endpoint_may_have_a_path(proxy):
    proxy.meddle = lambda sent: Reply(204, {})
    proxy.bucket.having(endpoint=f"{proxy.url}/someone").store.delete("demo/a")
    assert proxy.requests == [("DELETE", f"/someone/{proxy.bucket.location[5:]}/demo/a")]


def test_no_variable_changes_where_requests_go_or_how_they_are_signed(bucket, proxy, monkeypatch):
    for name in ("AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.setenv(name, proxy.url)
    monkeypatch.setenv("AWS_SESSION_TOKEN", "of-another-account")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "of-another-account")
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    bucket.store.check()
    assert proxy.requests == []


def test_a_silent_server_is_told_of_and_can_be_interrupted(proxy, events):
    released = threading.Event()
    proxy.meddle = lambda sent: released.wait() and None
    try:
        with waits.told_to(events):
            interrupted(proxy.bucket.store.check, when=lambda: events)
    finally:
        released.set()
    assert events[0].text == "Waiting for the bucket"


def test_a_check_leaves_nothing(bucket):
    bucket.store.check()
    assert Bucket(bucket.location.removesuffix("/prefix"), bucket.keys).store.list("prefix") == {}


CALLS = [
    lambda store: store.list("demo"),
    lambda store: store.folders(),
    lambda store: store.read("demo/a"),
    lambda store: store.delete("demo/a"),
    lambda store: put(store, "demo/a"),
]


@pytest.mark.parametrize("call", CALLS)
def test_a_wrong_key_or_bucket_is_never_an_empty_store(bucket, call):
    for wrong, words in [
        (bucket.having(secret="not-the-secret"), "403 SignatureDoesNotMatch. The key is wrong"),
        (bucket.having(key_id="nobody"), "403 InvalidAccessKeyId. The key is wrong"),
        (bucket.having(session_token="lapsed-token"), "The key is wrong"),
        (replace(bucket, location="s3://no-such-bucket"), "404 NoSuchBucket. Create the bucket"),
    ]:
        with pytest.raises(StoreError, match=words) as caught:
            call(wrong.store)
        assert not isinstance(caught.value, MissingObjectError)


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (refusal(301, "PermanentRedirect"), "not in the region us-east-1"),
        (refusal(400, "AuthorizationHeaderMalformed"), "not in the region us-east-1"),
        (refusal(403, "RequestTimeTooSkewed"), "clock"),
        (refusal(400, "XMinioAdminBucketQuotaExceeded"), "The bucket is full"),
        (refusal(400, "ExpiredToken"), "has lapsed"),
        (Reply(405, {}, b"<html>A website</html>"), "that of an S3 service"),
        (Reply(200, {}, b"A website"), "Check the endpoint"),
        (None, "no answer from 127.0.0.1"),
    ],
)
def test_each_refusal_names_its_cause(proxy, reply, words):
    proxy.meddle = lambda sent: reply
    with pytest.raises(StoreError, match=words):
        proxy.bucket.store.check()


def test_a_server_that_quotes_the_request_gets_no_key_into_an_error(proxy):
    token = "token-" + "1234"
    proxy.meddle = lambda sent: refusal(403, "SignatureDoesNotMatch", str(sent.headers))
    with pytest.raises(StoreError) as caught:
        proxy.bucket.having(session_token=token).store.check()
    assert token not in "".join(traceback.format_exception(caught.value))
    assert caught.value.__context__ is None
