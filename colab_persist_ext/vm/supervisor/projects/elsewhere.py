"""Files that cells wrote under /content, outside any workspace.

The project's state holds a hard link to each, so saves take them in and they need no more disk.
"""

import filecmp
import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from colab_persist_ext.base.locks import Lock, Rank
from colab_persist_ext.checkpoints.saving.exclusions import Exclusions
from colab_persist_ext.checkpoints.saving.ignore_rules import Rules, parse_patterns
from colab_persist_ext.checkpoints.saving.scan import Scan, scan
from colab_persist_ext.checkpoints.saving.secrecy import SecretSearch
from colab_persist_ext.errors import CheckpointError
from colab_persist_ext.events import format_bytes

_NOT_THE_USERS = (
    *("/colab-persist/", "/colab-persist-*.pyz", "/colab-persist-*.zip"),
    *("/workspaces/", "/huggingface/"),
    *("/dataset-cache/", "/drive", "/drive-not-mounted-*/", "/sample_data/", "/.config/"),
)
# All projects see the same /content, so whoever reads or moves its files holds this.
content_lock = Lock(Rank.CONTENT, purpose="another project's files under /content")


def users_entries(content: Path) -> list[Path]:
    """What lies directly in /content, and is neither ours nor Colab's."""
    rules = Rules(parse_patterns(_NOT_THE_USERS))
    return [
        path
        for path in content.iterdir()
        if not (_leads_to_drive(path) or rules.verdict(path.name, path.is_dir()))
    ]


class FilesElsewhere:
    def __init__(self, content: Path, mirror: Path) -> None:
        self._content, self._mirror = content, mirror

    def collect(self, exclude: Iterable[str], max_bytes: float) -> tuple[str, ...]:
        """Bring the links up to date. Returns what the user's rules left out."""
        rules = Exclusions(self._content, exclude)
        tops = {path.name for path in users_entries(self._content)}

        def excludes(path: str, is_folder: bool) -> bool:
            return path.partition("/")[0] not in tops or rules.excludes(path, is_folder)

        found, held = self._scan(self._content, excludes), self._scan(self._mirror)
        if found.size > max_bytes:
            raise CheckpointError(
                f"The files under /content hold "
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
        return tuple(sorted(path for path in found.left_out if path.partition("/")[0] in tops))

    def put_back(self, overwrite: bool) -> tuple[tuple[str, ...], list[str]]:
        """Link restored files into /content. Returns its new names, and the paths already taken."""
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

    @staticmethod
    def _scan(root: Path, excludes: Callable[[str, bool], bool] = lambda *_: False) -> Scan:
        return scan(root, SecretSearch(()), excludes)


def _leads_to_drive(path: Path) -> bool:
    if path.is_symlink():
        return os.readlink(path) == str(path.parent / "drive")
    return path.name == "drive" or os.path.ismount(path)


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
