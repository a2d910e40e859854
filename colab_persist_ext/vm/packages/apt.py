"""Records what apt installed on top of the image, and installs it on the next runtime."""

import json
import os
import re
import shlex
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from colab_persist_ext.base.drafts import write_atomically
from colab_persist_ext.base.logs import logged
from colab_persist_ext.vm.packages.pip import PackageReport, install_what_can_be, run_installer

FILE = "system-packages.json"
_CHANGE = re.compile(r"(?m)^(Install|Remove|Purge): (.+)")
_PACKAGE = re.compile(r"([a-z0-9][a-z0-9+.-]*)(?::\w+)? \(([^)]*)\)")


class SystemPackages:
    """Reads what apt's history has gained since the runtime began. `mark` stores that offset."""

    def __init__(self, mark: Path) -> None:
        if not mark.exists():
            history = _history_file()
            size = history.stat().st_size if history.is_file() else 0
            write_atomically(mark, json.dumps([str(history), size]))
        path, self._start = json.loads(mark.read_bytes())
        self._history = Path(path)

    def record(self, file: Path) -> None:
        before = _read(file)
        if (names := sorted(self._applied_to(before))) != before:
            write_atomically(file, json.dumps(names))

    def reinstall(self, file: Path) -> PackageReport:
        if not (wanted := sorted(set(_read(file)) - self._applied_to([]))):
            return PackageReport((), {})
        _apt("update")  # If it fails, so will the install, with the better message.
        failed = install_what_can_be(
            dict(zip(wanted, wanted, strict=True)), lambda names: _apt("install", "--", *names)
        )
        return PackageReport(tuple(name for name in wanted if name not in failed), failed)

    def _applied_to(self, names: Iterable[str]) -> set[str]:
        """`names`, after the installs and removals that were made on this runtime."""
        present, history = set(names), ""
        with suppress(FileNotFoundError), self._history.open(errors="replace") as file:
            file.seek(self._start)
            history = file.read()
        for action, listed in _CHANGE.findall(history):
            for name, details in _PACKAGE.findall(listed):
                if action != "Install":
                    present.discard(name)
                elif "automatic" not in details:
                    present.add(name)
        return present


def _history_file() -> Path:
    with logged(OSError, IndexError, subprocess.SubprocessError):
        answer = subprocess.check_output(
            ["apt-config", "shell", "F", "Dir::Log::History/f"], text=True, timeout=10
        )
        return Path(shlex.split(answer)[0].removeprefix("F="))
    return Path(os.devnull)


def _apt(*arguments: str) -> str | None:
    environment = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
    return run_installer("apt-get", ["apt-get", "-qq", "-y", *arguments], env=environment)


def _read(file: Path) -> list[str]:
    return list(json.loads(file.read_bytes())) if file.exists() else []
