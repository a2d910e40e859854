"""Files that cells wrote under /content, outside any workspace.

The project's state holds a hard link to each, so saves take them in and they need no more disk.
"""

import filecmp
import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from colab_persist_ext.checkpoints.exclusions import Exclusions
from colab_persist_ext.checkpoints.scan import Scan, scan
from colab_persist_ext.checkpoints.secrecy import SecretSearch
from colab_persist_ext.errors import CheckpointError
from colab_persist_ext.events import format_bytes

_NOT_THE_USERS = (
    *("/colab-persist/", "/colab-persist-*.zip", "/workspaces/", "/huggingface/"),
    *("/dataset-cache/", "/drive", "/drive-not-mounted-*/", "/sample_data/", "/.config/"),
)


class FilesElsewhere:
    def __init__(self, content: Path, mirror: Path) -> None:
        self._content, self._mirror = content, mirror

    def collect(self, exclude: Iterable[str], max_bytes: float) -> None:
        """Bring the links up to date."""
        rules = Exclusions(self._content, (*exclude, *_NOT_THE_USERS))

        def excludes(path: str, is_folder: bool) -> bool:
            return rules.excludes(path, is_folder) or self._leads_to_drive(path)

        found, held = self._scan(self._content, excludes), self._scan(self._mirror)
        if found.size > max_bytes:
            raise CheckpointError(
                f"The files under /content, outside the workspace, hold "
                f"{format_bytes(found.size)}, more than max_workspace_gib. Move them to /tmp, or "
                "list them in /content/.colabignore."
            )
        wanted, present = _identities(found), _identities(held)
        for path in sorted(present, reverse=True):
            if wanted.get(path) != present[path]:
                _remove(self._mirror / path)
        for path in sorted(wanted):
            if wanted[path] != present.get(path):
                with suppress(FileNotFoundError):  # It has gone meanwhile.
                    _link(self._content / path, self._mirror / path)

    def put_back(self, overwrite: bool) -> tuple[tuple[str, ...], list[str]]:
        """After a restore. Returns the top-most names, and the files that found another there."""
        held, in_the_way = self._scan(self._mirror), []
        for path in sorted(_identities(held)):
            source, target = self._mirror / path, self._content / path
            try:
                if overwrite and path in held.files:
                    target.unlink(missing_ok=True)
                _link(source, target)
            except OSError:
                if not (target.is_symlink() or (target.is_file() and filecmp.cmp(source, target))):
                    in_the_way.append(path)
        return tuple(sorted({path.partition("/")[0] for path in _identities(held)})), in_the_way

    def _leads_to_drive(self, path: str) -> bool:
        if "/" in path:
            return False
        location = self._content / path
        if location.is_symlink():
            return os.readlink(location) == str(self._content / "drive")
        return os.path.ismount(location)

    @staticmethod
    def _scan(root: Path, excludes: Callable[[str, bool], bool] = lambda *_: False) -> Scan:
        return scan(root, SecretSearch(()), excludes)


def _identities(found: Scan) -> dict[str, object]:
    """What tells whether the mirror has the same thing at a path."""
    files: dict[str, object] = {path: stamp[4] for path, stamp in found.files.items()}
    return files | {path: (entry.kind, entry.target) for path, entry in found.others.items()}


def _link(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_symlink():
        target.symlink_to(os.readlink(source))
    elif source.is_dir():
        target.mkdir(exist_ok=True)
    else:
        target.hardlink_to(source)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()
