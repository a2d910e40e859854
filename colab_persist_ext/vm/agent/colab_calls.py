"""Replaces the functions of `google.colab` that need Colab's page with ones that use our client."""

import functools
import importlib
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from IPython.core.getipython import get_ipython

from colab_persist_ext.advice import Remedy, remedy
from colab_persist_ext.protocol import calls
from colab_persist_ext.protocol.files import claim_name
from colab_persist_ext.protocol.job_files import downloads_of
from colab_persist_ext.protocol.layout import Layout
from colab_persist_ext.protocol.records import UPLOAD_PROMPT, CellRequest
from colab_persist_ext.vm.link import Link
from colab_persist_ext.vm.values import unpack


class ColabCalls:
    """Each method stands in for the function of its name."""

    def __init__(self, layout: Layout, project: str, link: Link) -> None:
        self._layout, self._project, self._link = layout, project, link
        self.secrets: dict[str, str] = {}
        self._cell: CellRequest | None = None
        self._missing_secret = ""
        self.has_downloads = False

    def install(self) -> None:
        ours: dict[str, list[Callable[..., object]]] = {
            "files": [self.download, self.upload],
            "runtime": [self.unassign],
            "userdata": [self.get],
        }
        for name, methods in ours.items():
            with suppress(ImportError):
                module = importlib.import_module(f"google.colab.{name}")
                for method in methods:
                    _replace(module, method)

    def begin(self, cell: CellRequest) -> None:
        self._cell, self.has_downloads = cell, False

    def remedies_for(self, error: str) -> tuple[Remedy, ...]:
        if error != "SecretNotFoundError" or not self._missing_secret:
            return ()
        step = "Set it in your own environment, and pass it with {}."
        return (remedy(step, secrets=self._missing_secret),)

    def get(self, key: str) -> str:
        if key not in self.secrets:
            self._missing_secret = key if str(key).isidentifier() else "NAME"
            raise importlib.import_module("google.colab.userdata").SecretNotFoundError(key)
        return self.secrets[key]

    def download(self, filename: str) -> None:
        """Copy the file for the client to fetch, since the cell may go on to change it."""
        assert self._cell is not None
        if not (source := Path(filename)).is_file():
            raise FileNotFoundError(f"There is no file {filename}. Zip a folder to download it.")
        folder = downloads_of(self._layout.folder(self._project), self._cell.job or self._cell.id)
        shutil.copyfile(source, claim_name(folder, source.name))
        self.has_downloads = True

    def upload(self, target_dir: str = "") -> dict[str, bytes]:
        try:
            blob = get_ipython().kernel.raw_input(UPLOAD_PROMPT)  # type: ignore[union-attr]
        except (EOFError, NotImplementedError):
            raise importlib.import_module("google.colab.errors").Error(
                "files.upload() needs a person to ask, and this cell has none. Send the files to "
                "the project first, and read them from there."
            ) from None
        received = {}
        for name, data in cast(
            dict[str, bytes], unpack(self._layout.blobs / blob, "files", {})
        ).items():
            Path(target_dir).mkdir(parents=True, exist_ok=True)
            path = claim_name(Path(target_dir), name)
            path.write_bytes(data)
            received[str(path)] = data
            print(f"Saving {name} to {path}")
        return received

    def unassign(self) -> None:
        """Ask for a save and then a release. Colab's own function would lose what is not saved."""
        assert self._cell is not None
        self._link.call(calls.Leave(self._cell.client))
        print(
            "The runtime saves and releases itself once this work has ended, unless more arrives."
        )


def _replace(module: Any, method: Callable[..., object]) -> None:
    """Install `method` under Colab's name for it, so that a variable holding it can be saved."""

    @functools.wraps(getattr(module, method.__name__))
    def call(*args: object, **kwargs: object) -> object:
        return method(*args, **kwargs)

    setattr(module, method.__name__, call)
