import functools
import json
import socket
import time

import keyring.backend
import keyring.core
import pytest

from colab_persist_ext.errors import ProviderError, SignInError
from colab_persist_ext.providers.colab import ColabProvider, credentials
from colab_persist_ext.providers.colab.credentials import DRIVE_FILE_SCOPE, GoogleAccount
from colab_persist_ext.providers.hardware import Hardware
from tests.providers.leaks import assert_no_leak

pytestmark = pytest.mark.usefixtures("user_home")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_sources_are_tried_in_order_and_never_changed(control_plane, tmp_path, user_home):
    configured, *usual = paths = [
        tmp_path / "configured.json",
        tmp_path / "home" / "credentials.json",
        user_home / ".config" / "colab-cli" / "token.json",
        user_home / ".config" / "gcloud" / "application_default_credentials.json",
    ]
    contents = {path: control_plane.write_credentials(path).read_text() for path in paths}

    def assert_uses(account, path):
        account.token()
        assert control_plane.requests[-1].form["refresh_token"] in contents[path]
        assert path.read_text() == contents[path]

    assert_uses(GoogleAccount(tmp_path / "home", configured), configured)
    account = GoogleAccount(tmp_path / "home")
    for path in usual:
        assert_uses(account, path)
        path.unlink()


@pytest.mark.parametrize("variable", ["GOOGLE_APPLICATION_CREDENTIALS", "CLOUDSDK_CONFIG"])
def test_googles_variables_move_the_adc_file(control_plane, tmp_path, monkeypatch, variable):
    path = control_plane.write_credentials(tmp_path / "application_default_credentials.json")
    monkeypatch.setenv(variable, str(path.parent if variable == "CLOUDSDK_CONFIG" else path))
    assert GoogleAccount(tmp_path).source().path == path


def test_with_no_sign_in_the_error_names_both_ways_on(control_plane, tmp_path):
    provider = ColabProvider(tmp_path, url=control_plane.url)
    with pytest.raises(SignInError, match=r"login\(\).*local provider"):
        provider.check(Hardware("L4"))
    assert not provider.sign_in().found
    assert control_plane.requests == []


def test_a_missing_configured_file_is_not_passed_over(control_plane, tmp_path):
    control_plane.write_credentials(tmp_path / "credentials.json")
    with pytest.raises(SignInError, match="no file at the `credentials` setting"):
        GoogleAccount(tmp_path, tmp_path / "typo.json").token()


def test_status_tells_a_file_from_googles_acceptance(provider, control_plane):
    assert provider.sign_in().verified
    control_plane.faults.sign_in_revoked = True
    status = provider.sign_in()
    assert (status.found, status.verified) == (True, False)
    assert str(control_plane.credentials) in status.source
    assert "revoked" in status.detail


def test_a_sign_in_without_the_email_scope_is_explained(provider, control_plane):
    control_plane.write_credentials(control_plane.credentials, scopes=["openid"])
    with pytest.raises(SignInError, match=r"userinfo.email"):
        provider.machines()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"type": "service_account"}, "no service accounts"),
        ({"refresh_token": None}, "lacks refresh_token"),
        ({"client_id": 7}, "lacks client_id"),
        ({"token_uri": "http://oauth.invalid/token"}, "neither HTTPS nor loopback"),
        ({"refresh_token": "forgotten"}, "expired or was revoked"),
        ({"client_id": "deleted"}, "OAuth client is not accepted"),
    ],
)
def test_a_bad_sign_in_is_explained_and_not_quoted(provider, control_plane, change, words):
    edit(control_plane.credentials, **change)
    with pytest.raises(SignInError, match=rf"{words}.*login\(\)") as raised:
        provider.account.token()
    assert_no_leak(control_plane.secrets, raised.value)


@pytest.mark.parametrize("template", ["{}, torn", "[{}]"])
def test_a_damaged_file_is_not_quoted(provider, control_plane, template):
    control_plane.credentials.write_text(template.format(control_plane.credentials.read_text()))
    with pytest.raises(SignInError, match=r"Cannot read.*JSON") as raised:
        provider.account.token()
    assert_no_leak(control_plane.secrets, raised.value)


@pytest.mark.parametrize("answer", ["none", "a web page"])
def test_being_offline_is_not_mistaken_for_a_bad_sign_in(provider, control_plane, answer):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = "http://{}:{}".format(*closed.getsockname())
        edit(control_plane.credentials, token_uri=url if answer == "none" else control_plane.url)
        with pytest.raises(ProviderError, match="Check your connection") as raised:
            provider.account.token()
    assert_no_leak(control_plane.secrets, raised.value)


def test_a_narrowed_token_is_new_and_good_for_nothing_else(provider, control_plane):
    wide = provider.account.token()
    before = time.time()
    narrow = provider.account.narrowed_token([DRIVE_FILE_SCOPE])
    assert control_plane.access_tokens.subject(narrow.value) == (DRIVE_FILE_SCOPE,)
    assert before + 3599 <= narrow.expires_at <= time.time() + 3600
    assert narrow.value not in repr(narrow)
    assert provider.account.token() == wide


def test_narrowing_to_a_scope_that_was_never_granted_is_explained(provider, control_plane):
    control_plane.write_credentials(control_plane.credentials, scopes=["openid"])
    with pytest.raises(SignInError, match="not granted the access"):
        provider.account.narrowed_token([DRIVE_FILE_SCOPE])


def test_the_newer_clis_token_is_found_in_the_keyring(
    control_plane, user_home, tmp_path, monkeypatch
):
    class Vault(keyring.backend.KeyringBackend):
        priority, set_password, text = 0, None, control_plane.credentials.read_text()

        def get_password(self, service, username):
            return self.text if (service, username) == ("google-colab-cli", "oauth_token") else None

    def sign_in():
        credentials._keyring_token.cache_clear()
        return ColabProvider(tmp_path, None, control_plane.url).sign_in()

    monkeypatch.setattr(keyring.core, "_keyring_backend", Vault())
    monkeypatch.setattr(
        credentials, "_keyring_token", functools.cache(credentials._keyring_token.__wrapped__)
    )
    assert (sign_in().verified, "system keyring" in sign_in().source) == (True, True)
    Vault.text = "secret, but no JSON"
    assert "it is not a JSON object" in sign_in().detail
    assert "secret" not in sign_in().detail
