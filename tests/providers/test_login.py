"""Signing in. PATH holds only the programs that a test puts there, so Google's are never run."""

import json
import logging
import re
import stat
import sys

import psutil
import pytest
import requests

from colab_persist_ext.errors import SignInError
from colab_persist_ext.providers.colab import ColabProvider
from colab_persist_ext.providers.colab.login import login
from tests.providers.leaks import assert_no_leak
from tests.providers.official_cli import install_cli

CODE = "4/0-the-code"
# Talks as gcloud and the Colab CLI do: the link on stderr, then a prompt with no end of line.
TOOL = """#!{python}
import json, os, pathlib, shutil, sys

report = dict(arguments=sys.argv[1:], variables=dict(os.environ), pid=os.getpid())
pathlib.Path(__file__).with_suffix(".json").write_text(json.dumps(report))
print("See https://help.invalid/ or open:\\n\\n    {url}/auth?a=b&client_id=c\\n", file=sys.stderr)
code = input("Enter the code: ")
if code != {code!r}:
    sys.exit("invalid_grant for " + code)
if __file__.endswith("gcloud"):
    result = os.environ["CLOUDSDK_CONFIG"] + "/application_default_credentials.json"
else:
    result = os.path.expanduser("~/.config/colab-cli/token.json")
shutil.copy({credentials!r}, result)
"""


@pytest.fixture(autouse=True)
def programs(tmp_path, monkeypatch, user_home):
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", str(folder))
    return folder


@pytest.fixture
def install(programs, control_plane):
    """Puts a stand-in program on the PATH, and returns a function that tells how it was run."""

    def install(name, script=TOOL):
        facts = {"url": control_plane.url, "credentials": str(control_plane.credentials)}
        (programs / name).write_text(script.format(python=sys.executable, code=CODE, **facts))
        (programs / name).chmod(0o755)
        return lambda: json.loads((programs / f"{name}.json").read_text())

    return install


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


@pytest.fixture
def client_file(control_plane, tmp_path):
    return control_plane.write_client_file(tmp_path / "client.json")


def sign_in(home, respond, client_file=None):
    """Sign in as a person who answers the prompt with `respond(link)`."""
    shown = []

    def ask(prompt):
        return respond(re.search(r"http\S+", shown[-1]).group())

    login(home, show=shown.append, ask=ask, client_file=client_file)
    return "\n".join(shown)


def landing_address(link):
    return requests.get(link, allow_redirects=False).headers["Location"]


def assert_signed_in(home, colab):
    assert ColabProvider(home, url=colab.url).sign_in().verified
    (credentials,) = home.iterdir()
    assert stat.S_IMODE(credentials.stat().st_mode) == 0o600
    assert stat.S_IMODE(home.stat().st_mode) == 0o700


@pytest.mark.parametrize("name", ["gcloud", "colab", "uvx"])
def test_a_tool_signs_in_away_from_the_users_files(control_plane, install, home, user_home, name):
    report = install(name)
    shown = sign_in(home, lambda link: f" {CODE}\n")
    assert f"\n{control_plane.url}/auth?a=b&client_id=c\n" in shown
    assert_signed_in(home, control_plane)
    assert list(user_home.iterdir()) == []
    assert CODE not in shown + repr(report())


def test_gcloud_comes_first_and_asks_for_colab_and_drive(install, home, programs, monkeypatch):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", "makes-gcloud-ask-a-question.json")
    report, _ = install("gcloud"), install("colab")
    sign_in(home, lambda link: CODE)
    *command, scopes = report()["arguments"]
    assert command[:4] == ["auth", "application-default", "login", "--no-launch-browser"]
    asked = {scope.rpartition("/")[2] for scope in scopes.removeprefix("--scopes=").split(",")}
    assert asked == {"openid", "userinfo.email", "colaboratory", "drive.file", "cloud-platform"}
    assert "GOOGLE_APPLICATION_CREDENTIALS" not in report()["variables"]
    assert not (programs / "colab.json").exists()


def test_uvx_runs_a_known_version_from_the_users_cache(install, home, user_home):
    report = install("uvx")
    sign_in(home, lambda link: CODE)
    assert "google-colab-cli==0.7.5" in report()["arguments"]
    assert report()["variables"]["XDG_CACHE_HOME"] == str(user_home / ".cache")


@pytest.mark.slow
def test_the_official_cli_signs_in_through_the_relay(control_plane, home, programs):
    install_cli(control_plane, programs)
    sign_in(home, lambda link: re.search(r"code=([^&]+)", landing_address(link))[1])
    assert_signed_in(home, control_plane)


@pytest.mark.parametrize(
    ("code", "words"), [("4/mistyped", "mistyped or too old"), ("", "No code")]
)
def test_a_bad_code_leaves_the_earlier_sign_in(control_plane, install, home, code, words):
    install("gcloud")
    sign_in(home, lambda link: CODE)
    with pytest.raises(SignInError, match=words) as raised:
        sign_in(home, lambda link: code)
    assert_no_leak(["4/mistyped"], raised.value)
    assert_signed_in(home, control_plane)


def test_an_interrupt_ends_the_tool_and_leaves_nothing(install, home):
    def interrupt(link):
        raise KeyboardInterrupt

    report = install("gcloud")
    with pytest.raises(KeyboardInterrupt):
        sign_in(home, interrupt)
    assert not psutil.pid_exists(report()["pid"])
    assert list(home.iterdir()) == []


def test_a_tool_that_gives_no_link_is_quoted(install, home):
    install("uvx", "#!{python}\nraise SystemExit('error: no such package')")
    with pytest.raises(SignInError, match="last said: error: no such package"):
        sign_in(home, lambda link: CODE)


def test_with_no_tool_the_error_says_what_to_install(home):
    with pytest.raises(SignInError, match=r"pip install uv.*client_file"):
        sign_in(home, lambda link: CODE)


@pytest.mark.parametrize("browser", ["on this computer", "elsewhere"])
def test_an_own_client_needs_no_tool(control_plane, home, client_file, caplog, capfd, browser):
    def respond(link):
        if browser == "elsewhere":
            return landing_address(link)
        assert "press Enter" in requests.get(link).text
        return ""

    caplog.set_level(logging.DEBUG)
    seen = sign_in(home, respond, client_file) + caplog.text
    assert_signed_in(home, control_plane)
    assert [secret for secret in control_plane.secrets if secret in seen] == []
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("state=", "state=other", "No answer from Google has arrived for this link"),
        ("code=", "error=access_denied&x=", "not granted"),
        ("code=", "code=old", "did not accept the code"),
    ],
)
def test_a_bad_answer_signs_nobody_in(control_plane, home, client_file, old, new, words):
    with pytest.raises(SignInError, match=words) as raised:
        sign_in(home, lambda link: landing_address(link).replace(old, new), client_file)
    assert_no_leak(control_plane.secrets, raised.value)
    assert list(home.iterdir()) == []


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("installed", "web", "not the file of a desktop OAuth client"),
        ("{", "", "not JSON"),
        ("127.0.0.1", "oauth.invalid", "HTTPS or loopback"),
    ],
)
def test_a_bad_client_file_is_explained(home, client_file, old, new, words):
    client_file.write_text(client_file.read_text().replace(old, new))
    with pytest.raises(SignInError, match=f"{words}.*Desktop app"):
        sign_in(home, landing_address, client_file)
