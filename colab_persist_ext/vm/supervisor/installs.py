"""Packages on this runtime: the user's, which outlive it, and the faster libraries that we use."""

import importlib.util
import json
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from colab_persist_ext.errors import ColabPersistError
from colab_persist_ext.vm import packages
from colab_persist_ext.vm.layout import Layout, write_atomically
from colab_persist_ext.vm.supervisor.project import Project

_RECORD = "packages.json"
_LIBRARIES = ("zstandard", "pyfastcdc")
_LIBRARY_SECONDS = 60


class Installs:
    def __init__(self, layout: Layout) -> None:
        self._libraries = layout.libraries
        self._baseline = layout.home / "image-packages.json"
        self._libraries_settled = threading.Event()
        if not self._baseline.exists():
            write_atomically(self._baseline, json.dumps(packages.installed()))

    def install_libraries(self) -> None:
        """Into a folder of our own. Without them, saves are slower but the same."""
        missing = [name for name in _LIBRARIES if not importlib.util.find_spec(name)]
        if missing and not self._libraries.exists():
            options = ["--quiet", "--no-deps", "--only-binary=:all:", "--target", self._libraries]
            with suppress(subprocess.TimeoutExpired):
                command = [sys.executable, "-m", "pip", "install", *options, *missing]
                subprocess.run(list(map(str, command)), timeout=_LIBRARY_SECONDS)
        # A finder rather than sys.path, where they would count as packages of the user's.
        sys.meta_path.append(_PrivateFinder(self._libraries))
        self._libraries_settled.set()

    def wait_for_libraries(self) -> None:
        self._libraries_settled.wait()

    def record(self, project: Project) -> None:
        baseline = json.loads(self._baseline.read_bytes())
        with suppress(ColabPersistError):  # A newer record stays as it is.
            packages.record(baseline, project.state / _RECORD, workspace=project.root)

    def reinstall_from_store(self, project: Project, snapshot: str) -> packages.PackageReport:
        """Start on the packages while the files are still on their way."""
        with suppress(ColabPersistError), tempfile.TemporaryDirectory() as folder:
            if record := project.repository.read_state(snapshot, _RECORD):
                file = Path(folder, _RECORD)
                file.write_bytes(record)
                return packages.reinstall(file, workspace=project.root, editable=False)
        return packages.PackageReport((), {})

    def finish(
        self, project: Project, early: packages.PackageReport
    ) -> tuple[tuple[str, ...], list[str]]:
        """Install what lives in the workspace. Returns what was installed, and what failed."""
        try:
            late = packages.reinstall(
                project.state / _RECORD, workspace=project.root, editable=True
            )
        except ColabPersistError as error:
            return early.installed, [str(error)]
        failed = early.failed | late.failed
        return (*early.installed, *late.installed), [
            f"Package {name} was not installed again: {cause}" for name, cause in failed.items()
        ]


class _PrivateFinder:
    def __init__(self, folder: Path) -> None:
        self._folder = str(folder)

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self._folder]) if name in _LIBRARIES else None
