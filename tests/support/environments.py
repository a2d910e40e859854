"""Python environments with other packages than ours, built once and kept between runs."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import filelock
import platformdirs
import pytest

CACHE = platformdirs.user_cache_path("colab-persist-ext-tests")
_PYENV_VERSIONS = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv")) / "versions"
# Read before the fixtures change it: installs need the real home, and no loopback guard.
INSTALL_ENVIRONMENT = dict(os.environ)
# The idle threads of these libraries spin, which is slow beside other tests.
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def unavailable(reason):
    """Skip a test on a user's machine. In CI, everything must run."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def install(*command, cwd=None):
    """Run a package installer: the one kind of process that may leave loopback."""
    done = subprocess.run(command, env=INSTALL_ENVIRONMENT, cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        unavailable(f"{' '.join(map(str, command))} failed: {done.stderr[-1000:]}")


def uv(*arguments):
    install(sys.executable, "-m", "uv", "--quiet", "--no-python-downloads", *arguments)


def find_python(*versions):
    """The interpreter of the first of these versions, such as "3.13", that is installed."""
    for version in versions:
        if version == "{}.{}".format(*sys.version_info):
            return Path(sys.executable)
        on_path = shutil.which(f"python{version}")
        for python in [*_PYENV_VERSIONS.glob(f"{version}.*/bin/python"), *filter(None, [on_path])]:
            if subprocess.run([python, "-V"], capture_output=True).returncode == 0:
                return Path(python)
    return unavailable(f"needs Python {' or '.join(versions)}")


def environment(name, python, requirements):
    """The interpreter of a virtual environment that holds `requirements`."""
    recipe = repr((str(Path(python).resolve()), sorted(requirements)))
    folder = CACHE / f"{name}-{hashlib.sha256(recipe.encode()).hexdigest()[:10]}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{folder}.lock"):
        if not (folder / "complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            uv("venv", "--python", python, folder)
            uv("pip", "install", "--compile-bytecode", "--python", folder, *requirements)
            (folder / "complete").touch()
    return folder / "bin" / "python"
