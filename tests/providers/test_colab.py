"""The Colab provider's listing, release, Drive consent, usage and handling of tokens."""

import logging
import socket
import subprocess
import sys
import time
import uuid

import pytest
import requests

from colab_persist_ext.errors import InvalidRequestError, ProviderError
from colab_persist_ext.providers.base import Usage
from colab_persist_ext.providers.colab import ColabProvider
from colab_persist_ext.providers.colab.assignments import machine_from
from colab_persist_ext.providers.hardware import Hardware
from tests.providers.leaks import assert_no_leak
from tests.standin import Consent

pytestmark = pytest.mark.usefixtures("quick_retries")
L4 = Hardware("L4")


@pytest.fixture
def machine(provider):
    return provider.allocate(str(uuid.uuid4()), L4, 30)


def test_construction_touches_nothing_and_leaves_google_auth_unloaded(tmp_path):
    script = (
        "import sys, pathlib; from colab_persist_ext.providers.colab import ColabProvider;"
        "ColabProvider(pathlib.Path('home'), pathlib.Path('missing.json'));"
        "assert 'google.auth' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("url", ["http://colab.invalid", "ftp://127.0.0.1", "colab", "http://["])
def test_an_address_that_would_expose_the_token_is_refused(tmp_path, url):
    with pytest.raises(InvalidRequestError, match="HTTPS or loopback"):
        ColabProvider(tmp_path, url=url)


def test_an_unknown_accelerator_does_not_break_the_listing(provider, control_plane, machine):
    control_plane.add_unmanaged_vm("B200")
    assert [listed.hardware for listed in provider.machines()] == [L4, Hardware("B200")]


def test_a_machine_without_an_address_is_still_a_machine():
    machine = machine_from({"endpoint": "m-s-1"})
    assert (machine.endpoint, machine.url, machine.expires_at) == ("m-s-1", "", 0)


def test_each_listing_brings_fresh_headers_and_their_expiry(provider, control_plane, machine):
    control_plane.faults.token_lifetime = 90
    before = time.time()
    (listed,) = provider.machines()
    assert listed.headers != machine.headers
    assert before + 90 <= listed.expires_at <= time.time() + 90


def test_a_failed_listing_is_an_error_after_bounded_retries(provider, control_plane):
    control_plane.faults.listing_down = True
    with pytest.raises(ProviderError, match=r"list your runtimes.*HTTP 503.*Try again"):
        provider.machines()
    assert [request.path for request in control_plane.requests].count("/tun/m/assignments") == 3


@pytest.mark.parametrize("listening", [False, True], ids=["refused", "silent"])
def test_no_call_hangs_or_leaks_when_colab_is_unreachable(
    control_plane, tmp_path, monkeypatch, listening
):
    monkeypatch.setattr("colab_persist_ext.providers.colab.tunnel._READ_TIMEOUT", 0.02)
    key = str(uuid.uuid4())
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listening:
            port.listen()
        url = "http://{}:{}".format(*port.getsockname())
        provider = ColabProvider(tmp_path, control_plane.credentials, url)
        for call in (
            lambda: provider.check(L4),
            lambda: provider.allocate(key, L4, 30),
            lambda: provider.find(key, L4),
            lambda: provider.release("m-s-1"),
            lambda: provider.authorize_drive("m-s-1"),
            provider.machines,
        ):
            with pytest.raises(ProviderError, match=r"no answer.*Check your connection") as raised:
                call()
            assert type(raised.value) is ProviderError
            assert_no_leak(control_plane.secrets, raised.value)
        assert provider.usage() == Usage(None, None)
        assert (provider.sign_in().found, provider.sign_in().verified) == (True, False)


def test_an_ignored_release_shows_only_in_the_listing(provider, control_plane, machine):
    control_plane.faults.release_ignored = True
    provider.release(machine.endpoint)
    assert [listed.endpoint for listed in provider.machines()] == [machine.endpoint]


def test_usage_is_in_compute_units_and_unknown_is_not_zero(provider, control_plane, machine):
    assert provider.usage() == Usage(balance=100, hourly_rate=1.5)
    control_plane.balance = None
    assert provider.usage() == Usage(balance=None, hourly_rate=1.5)
    control_plane.faults.usage_down = True
    assert provider.usage() == Usage(balance=None, hourly_rate=None)


@pytest.mark.parametrize("token", ["same", "fresh"])
def test_one_link_stands_until_consent_and_is_needed_once(provider, control_plane, machine, token):
    control_plane.faults.consent, control_plane.faults.consent_token = Consent.BY_LINK, token
    link = provider.authorize_drive(machine.endpoint)
    assert provider.authorize_drive(machine.endpoint) == link
    assert not control_plane.vm.has_drive_credentials
    requests.get(link).raise_for_status()
    assert provider.authorize_drive(machine.endpoint) is None
    assert control_plane.vm.has_drive_credentials
    assert provider.authorize_drive(machine.endpoint) is None


def test_a_link_that_has_grown_old_is_replaced(provider, control_plane, machine):
    control_plane.faults.consent = Consent.BY_LINK
    old = provider.authorize_drive(machine.endpoint)
    control_plane.xsrf_tokens.expire_all()
    new = provider.authorize_drive(machine.endpoint)
    assert new != old
    requests.get(new).raise_for_status()
    assert provider.authorize_drive(machine.endpoint) is None


def test_consent_for_a_reclaimed_machine_is_an_error(provider, control_plane, machine):
    control_plane.faults.consent = Consent.WITHHELD
    assert provider.authorize_drive(machine.endpoint)
    control_plane.vm.reclaim()
    with pytest.raises(ProviderError, match=r"access to Drive.*HTTP 404"):
        provider.authorize_drive(machine.endpoint)


def test_an_access_token_is_kept_until_colab_rejects_it(provider, control_plane, machine):
    provider.machines()
    assert len(control_plane.access_tokens.issued) == 1
    control_plane.expire_tokens()
    assert len(provider.machines()) == 1
    assert len(control_plane.access_tokens.issued) == 2


def test_a_netrc_login_does_not_replace_the_token(provider, user_home):
    (user_home / ".netrc").write_text("default login someone password something")
    assert provider.sign_in().verified


def test_no_token_reaches_a_log_a_url_or_a_repr(provider, control_plane, caplog):
    caplog.set_level(logging.DEBUG)
    for name in ("google", "google.auth", "google.oauth2"):
        caplog.set_level(logging.DEBUG, name)
    control_plane.faults.consent = Consent.BY_LINK
    machine = provider.allocate(str(uuid.uuid4()), L4, 30)
    results = [machine, provider.authorize_drive(machine.endpoint), provider.sign_in()]
    results += [vars(provider), vars(provider.account)]
    seen = repr(results)
    provider.release(machine.endpoint)

    assert "/tun/m/unassign" in caplog.text
    seen += caplog.text + repr([(sent.path, sent.query) for sent in control_plane.requests])
    assert [secret for secret in control_plane.secrets if secret in seen] == []
