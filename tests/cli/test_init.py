"""`init` at a real prompt and with flags, and the first thing that `--help` shows."""

import io
import json
import re
import shlex
import sys

import pexpect
import pytest
import requests

from colab_persist_ext import SessionManager
from colab_persist_ext.cli import parser
from colab_persist_ext.errors import InvalidRequestError, StoreError
from colab_persist_ext.kernel.spec import installed_specs
from tests.support.sites import Site


@pytest.fixture(autouse=True)
def own_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "jupyter"))


@pytest.fixture
def account(control_plane, tmp_path):
    with Site(tmp_path / "home", control_plane) as site:
        yield site


class Prompt:
    def __init__(self, site, *flags, **settings):
        command = ["-m", "colab_persist_ext", "init", *map(str, flags)]
        environment = site.environment(**settings)
        self.child = pexpect.spawn(
            sys.executable, command, env=environment, encoding="utf-8", timeout=120
        )
        self.child.logfile_read = self._screen = io.StringIO()

    def answer(self, *pairs):
        for question, reply in pairs:
            self.child.expect(re.escape(question) + "[^\n]*: $")
            self.child.sendline(reply)

    def end(self, code=0):
        self.child.expect(pexpect.EOF)
        self.child.close()
        assert self.child.exitstatus == code, self._screen.getvalue()
        return self._screen.getvalue()


def config(site):
    return json.loads((site.home / "config.json").read_text())


def test_a_newcomer_is_led_to_a_working_set_up(account, minio, webhook, tmp_path):
    bucket, client = minio.new_bucket(), account.colab.write_client_file(tmp_path / "client.json")

    def keys(secret):
        yield from [("Endpoint", bucket.keys.endpoint), ("Region", "")]
        yield from [("Access key id", bucket.keys.key_id), ("Secret key", secret)]

    first = Prompt(account, "--client-file", client, credentials="")
    first.child.expect(r"(http://\S+)\s")
    requests.get(first.child.match[1])
    first.answer(
        ("", ""),
        ("Store [drive]", "7"),
        ("Store [drive]", "2"),
        ("The bucket", bucket.location.removeprefix("s3://")),
        *keys("mistyped-secret"),
        ("Try again?", ""),
        ("Store [bucket]", ""),
        ("The bucket", ""),
        *keys(bucket.keys.secret),
        ("Add a Jupyter kernel", ""),
        ("Send a message", "y"),
        ("Address", "my-topic"),
        ("Try again?", "y"),
        ("Address", webhook.address),
        ("Try it all", ""),
    )
    screen = first.end()
    for words in ("Signed in", "The key is wrong", "Each runtime needs a click", "Ready."):
        assert words in screen
    for secret in (bucket.keys.secret, "mistyped-secret", webhook.address):
        assert secret not in screen
    assert config(account) == {"store": bucket.location, "notify": webhook.address}
    assert [file for file in account.home.glob("*.json") if file.stat().st_mode & 0o077] == []
    assert (installed_specs(), len(webhook.messages())) == (["colab-l4"], 1)
    assert account.manager(credentials="").projects().projects == ()
    assert account.colab.allocations == 0

    before = {file: file.read_bytes() for file in account.home.glob("*.json")}
    again = Prompt(account, credentials="")
    questions = (
        "Store [bucket]",
        "The bucket",
        "Use the keys",
        "Keep sending",
        "Address",
        "Try it",
    )
    again.answer(*((question, "") for question in questions))
    assert "You are signed in" in again.end()
    assert {file: file.read_bytes() for file in account.home.glob("*.json")} == before


@pytest.mark.parametrize("key", ["c", "d"])
def test_leaving_halfway_keeps_what_was_done(account, key):
    prompt = Prompt(account)
    prompt.answer(("Store [drive]", ""))
    prompt.child.expect("Add a Jupyter kernel.*: ")
    prompt.child.sendcontrol(key)
    prompt.child.sendline()  # A signal that came just before the read is seen only after it.
    assert "Traceback" not in prompt.end(130)
    assert (config(account), installed_specs()) == ({"store": "drive"}, [])


def test_flags_take_the_place_of_questions(command, account, bucket, webhook, monkeypatch):
    account.home.mkdir(exist_ok=True)
    (account.home / "config.json").write_text('{"accelerator": "T4", "store": "gs://wrong"}')
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", account.colab.url)  # The flag comes first.
    line = f"init --store {bucket.location} --endpoint {bucket.keys.endpoint} --kernel --notify"
    done = command(account, line, notify=webhook.address)
    assert done.code == 0, done
    assert config(account) == {
        "accelerator": "T4",
        "store": bucket.location,
        "notify": webhook.address,
    }
    assert installed_specs() == ["colab-t4"]

    for name in bucket.variables:
        monkeypatch.delenv(name)
    assert command(account, "projects").code == 0
    assert command(account, "init --no-notify").code == 0
    moved = command(account, "init --store drive")
    assert f"projects copy NAME --from {bucket.location}" in moved.out
    overruled = command(account, "init --store drive", store=bucket.location)
    assert "COLAB_PERSIST_STORE is set, and overrules this" in overruled.err
    assert config(account) == {"accelerator": "T4", "store": "drive"}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "nobody to ask"),
        ("--store s3://bucket", "no keys"),
        ("--store a-folder", "has no store"),
        ("--store drive --region eu", "need --store s3://"),
        ("--notify", "COLAB_PERSIST_NOTIFY"),
    ],
)
def test_what_cannot_work_is_refused_and_not_saved(command, account, flags, words):
    refused = command(account, f"init {flags}")
    assert refused.code
    assert words in refused.err
    assert not (account.home / "config.json").exists()


def test_a_failed_check_is_not_called_ready(command, account):
    ran = command(account, "init --store drive", credentials="")
    assert (ran.code, "Ready" in ran.out, "colab-persist login" in ran.out) == (1, False, True)


@pytest.mark.slow
def test_it_can_end_with_a_live_check(command, local, bucket):
    ran = command(local, f"init --provider local --store {bucket.location} --live")
    assert ran.code == 0, ran
    assert config(local) == {"store": bucket.location, "provider": "local"}
    assert bucket.store.folders() == {"doctor-bucket"}
    assert local.machines() == []


def test_settings_are_saved_whole_or_not_at_all(bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with SessionManager(provider="local", home=tmp_path / "home") as manager:
        manager.save_settings(store="relative", idle_seconds=60)
        wrong = bucket.having(secret="mistyped").variables
        with pytest.raises(StoreError):
            manager.save_settings(store=bucket.location, keys=wrong, idle_seconds=5)
        with pytest.raises(InvalidRequestError, match="Did you mean idle_seconds"):
            manager.save_settings(idle_second=5)
        assert (manager.store, manager.idle_seconds) == ("relative", 60)
    assert config(Site(tmp_path / "home")) == {
        "store": str(tmp_path / "relative"),
        "idle_seconds": 60,
    }
    assert not (tmp_path / "home" / "bucket-keys.json").exists()


def test_help_has_examples_that_parse_and_then_every_command(command, local):
    shown = command(local, "--help").out
    examples = re.findall(r"(?m)^  colab-persist (.+?)  ", shown)
    assert [parser.parse(shlex.split(line)).command.name for line in examples] == [
        "init",
        "run",
        "run",
    ]
    listed = re.findall(r"(?m)^  ([a-z][a-z-]+)  ", shown)
    assert listed[:2] == ["init", "login"]
    assert sorted(listed) == sorted({name.split()[0] for name in parser.COMMANDS})
    assert max(map(len, shown.splitlines())) < 80
    assert command(local, "").err == shown
    assert command(local, "projects copy --help").out.startswith(
        "usage: colab-persist projects copy"
    )
    assert "Did you mean status?" in command(local, "stats").err
