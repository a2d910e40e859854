"""Where keys come from, when they are checked, and how a runtime gets new ones."""

import pytest

from colab_persist_ext.checkpoints.backends import bucket_store
from colab_persist_ext.checkpoints.backends.bucket_address import usual_spelling
from colab_persist_ext.errors import InvalidRequestError, StoreError
from colab_persist_ext.manager.connection.bucket_keys import find_keys, keys_in, store_keys
from colab_persist_ext.presentation.remedies import for_terminal
from tests.support.bucket_proxy import FULL, BucketProxy, refusal

PAIR = {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "a-secret"}


@pytest.mark.parametrize("missing", PAIR)
def test_with_no_keys_no_client_is_made_and_nothing_rented(world, bucket, monkeypatch, missing):
    monkeypatch.delenv(missing)
    monkeypatch.setattr(bucket_store, "S3Store", lambda *_, **__: pytest.fail("a client was made"))
    manager = world.manager(store=bucket.location)
    for call in (manager.start, manager.checkpoints, manager.projects):
        with pytest.raises(StoreError, match=r"There are no keys for s3://.* save_settings"):
            call()
    assert world.machines == {}


def test_keys_that_cannot_save_rent_nothing(world, proxy, monkeypatch):
    manager = world.manager(store=proxy.bucket.location)
    denied = dict.fromkeys(("GET", "PUT", "HEAD", "DELETE"), refusal(403, "AccessDenied"))
    for method, reply in [("PUT", FULL), *denied.items()]:
        proxy.meddle = lambda sent, m=method, r=reply: (
            r if sent.method == m else proxy.forward(sent)
        )
        with pytest.raises(StoreError, match=f"answered {reply.status}"):
            manager.start()
    proxy.meddle = proxy.forward
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    with pytest.raises(StoreError, match="Check AWS_ACCESS_KEY_ID"):
        manager.start()
    assert world.machines == {}


def test_stored_keys_are_for_one_bucket_and_come_before_the_variables(bucket, tmp_path):
    store_keys(tmp_path, "s3://mine/a", mine := keys_in(PAIR | {"AWS_SESSION_TOKEN": "token"}))
    assert find_keys(tmp_path, "s3://mine/b", bucket.variables) == mine
    assert find_keys(tmp_path, "s3://other", bucket.variables) == bucket.keys
    (file,) = tmp_path.iterdir()
    assert file.stat().st_mode & 0o077 == 0
    file.write_text(file.read_text()[:-1])
    with pytest.raises(InvalidRequestError, match="Remove it, and run"):
        find_keys(tmp_path, "s3://mine", bucket.variables)


def test_the_usual_variables_are_read():
    keys = keys_in(PAIR | {"AWS_DEFAULT_REGION": "eu-west-1", "AWS_ACCESS_KEY_ID": "id\r\n"})
    assert (keys.endpoint, keys.key_id) == ("https://s3.eu-west-1.amazonaws.com", "id")
    both = {"AWS_ENDPOINT_URL": "https://a.invalid", "AWS_ENDPOINT_URL_S3": "https://b.invalid/n/"}
    assert keys_in(PAIR | both).endpoint == "https://b.invalid/n"
    assert "a-secret" not in repr(keys)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(
            ("AWS_ENDPOINT_URL", url)
            for url in ("http://a.invalid", "a.invalid", "https://me:pw@a.invalid", "https://a:b")
        ),
        ("AWS_REGION", "a.invalid/"),
        ("AWS_ACCESS_KEY_ID", "two\nlines"),
        ("AWS_SECRET_ACCESS_KEY", "“quoted”"),
    ],
)
def test_a_bad_value_is_named_and_not_repeated(name, value):
    with pytest.raises(InvalidRequestError, match=name) as caught:
        keys_in(PAIR | {name: value})
    assert value not in str(caught.value)


def test_a_store_has_one_spelling():
    assert usual_spelling("S3://b/some/x.y/") == "s3://b/some/x.y"
    assert usual_spelling("s3://b/") == "s3://b"
    for wrong in ("s3://", "s3:///a", "s3://b//a", "s3://b/../a", "s3://b/a b", "s3://b/a?x=1"):
        with pytest.raises(InvalidRequestError, match="s3://BUCKET/PREFIX"):
            usual_spelling(wrong)


def test_a_runtime_whose_key_was_revoked_stays_up_and_takes_a_new_one(world, proxy, monkeypatch):
    manager = world.manager(store=proxy.bucket.location)
    manager.run_cell("step = 7")
    # MinIO has one key, which it takes for any region. So here the region tells two keys apart.
    proxy.meddle = lambda sent: (
        proxy.forward(sent)
        if "/renewed/" in sent.headers["authorization"]
        else refusal(403, "InvalidAccessKeyId")
    )
    world.clock.advance(3600)
    with pytest.raises(StoreError, match="The key is wrong"):
        manager.stop()
    assert world.fates == [None]
    monkeypatch.setenv("AWS_REGION", "renewed")
    assert manager.stop().checkpoints[0].durability == "bucket_verified"
    manager.run_cell("assert step == 7")


def test_stored_keys_that_a_runtime_finds_refused_name_the_command(world, proxy):
    manager = world.manager()
    manager.save_settings(store=proxy.bucket.location)
    manager.run_cell("step = 7")
    proxy.meddle = lambda sent: refusal(403, "InvalidAccessKeyId")
    with pytest.raises(StoreError) as caught:
        manager.save()
    assert "or region with colab-persist init." in for_terminal(caught.value)


def test_another_clients_bad_keys_or_endpoint_do_not_displace_good_ones(world, bucket, monkeypatch):
    world.manager(store=bucket.location).run_cell("step = 7")
    with BucketProxy(bucket) as elsewhere:
        for other in (bucket.having(secret="mistyped"), elsewhere.bucket):
            other.export(monkeypatch)
            manager = world.manager(store=bucket.location)
            manager.run_cell("step += 1")
            assert manager.save()[0].durability == "bucket_verified"
        assert elsewhere.requests == []


def test_a_file_that_holds_the_key_stays_out_of_checkpoints(world, bucket, events, tmp_path):
    manager = world.manager(store=bucket.location)
    (tmp_path / "notes.txt").write_text(f"The key is {bucket.keys.secret}")
    manager.start()
    manager.put(tmp_path / "notes.txt")
    (saved,) = manager.stop(listener=events).checkpoints
    assert saved.files == 0
    assert "notes.txt" in events.told
