"""The libraries that the supervisor itself uses, kept out of reach of the user's pip."""

import importlib
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from colab_persist_ext.base.logs import logged, without_addresses
from colab_persist_ext.errors import StoreError
from colab_persist_ext.protocol.layout import Layout
from colab_persist_ext.protocol.terms import Terms
from colab_persist_ext.stores import storage_type

_ACCELERATORS = ("zstandard", "pyfastcdc")
_BUCKET_CLIENT, _BUCKET_CLIENT_VERSION = "obstore", (0, 12)
_INSTALL_SECONDS = 60


def load_all(layout: Layout) -> None:
    """Import everything now, since a cell may have uninstalled it by the time of its first use."""
    importlib.import_module("jupyter_client.blocking.client")
    for name in _ACCELERATORS:
        with suppress(ImportError):
            importlib.import_module(name)
    storage = storage_type(Terms(layout.setup).setup.store_location)
    if storage.needs_keys:
        if not layout.bucket_client.exists():
            with logged(ImportError):  # The image may have one that will do.
                version = re.findall(r"\d+", importlib.metadata.version(_BUCKET_CLIENT))
                if tuple(map(int, version)) >= _BUCKET_CLIENT_VERSION:
                    importlib.import_module(_BUCKET_CLIENT)
        sys.meta_path.insert(0, _PrivateFinder(layout.bucket_client, (_BUCKET_CLIENT,)))
    if storage.needs_token:
        importlib.import_module("colab_persist_ext.checkpoints.backends.drive_api")
        authorities = importlib.import_module("requests.certs").where()  # Read at each connection.
        copy = shutil.copyfile(authorities, layout.home / "authorities.pem")
        os.environ.setdefault("REQUESTS_CA_BUNDLE", str(copy))


def install_accelerators(folder: Path) -> None:
    """Install the optional libraries privately. Without them, saves are slower but the same."""
    missing = [name for name in _ACCELERATORS if name not in sys.modules]
    if missing and not folder.exists():
        with logged(OSError, subprocess.SubprocessError):
            _install(missing, folder)
    sys.meta_path.append(_PrivateFinder(folder, _ACCELERATORS))


def install_bucket_client(layout: Layout) -> None:
    """Install the S3 client privately. Raises if that fails, since nothing could then be saved."""
    if _BUCKET_CLIENT in sys.modules or layout.bucket_client.exists():
        return
    draft = layout.bucket_client.with_suffix(".partial")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        _install(["{}=={}.{}.*".format(_BUCKET_CLIENT, *_BUCKET_CLIENT_VERSION)], draft)
        draft.rename(layout.bucket_client)
    except (OSError, subprocess.SubprocessError) as error:
        said = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip()
        cause = without_addresses(said.rpartition("\n")[2]) or type(error).__name__
        raise StoreError(
            f"The runtime could not install {_BUCKET_CLIENT}, which it needs to reach the bucket "
            f"({cause}). None of your code was run. Try again, or choose another store."
        ) from None
    importlib.invalidate_caches()


def _install(requirements: list[str], folder: Path) -> None:
    options = ["--quiet", "--no-deps", "--only-binary=:all:", "--target", str(folder)]
    command = [sys.executable, "-m", "pip", "install", *options, *requirements]
    subprocess.run(command, timeout=_INSTALL_SECONDS, capture_output=True, check=True)


class _PrivateFinder:
    """A finder rather than sys.path, where these would count as packages of the user's."""

    def __init__(self, folder: Path, names: tuple[str, ...]) -> None:
        self._folder, self._names = str(folder), names

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self._folder]) if name in self._names else None
