"""What never leaves this computer: all that is in `home`, and the sign-ins outside it."""

import os
from pathlib import Path

from colab_persist_ext.errors import InvalidRequestError
from colab_persist_ext.manager.settings import Settings
from colab_persist_ext.providers.sign_in_files import colab_cli_sign_in, default_credentials


class PrivateFiles:
    """Credentials and the like. They are known by inode, so no link or other path hides one.

    It knows their paths too, since a sign-in that is renewed during a walk is a new file.
    """

    def __init__(self, settings: Settings) -> None:
        self._home = home = settings.home_path
        paths = [home, *home.glob("*"), colab_cli_sign_in(), default_credentials()]
        if settings.credentials:
            paths.append(Path(settings.credentials).expanduser())
        self._identities = set(map(_identity, paths)) - {None}
        self._paths = set(map(os.path.realpath, paths))

    def refuse(self, path: Path) -> None:
        if self._holds(path):
            raise InvalidRequestError(
                f"{path} is a Google sign-in, or part of {self._home}, which holds the sign-in and "
                "the ledger. Those never leave this computer. Name another path."
            )

    def includes(self, root: Path, path: str, is_folder: bool) -> bool:
        """Judge one step of a walk from `root`, which must not enter a private folder."""
        location = os.path.normpath(os.path.join(root, path))
        if is_folder:  # It may be a junction or a mount that leads into the middle of `home`.
            return self._holds(Path(location))
        return location in self._paths or _identity(location) in self._identities

    def _holds(self, path: Path) -> bool:
        real = Path(os.path.realpath(path))
        return not self._identities.isdisjoint(map(_identity, (real, *real.parents)))


def _identity(path: str | Path) -> tuple[int, int | str] | None:
    try:
        info = os.stat(path)
    except OSError:
        return None
    return info.st_dev, info.st_ino or os.path.realpath(path)  # Some network drives have no inodes.
