"""The packages that the user installs, which outlive this runtime."""

import json
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from colab_persist_ext.advice import Advice
from colab_persist_ext.base.drafts import write_atomically
from colab_persist_ext.base.logs import logged
from colab_persist_ext.base.waits import wait_until
from colab_persist_ext.errors import ColabPersistError, KernelStartError
from colab_persist_ext.protocol.layout import Layout
from colab_persist_ext.protocol.records import Setup
from colab_persist_ext.vm.packages import apt, pip, sources
from colab_persist_ext.vm.supervisor.libraries import install_accelerators
from colab_persist_ext.vm.supervisor.projects.image import RuntimeImage
from colab_persist_ext.vm.supervisor.projects.project import Project

_RECORD = "packages.json"
_IMPORT_SECONDS = 60


class Installs:
    def __init__(self, layout: Layout, setup: Setup) -> None:
        self._system = (
            apt.SystemPackages(layout.home / "apt-history.json") if setup.owns_system else None
        )
        self._libraries = layout.libraries
        self._baseline = layout.image_packages
        self._libraries_settled = threading.Event()
        if not self._baseline.exists():
            write_atomically(self._baseline, json.dumps(pip.installed()))
        self.image = RuntimeImage(setup.image, json.loads(self._baseline.read_bytes()))

    def install_libraries(self) -> None:
        try:
            install_accelerators(self._libraries)
        finally:  # Every save waits for this.
            self._libraries_settled.set()

    def wait_for_libraries(self) -> None:
        wait_until(self._libraries_settled.wait, lambda: "pip to install what saves need")

    def check_kernel(self, module: str) -> None:
        """Raise if the user's installs have broken `module`, which has the kernel's class."""
        if pip.installed() == json.loads(self._baseline.read_bytes()):
            return
        command = [sys.executable, "-P", "-c", f"import ipykernel.kernelapp, {module}"]
        with logged(OSError, subprocess.TimeoutExpired):
            tried = subprocess.run(
                command, capture_output=True, errors="replace", timeout=_IMPORT_SECONDS
            )
            if tried.returncode:
                cause = tried.stderr.strip().rpartition("\n")[2] or f"code {tried.returncode}"
                raise KernelStartError(
                    f"No kernel starts with the packages as they now are ({cause}). Scripts, "
                    "fetching and stopping still work: run a script that mends them with pip."
                )

    def record(self, project: Project) -> None:
        baseline = json.loads(self._baseline.read_bytes())
        with logged(ColabPersistError):  # A newer record stays as it is.
            pip.record(baseline, project.state / _RECORD, workspace=project.folder)
        if self._system:
            with logged(OSError):
                self._system.record(project.state / apt.FILE)

    def reinstall_from_store(self, project: Project, snapshot: str) -> pip.PackageReport:
        """Install the packages that need no workspace, while its files are still being restored."""
        reports = [pip.PackageReport((), {})]
        with logged(ColabPersistError), tempfile.TemporaryDirectory() as folder:
            for name in (apt.FILE, _RECORD, sources.FILE):
                if record := project.repository.read_state(snapshot, name):
                    Path(folder, name).write_bytes(record)
            if self._system:  # First, since pip may build against them.
                reports.append(self._system.reinstall(Path(folder, apt.FILE)))
            # uv ignores pip's settings, which on the user's own computer may name a private index.
            reports.append(
                pip.reinstall(
                    Path(folder, _RECORD), project.folder, editable=False, try_uv=bool(self._system)
                )
            )
        failed = {name: cause for report in reports for name, cause in report.failed.items()}
        return pip.PackageReport(tuple(n for report in reports for n in report.installed), failed)

    def finish(
        self, project: Project, early: pip.PackageReport
    ) -> tuple[tuple[str, ...], list[str]]:
        """Install what lives in the workspace. Returns what was installed, and what failed."""
        try:
            late = pip.reinstall(project.state / _RECORD, workspace=project.folder, editable=True)
        except ColabPersistError as error:
            return early.installed, [str(error)]
        failed = early.failed | late.failed
        return (*early.installed, *late.installed), [
            Advice(f"Package {name} was not installed again: {cause}", kind="package_lost")
            for name, cause in failed.items()
        ]
