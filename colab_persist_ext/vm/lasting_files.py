"""Which of this runtime's files the next one will have too."""

import functools
import sys
from collections.abc import Iterable
from pathlib import Path

from colab_persist_ext.base.logs import logged
from colab_persist_ext.checkpoints.saving.exclusions import Exclusions
from colab_persist_ext.errors import ColabPersistError
from colab_persist_ext.protocol.layout import Layout

_IMAGE = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc", "/opt", "/proc", "/sys")
_CACHES = ("huggingface", "dataset-cache")


class LastingFiles:
    def __init__(self, layout: Layout, project: str, exclude: Iterable[str]) -> None:
        self._content, self._drive = layout.content, layout.drive
        self._workspace = layout.folder(project)
        self._rules = functools.cache(lambda root: Exclusions(root, exclude))

    def __call__(self, path: Path) -> bool:
        """Whether `path` is in a checkpoint, on Drive, or part of the image and its packages."""
        if path.is_relative_to(self._drive) or path.is_relative_to(self._drive.resolve()):
            return True
        if any(path.is_relative_to(self._content / cache) for cache in _CACHES):
            return False
        for root in (self._workspace, self._content):
            if path.is_relative_to(root):
                return not self._is_excluded(root, path)
        software = (*_IMAGE, sys.prefix, sys.base_prefix)
        return "site-packages" in path.parts or any(map(path.is_relative_to, software))

    def _is_excluded(self, root: Path, path: Path) -> bool:
        inner = path.relative_to(root)
        with logged(ColabPersistError):  # The save itself reports rules that cannot be read.
            excludes = self._rules(root).excludes
            folders = (folder.as_posix() for folder in inner.parents[:-1])
            is_in_excluded = any(excludes(folder, True) for folder in folders)
            return is_in_excluded or (path != root and excludes(inner.as_posix(), path.is_dir()))
        return False
