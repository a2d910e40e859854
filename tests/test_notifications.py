"""Delivering one message, to a real ntfy server and to a plain webhook."""

import shutil
import socket
import subprocess
import time

import pytest

from colab_persist_ext.base import notifications
from colab_persist_ext.base.backoff import Backoff
from colab_persist_ext.base.notifications import Endpoint, NotDeliveredError, Note, Outbox
from tests.support.phones import Topic, running_ntfy
from tests.support.waiting import until

DONE = Note("ended", "thèse", "completed", "Job 1 ran for 7 h.", "step 5 of 5", 14.25)
SILENT = Note("silent", "thèse", "runtime silent", "No word.")
BODY = "Job 1 ran for 7 h. Reached step 5 of 5. About 14.25 units so far."


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(notifications, "_RETRIES", Backoff(0.001, 0.001, tries=3))


def test_ntfy_gets_a_title_and_a_text(ntfy):
    Endpoint(ntfy.address).send(DONE)
    Endpoint(ntfy.address).send(SILENT)
    good, bad = ntfy.messages()
    assert (good["title"], good["message"], good.get("tags")) == ("thèse: completed", BODY, None)
    assert bad["tags"] == ["warning"]


def test_a_plain_webhook_gets_the_fields(webhook):
    Endpoint(webhook.address).send(DONE)
    assert webhook.messages() == [
        {
            "text": f"thèse: completed\n{BODY}",
            "event": "ended",
            "project": "thèse",
            "status": "completed",
            "detail": "Job 1 ran for 7 h.",
            "step": "step 5 of 5",
            "units": 14.25,
        }
    ]


def test_a_webhook_that_looks_like_a_topic_is_still_a_webhook(webhook):
    endpoint = Endpoint(f"{webhook.origin}/hook?token=abc")
    endpoint.postpone(SILENT, "key", 600)
    endpoint.withdraw("key")
    endpoint.send(DONE)
    assert webhook.titles() == ["thèse: completed"]
    assert [path for path, _ in webhook.requests] == ["/hook?token=abc"]


def test_slack_and_discord_get_their_own_forms_in_which_text_stays_text(webhook):
    note = Note("test", "p", "a", "<!channel> & @everyone")
    Endpoint(f"{webhook.origin}/services/T01/B02/abc").send(note)
    Endpoint(f"{webhook.origin}/api/webhooks/123/abc").send(note)
    assert webhook.messages() == [
        {"text": "p: a\n&lt;!channel&gt; &amp; @everyone"},
        {"content": "p: a\n<!channel> & @everyone", "allowed_mentions": {"parse": []}},
    ]


def test_a_postponed_message_is_replaced_withdrawn_or_overtaken(ntfy):
    endpoint = Endpoint(ntfy.address)
    endpoint.postpone(SILENT, "key", 600)
    endpoint.postpone(SILENT, "key", 1200)
    (held,) = ntfy.postponed()
    assert held["time"] > time.time() + 900
    endpoint.withdraw("key")
    assert ntfy.postponed() == ntfy.messages() == []
    endpoint.postpone(SILENT, "key", 600)
    endpoint.send(DONE, "key")
    assert (ntfy.postponed(), ntfy.titles()) == ([], ["thèse: completed"])


@pytest.mark.slow
def test_a_postponed_message_arrives_and_ten_seconds_is_the_least(ntfy):
    with pytest.raises(NotDeliveredError, match="HTTP 400"):
        Endpoint(ntfy.address).postpone(SILENT, "key", 5)
    Endpoint(ntfy.address).postpone(SILENT, "key", 11)
    assert until(ntfy.titles) == ["thèse: runtime silent"]


@pytest.mark.slow
def test_a_protected_topic_takes_the_login_in_the_address(tmp_path):
    users = ["--auth-file", tmp_path / "users.db", "--auth-default-access", "read-only"]
    with running_ntfy(tmp_path, *users) as server:
        add = ["user", "--config", tmp_path / "server.yml", *users, "add", "--role=admin", "me"]
        subprocess.run([shutil.which("ntfy"), *add], env={"NTFY_PASSWORD": "p@ss"}, check=True)
        topic = Topic(server)
        with pytest.raises(NotDeliveredError, match="HTTP 403"):
            Endpoint(topic.address).send(SILENT)
        Endpoint(topic.address.replace("//", "//me:p%40ss@")).send(DONE)
        assert topic.titles() == ["thèse: completed"]


def test_a_redirect_is_not_followed_and_no_error_has_the_address(webhook):
    webhook.statuses = [307]
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        for address in webhook.address, f"http://127.0.0.1:{unheard.getsockname()[1]}/hooks/abc":
            with pytest.raises(NotDeliveredError, match=r"HTTP 307|Refused") as failure:
                Endpoint(address).send(DONE)
            assert "hooks" not in str(failure.value)
    assert len(webhook.requests) == 1


def test_an_outbox_keeps_the_order_and_tries_again_only_where_that_may_help(webhook):
    webhook.statuses = [503, 429, 200, 404]
    outbox = Outbox(webhook.address)
    for status in "abc":
        outbox.send(Note("test", "p", status, ""))
    until(lambda: len(webhook.messages()) == 2)
    assert (webhook.titles(), len(webhook.requests)) == (["p: a", "p: c"], 5)


def test_a_server_that_hangs_holds_up_no_caller(webhook, monkeypatch):
    monkeypatch.setattr(notifications, "_ANSWER_SECONDS", None)
    monkeypatch.setattr(notifications, "_LAST_WORDS_SECONDS", 0.01)
    webhook.is_open.clear()
    outbox = Outbox(webhook.address)
    outbox.send(DONE)
    outbox.finish()
    monkeypatch.setattr(notifications, "_LAST_WORDS_SECONDS", None)
    outbox.finish()  # It is not given a second chance.
    assert not webhook.messages()
