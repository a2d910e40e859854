"""Which of a runtime's files another file system can hold."""

import os
import re
import shutil
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from colab_persist_ext.base.logs import logged
from colab_persist_ext.checkpoints.format.tree import display_name

NOT_ON_WINDOWS = re.compile(
    r'[\\:*?"<>|\x00-\x1f]|[. ](?:/|\Z)'
    r"|(?:^|/)(?:CON|CONIN\$|CONOUT\$|PRN|AUX|NUL|(?:COM|LPT)[\d¹²³]) *(?:[./]|\Z)",
    re.IGNORECASE,
)
_NOT_UNICODE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class FileSystem:
    """What a file system can hold. The defaults describe a runtime's, which holds anything."""

    windows_names: bool = False
    unicode_names: bool = False
    folds_case: bool = False
    folds_accents: bool = False
    has_links: bool = True

    @classmethod
    def at(cls, path: Path) -> Self:
        """Probe the file system at `path`, since one computer can have disks of every kind."""
        folder = next((above for above in (path, *path.parents) if os.path.isdir(above)), path)
        trial = folder / f".{os.urandom(4).hex()}.partial"
        is_windows = os.name == "nt"
        if not _works(trial.mkdir):  # The restore or download will report why it cannot write.
            return cls(windows_names=is_windows)
        try:
            _works((trial / "a").touch)
            _works((trial / "\u00e9").touch)
            _works(lambda: (trial / "link").symlink_to("a"))
            return cls(
                windows_names=is_windows or not _works((trial / "?").touch),
                unicode_names=is_windows or not _works((trial / "\udcff").touch),
                folds_case=os.path.exists(trial / "A"),
                folds_accents=os.path.exists(trial / "e\u0301"),
                has_links=os.path.islink(trial / "link"),
            )
        finally:
            shutil.rmtree(trial, ignore_errors=True)

    def allows(self, name: str) -> bool:
        return not (
            (self.windows_names and NOT_ON_WINDOWS.search(name))
            or (self.unicode_names and _NOT_UNICODE.search(name))
        )

    def misfits(
        self, root: Path, paths: Iterable[str], links: Collection[str] = ()
    ) -> dict[str, str]:
        """The top-most of `paths`, and of their folders, that cannot go into `root`, with why."""
        children: defaultdict[str, set[str]] = defaultdict(set)
        for path in paths:
            while path:
                path, _, name = path.rpartition("/")
                children[path].add(name)
        found: dict[str, str] = {}
        pending = [""]
        while pending:
            folder, taken = pending.pop(), dict[str, str]()
            for name in self._existing_first(root / folder, children[folder]):
                path = f"{folder}/{name}" if folder else name
                if not self.allows(name):
                    found[path] = "a name that it does not allow"
                elif path in links and not self.has_links:
                    found[path] = "a link"
                elif (twin := taken.setdefault(self._fold(name), name)) != name:
                    found[path] = f"the same name as {twin}"
                elif path in children:
                    pending.append(path)
        return dict(sorted(found.items()))

    def _existing_first(self, folder: Path, names: set[str]) -> list[str]:
        """Sort `names` so that of two that collide on this disk, the one already there wins."""
        present: set[str] = set()
        if len(set(map(self._fold, names))) < len(names):
            with logged(OSError):
                present = set(os.listdir(folder))
        return sorted(names, key=lambda name: (name not in present, name))

    def _fold(self, name: str) -> str:
        name = unicodedata.normalize("NFD", name) if self.folds_accents else name
        return name.casefold() if self.folds_case else name


def is_within(path: str, tops: Collection[str]) -> bool:
    while path and path not in tops:
        path = path.rpartition("/")[0]
    return bool(path)


def describe_misfits(misfits: dict[str, str], most: int = 20) -> str:
    named = [display_name(f"{path} ({why})") for path, why in misfits.items()]
    rest = f" and {len(named) - most:,} more" if len(named) > most else ""
    return f"Left out, since this disk cannot hold them: {', '.join(named[:most])}{rest}."


def _works(action: Callable[[], object]) -> bool:
    try:
        action()
    except (OSError, UnicodeError):
        return False
    return True
