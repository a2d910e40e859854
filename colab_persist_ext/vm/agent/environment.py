"""The working directory, environment and importable modules that a project's cells see."""

import importlib
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from colab_persist_ext.base.logs import logged
from colab_persist_ext.protocol.layout import Layout
from colab_persist_ext.protocol.records import WorkspaceView
from colab_persist_ext.vm.agent.reloading import reload_modules


class KernelEnvironment:
    def __init__(self, layout: Layout, project: str, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._layout, self._project = layout, project
        self._drive = layout.drive
        self._directory = self._workspace
        self._generation: str | None = None
        self._uploads: str | None = None
        self.given: set[str] = {"COLAB_RUN_ID"}  # The environment variables that we set.

    @property
    def _workspace(self) -> Path:
        return self._layout.folder(self._project)

    def enter(self, view: WorkspaceView, starts_over: bool = False) -> None:
        """Catch up with restores and uploads."""
        restored = view.generation != self._generation
        if restored or starts_over:
            os.chdir(self._workspace)  # A restore puts a new folder in the old one's place.
            self._directory = self._workspace
            self.give(view.environment)
        if restored or view.uploads != self._uploads:
            self._generation, self._uploads = view.generation, view.uploads
            for folder in (self._workspace / "src", self._workspace):
                if folder.is_dir() and str(folder) not in sys.path:
                    sys.path.insert(0, str(folder))
            importlib.invalidate_caches()
            reload_modules(
                self._workspace, lambda file: restored or file in view.changed, self._namespace
            )

    def give(self, variables: Mapping[str, str]) -> None:
        os.environ.update(variables)
        self.given.update(variables)

    def note_directory(self) -> None:
        with logged(OSError):  # The working directory may be on a mount that has gone.
            self._directory = Path.cwd()

    def return_to_drive(self) -> str | None:
        """Re-enter a working directory on Drive after a remount, or return a warning."""
        if not self._directory.is_relative_to(self._drive):
            return None
        importlib.invalidate_caches()
        try:
            os.chdir(self._directory)
        except OSError as error:
            os.chdir(self._workspace)
            return f"Cannot return to {self._directory} ({error.strerror}). Using the workspace."
        return None
