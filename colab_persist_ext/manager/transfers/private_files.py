"""What never leaves this computer: all that is in `home`, and the sign-ins outside it."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from colab_persist_ext.errors import InvalidRequestError
from colab_persist_ext.manager.settings import Settings
from colab_persist_ext.providers.sign_in_files import colab_cli_sign_in, default_credentials


class PrivateFiles:
    """Knows them by inode, so that no link and no other spelling of a path gets around it."""

    def __init__(self, settings: Settings) -> None:
        self._home = home = settings.home_path
        paths = [home, *home.glob("*"), colab_cli_sign_in(), default_credentials()]
        if settings.credentials:
            paths.append(Path(settings.credentials).expanduser())
        self._identities = set(map(_identity, paths)) - {None}

    def refuse(self, path: Path) -> None:
        if self._holds(path):
            raise InvalidRequestError(
                f"{path} is a Google sign-in, or part of {self._home}, which holds the sign-in and "
                "the ledger. Those never leave this computer. Name another path."
            )

    def includes(self, root: Path, path: str, is_folder: bool) -> bool:
        """Judge one step of a walk from `root`, which must not enter a private folder."""
        # A folder may be a junction or a mount that leads into the middle of `home`.
        location = os.path.join(root, path)
        return self._holds(Path(location)) if is_folder else _identity(location) in self._identities

    def under(self, root: Path, skip: Callable[[str, bool], bool]) -> Iterator[str]:
        """The top-most private paths in a folder, apart from those that `skip` picks."""
        for location, folders, files in os.walk(root):
            above = "".join(f"{part}/" for part in Path(location).relative_to(root).parts)
            for name, is_folder in [*((n, True) for n in folders), *((n, False) for n in files)]:
                path = above + name
                if not skip(path, is_folder):
                    if not self.includes(root, path, is_folder):
                        continue
                    yield path
                if is_folder:
                    folders.remove(name)

    def _holds(self, path: Path) -> bool:
        real = Path(os.path.realpath(path))
        return not self._identities.isdisjoint(map(_identity, (real, *real.parents)))


def _identity(path: str | Path) -> tuple[int, int | str] | None:
    try:
        info = os.stat(path)
    except OSError:
        return None
    return info.st_dev, info.st_ino or os.path.realpath(path)  # Some network drives number none.
