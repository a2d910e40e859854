"""The libraries that the supervisor itself uses, kept out of reach of the user's pip."""

import importlib
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from colab_persist_ext.base.logs import logged
from colab_persist_ext.protocol.layout import Layout
from colab_persist_ext.protocol.terms import Terms
from colab_persist_ext.stores import storage_type

_ACCELERATORS = ("zstandard", "pyfastcdc")
_INSTALL_SECONDS = 60


def load_all(layout: Layout) -> None:
    """Import everything now, since a cell may have uninstalled it by the time of its first use."""
    importlib.import_module("jupyter_client.blocking.client")
    for name in _ACCELERATORS:
        with suppress(ImportError):
            importlib.import_module(name)
    if storage_type(Terms(layout.setup).setup.store_location).needs_token:
        importlib.import_module("colab_persist_ext.checkpoints.backends.drive_api")
        authorities = importlib.import_module("requests.certs").where()  # Read at each connection.
        copy = shutil.copyfile(authorities, layout.home / "authorities.pem")
        os.environ.setdefault("REQUESTS_CA_BUNDLE", str(copy))


def install_accelerators(folder: Path) -> None:
    """Install the optional libraries privately. Without them, saves are slower but the same."""
    missing = [name for name in _ACCELERATORS if name not in sys.modules]
    if missing and not folder.exists():
        options = ["--quiet", "--no-deps", "--only-binary=:all:", "--target", str(folder)]
        with logged(OSError, subprocess.TimeoutExpired):
            command = [sys.executable, "-m", "pip", "install", *options, *missing]
            subprocess.run(command, timeout=_INSTALL_SECONDS)
    # A finder rather than sys.path, where they would count as packages of the user's.
    sys.meta_path.append(_PrivateFinder(folder))


class _PrivateFinder:
    def __init__(self, folder: Path) -> None:
        self._folder = str(folder)

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self._folder]) if name in _ACCELERATORS else None
