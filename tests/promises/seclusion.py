"""The suite's loopback guard, for programs that use the stand-in outside pytest."""

import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.standin.image import image
from tests.support import loopback_guard


@contextmanager
def secluded():
    image()  # Its first use installs packages.
    with tempfile.TemporaryDirectory() as guard:
        attempts = Path(guard, "attempts.txt")
        shutil.copy(loopback_guard.__file__, Path(guard, "sitecustomize.py"))
        loopback_guard.install(attempts)
        os.environ.update(PYTHONPATH=guard, no_proxy="*")
        for name in [name for name in os.environ if name.startswith("COLAB_")]:
            del os.environ[name]
        yield
        assert not attempts.exists(), f"tried to leave loopback:\n{attempts.read_text()}"
