import os
import shutil
import signal
from pathlib import Path

import pytest

from tests.simulation.world import world  # noqa: F401
from tests.standin.fixtures import colab, control_plane  # noqa: F401
from tests.support import head_start, loopback_guard
from tests.support.bucket import bucket, bucket_cloud, minio, obstore_index  # noqa: F401
from tests.support.commands import command  # noqa: F401
from tests.support.environments import ONE_THREAD
from tests.support.phones import ntfy, ntfy_server, webhook  # noqa: F401
from tests.support.sites import cloud, events, local, shared_cloud, shared_local, site  # noqa: F401

pytest_plugins = ["tests.support.last_words", "tests.support.scheduling"]

_HEAD_START = "import head_start; head_start.install(os.path.dirname(__file__))\n"
_FOREIGN_PREFIXES = ("AWS_", "COLAB_", "CLOUDSDK_", "GOOGLE_", "JUPYTER_", "XDG_")


def pytest_configure():
    head_start.lighten_imports()
    # A run in the background starts with Ctrl-C ignored, and every child would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def sandbox(tmp_path_factory):
    """Keep every process of the run on loopback, and away from the user's files and sign-in."""
    guard = tmp_path_factory.mktemp("guard")
    shutil.copytree(*head_start.__path__, guard / "head_start")
    (guard / "sitecustomize.py").write_text(Path(loopback_guard.__file__).read_text() + _HEAD_START)
    loopback_guard.install(guard / "attempts.txt")
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(_FOREIGN_PREFIXES) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        patch.setenv("PYTHON_KEYRING_BACKEND", "keyring.backends.null.Keyring")
        patch.setenv("PYTHONPATH", str(guard))
        # Most tests are of what a runtime or a client does alone. The others ask for a watcher.
        patch.setenv("COLAB_PERSIST_START_WATCHER", "false")
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        patch.delenv("PYTHONDONTWRITEBYTECODE", False)  # Each client would compile our package.
        for name, value in ONE_THREAD.items():
            patch.setenv(name, value)
        yield guard


@pytest.fixture(autouse=True)
def loopback_only(sandbox):
    """Fail a test for a refused connection or a fault, even if the code under test went on."""
    yield
    record = sandbox / "attempts.txt"
    if record.exists():
        attempts = record.read_text()
        record.unlink()
        pytest.fail(f"tried to leave loopback, or logged a fault:\n{attempts}")
