"""Notices what pip has done under this kernel, which keeps the modules that it has loaded."""

import importlib
import os
import site
import sys
from collections.abc import Iterable, Iterator
from importlib.metadata import PathDistribution
from pathlib import Path

import psutil

from colab_persist_ext.advice import Advice, remedy
from colab_persist_ext.base.logs import logged
from colab_persist_ext.protocol.layout import Layout
from colab_persist_ext.vm.packages import sources
from colab_persist_ext.vm.packages.pip import metadata_paths, normalise, site_folders

_CLOCK_SLACK_SECONDS = 2  # A process's start is known only roughly.


def kernel_predates_an_install(layout: Layout) -> bool:
    """Whether pip has changed a loaded module or added a `.pth` file since this kernel started."""
    started_at = psutil.Process().create_time() - _CLOCK_SLACK_SECONDS
    since = max([started_at, *_times([layout.image_packages]).values()])
    recent = (path for path, time in _times(metadata_paths()).items() if time > since)
    importlib.invalidate_caches()
    return any(map(_needs_new_kernel, recent))


class InstallWatch:
    """Call `look` before and after anything that may install. It is cheap if nothing has."""

    def __init__(self, layout: Layout, project: str) -> None:
        self._layout, self._project = layout, project
        self._options: list[str] = []  # The index options of the latest pip command.
        self._folders = [Path(folder) for folder in site_folders()]
        self._folder_times = _times(self._folders)
        self._packages = _times(metadata_paths())
        self._path_files = self._find_path_files()
        self._loaded = sys.modules.copy()
        self._replaced: set[str] = set()

    def notice(self, text: str) -> None:
        """Note the pip options in a cell or a command that is about to run."""
        if "pip" in text:
            self._options = sources.options_in(
                text, self._layout.folder(self._project), self._layout.content
            )

    def look(self) -> None:
        if (times := _times(self._folders)) != self._folder_times:
            self._folder_times, before = times, self._packages
            self._packages = _times(metadata_paths())
            for path, _ in self._packages.items() - before.items():
                # pip may be halfway through this package.
                with logged(OSError, ValueError, TypeError, KeyError):
                    package = PathDistribution(path)
                    self._replaced.update(self._outdated_by(package))
                    file = self._layout.state(self._project) / sources.FILE
                    sources.remember(file, [normalise(package.name)], self._options)
            self._follow_new_path_files()
            importlib.invalidate_caches()
        if len(self._loaded) != len(sys.modules):
            self._loaded = sys.modules.copy()

    def take_warnings(self) -> tuple[str, ...]:
        self.look()
        self._options = []
        names, self._replaced = ", ".join(sorted(self._replaced)), set()
        text = Advice(
            f"An install replaced {names}, but this kernel goes on with what it had loaded.",
            remedy(
                "{} loads the new version, and keeps your variables.",
                "restart",
                project=self._project,
            ),
            kind="module_replaced",
        )
        return (text,) if names else ()

    def _outdated_by(self, package: PathDistribution) -> Iterator[str]:
        for file in package.files or ():
            if file.suffix in (".py", ".so"):
                name = ".".join([*file.parts[:-1], file.name.partition(".")[0]])
                name = name.removesuffix(".__init__")
                # A module imported since the last look may be the old or the new one. Its version
                # tells which.
                version = getattr(sys.modules.get(name), "__dict__", {}).get("__version__")
                is_other = name == package.name and version not in (None, package.version)
                if name in self._loaded or is_other:
                    yield name.partition(".")[0]

    def _follow_new_path_files(self) -> None:
        """Apply new `.pth` files, as of editable installs. Python reads them only as it starts."""
        known, self._path_files = self._path_files, self._find_path_files()
        for file in self._path_files - known:
            site.addpackage(str(file.parent), file.name, None)

    def _find_path_files(self) -> set[Path]:
        return {file for folder in self._folders for file in folder.glob("*.pth")}


def _times(paths: Iterable[Path]) -> dict[Path, float]:
    times = {}
    for path in paths:
        with logged(OSError):
            times[path] = os.stat(path).st_mtime
    return times


def _needs_new_kernel(metadata: Path) -> bool:
    with logged(OSError, ValueError, TypeError):
        if files := PathDistribution(metadata).files:
            return any(
                f.suffix == ".pth" or f.parts[0].partition(".")[0] in sys.modules for f in files
            )
    return True
