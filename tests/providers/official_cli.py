"""Google's Colab CLI, unmodified, with the stand-in's address in place of Google's."""

import json
import os
import subprocess

from tests.standin import oauth
from tests.support.environments import environment, find_python

_LAUNCHER = """#!{python}
import os, selectors, sys
import colab_cli.cli, colab_cli.client, colab_cli.common

# The CLI has no option for its address.
colab_cli.common.Prod = lambda: colab_cli.client.Prod({url!r}, {url!r})
# With epoll, its websocket library sleeps through a close and delays each exit by ten seconds.
selectors.DefaultSelector = selectors.PollSelector
os.environ["OAUTHLIB_INSECURE_TRANSPORT"] = "1"
sys.argv[1:1] = ["--client-oauth-config", {client_file!r}]
colab_cli.cli.main()
"""


def install_cli(colab, folder):
    """Write a program `colab` into the folder, and return its path."""
    python = environment("colab-cli", find_python("3.13", "3.12"), ["google-colab-cli==0.7.5"])
    client_file = str(colab.write_client_file(folder / "client.json"))
    program = folder / "colab"
    program.write_text(_LAUNCHER.format(python=python, url=colab.url, client_file=client_file))
    program.chmod(0o755)
    return program


def signed_in_cli(colab, home):
    """Return a function that runs one command and returns its output."""
    program = install_cli(colab, home)
    config = home / ".config" / "colab-cli"
    token_file = colab.write_credentials(config / "token.json")
    # google-auth would refresh at Google whatever the file says, so this token must not expire.
    token = {"token": colab.access_tokens.issue(oauth.SCOPES), "expiry": "2999-01-01T00:00:00Z"}
    token_file.write_text(json.dumps(json.loads(token_file.read_text()) | token))
    (config / "settings.json").write_text(json.dumps({"enable_update_check": False}))

    def run(*arguments, stdin=""):
        done = subprocess.run(
            [program, *arguments],
            input=stdin,
            env={**os.environ, "HOME": str(home)},
            cwd=home,
            capture_output=True,
            text=True,
            timeout=120,
            start_new_session=True,  # Or it would wait for Enter on the developer's terminal.
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run
