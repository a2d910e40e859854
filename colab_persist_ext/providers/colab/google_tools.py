"""Runs the sign-in of gcloud or the Colab CLI in a private folder, relaying link and code."""

import json
import os
import queue
import re
import shutil
import site
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from colab_persist_ext.advice import remedy
from colab_persist_ext.base.logs import logged
from colab_persist_ext.errors import SignInError
from colab_persist_ext.providers.colab.credentials import SCOPES, AuthorizedUser, SignInFile
from colab_persist_ext.providers.sign_in_files import ADC_FILE, CLI_TOKEN_FILE

# Later versions keep their token in the system's keyring, which no private folder can contain.
CLI_REQUIREMENT = "google-colab-cli==0.7.5"
_CLOUD_SCOPE = "https://www.googleapis.com/auth/cloud-platform"  # gcloud insists on it.
_LINK = re.compile(r"https?://\S+[?&]client_id=\S+")
_SILENCE_TIMEOUT = 300  # uvx may have to download the CLI, and a Python for it.
_EXCHANGE_TIMEOUT = 120
_OTHER_WAYS = remedy(
    "Try again, install gcloud, or pass your own OAuth client with {}.", client_file=None
)


@dataclass(frozen=True)
class _Tool:
    name: str
    command: list[str]
    variables: dict[str, str]
    result: Path


def sign_in(folder: Path, show: Callable[[str], None], ask: Callable[[str], str]) -> AuthorizedUser:
    tool = _choose_tool(folder)
    show(f"Starting Google's sign-in through {tool.name}.")
    with _running(tool, folder) as (process, lines):
        link = _await_link(tool, lines)
        show(f"Open this link, sign in, and copy the code that Google shows:\n{link}")
        code = ask("Code: ").strip()
        if not code:
            raise SignInError("No code was entered. Sign in again, and paste the code.")
        assert process.stdin is not None
        with logged(OSError, subprocess.TimeoutExpired):
            process.stdin.write(f"{code}\n".encode())
            process.stdin.close()
            process.wait(_EXCHANGE_TIMEOUT)
    # The file decides, not the exit code. Output from here on may hold secrets, so none is shown.
    if not tool.result.exists():
        raise SignInError(
            f"The sign-in through {tool.name} left no credentials. Most likely the code was "
            f"mistyped or too old.",
            _OTHER_WAYS,
        )
    return AuthorizedUser.read(SignInFile(f"the result of {tool.name}", tool.result, _OTHER_WAYS))


def _choose_tool(folder: Path) -> _Tool:
    if gcloud := shutil.which("gcloud"):
        return _gcloud(gcloud, folder)
    if colab := shutil.which("colab"):
        return _colab_cli([colab], folder)
    if uvx := shutil.which("uvx"):
        return _colab_cli([uvx, "--python", ">=3.12", "--from", CLI_REQUIREMENT, "colab"], folder)
    raise SignInError(
        "Signing in needs gcloud, the Colab CLI or uvx, and none is on the PATH. Install one "
        "(the quickest: pip install uv).",
        remedy("Or pass your own OAuth client with {}.", client_file=None),
    )


def _gcloud(program: str, folder: Path) -> _Tool:
    options = ["--no-launch-browser", "--disable-quota-project"]
    options.append(f"--scopes={','.join([*SCOPES, _CLOUD_SCOPE])}")
    variables = {
        "CLOUDSDK_CONFIG": str(folder),
        "CLOUDSDK_COMPONENT_MANAGER_DISABLE_UPDATE_CHECK": "true",
        "CLOUDSDK_CORE_CHECK_GCE_METADATA": "false",  # On a Google VM it would ask a question.
    }
    command = [program, "auth", "application-default", "login", *options]
    return _Tool("gcloud", command, variables, folder / ADC_FILE)


def _colab_cli(program: list[str], folder: Path) -> _Tool:
    result = folder / CLI_TOKEN_FILE
    result.parent.mkdir(parents=True)
    result.with_name("settings.json").write_text(json.dumps({"enable_update_check": False}))
    # The CLI keeps its token under HOME, so HOME is replaced. uvx and Python must still find their
    # own files in the real one.
    homes = {
        "XDG_CACHE_HOME": ".cache",
        "XDG_CONFIG_HOME": ".config",
        "XDG_DATA_HOME": ".local/share",
    }
    variables = {name: os.environ.get(name) or str(Path.home() / homes[name]) for name in homes}
    variables |= {
        "HOME": str(folder),
        "USERPROFILE": str(folder),
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHON_KEYRING_BACKEND": "keyring.backends.fail.Keyring",
    }
    # The CLI has no sign-in command, but signs in before any other. `sessions` changes nothing.
    return _Tool("the Colab CLI", [*program, "--auth", "oauth2", "sessions"], variables, result)


@contextmanager
def _running(
    tool: _Tool, folder: Path
) -> Iterator[tuple[subprocess.Popen[bytes], queue.SimpleQueue[str]]]:
    """Start the tool. Its lines arrive in a queue, followed by an empty string."""
    interfering = ("GOOGLE_APPLICATION_CREDENTIALS", "CLOUDSDK_AUTH_", "CLOUDSDK_ACTIVE_CONFIG")
    inherited = {name: os.environ[name] for name in os.environ if not name.startswith(interfering)}
    try:
        process = subprocess.Popen(
            tool.command,
            bufsize=0,
            cwd=folder,
            env={**inherited, "PYTHONUNBUFFERED": "1", **tool.variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    except OSError as error:
        raise SignInError(f"Could not run {tool.name}: {error}.", _OTHER_WAYS) from error
    lines: queue.SimpleQueue[str] = queue.SimpleQueue()

    def read() -> None:
        with logged(OSError, ValueError):  # The pipe was closed under us.
            for line in process.stdout or ():
                lines.put(line.decode(errors="replace"))
        lines.put("")

    threading.Thread(target=read, daemon=True).start()
    with process:
        try:
            yield process, lines
        finally:
            _end(process)


def _await_link(tool: _Tool, lines: queue.SimpleQueue[str]) -> str:
    last_words = "nothing"
    with suppress(queue.Empty):
        while line := lines.get(timeout=_SILENCE_TIMEOUT):
            if link := _LINK.search(line):
                return link.group()
            last_words = line.strip()[:300] or last_words
    raise SignInError(
        f"Got no sign-in link from {tool.name}, which last said: {last_words}", _OTHER_WAYS
    )


def _end(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        with suppress(psutil.Error):  # gcloud and uvx are launchers, with the real tool as a child.
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        process.kill()
