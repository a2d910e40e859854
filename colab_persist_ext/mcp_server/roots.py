"""The local folders that an agent may read and write."""

from collections.abc import Sequence
from pathlib import Path

from colab_persist_ext.errors import InvalidRequestError
from colab_persist_ext.manager.results import Caller


class Roots:
    def __init__(self, folders: Sequence[Path], home: Path) -> None:
        self.folders = [Path(folder).expanduser().resolve() for folder in folders or [Path.cwd()]]
        self._home = home.resolve()
        for folder in self.folders:
            if not folder.is_dir():
                raise InvalidRequestError(f"{folder} is not a folder. Give --root one that exists.")

    @property
    def caller(self) -> Caller:
        """Who the manager's calls come from. It makes downloads land in the first root."""
        return Caller(self.folders[0])

    def resolve(self, path: str) -> Path:
        """Where `path` really leads, links followed. A relative one starts at the first root."""
        try:
            real = (self.folders[0] / Path(path).expanduser()).resolve()
        except (OSError, RuntimeError, ValueError) as error:
            raise InvalidRequestError(f"Cannot use the path {path!r}: {error}.") from None
        holders = [folder for folder in self.folders if real.is_relative_to(folder)]
        if not holders:
            raise InvalidRequestError(
                f"{path!r} leads outside the allowed roots ({', '.join(map(str, self.folders))}). "
                "Use a path inside one, or ask the person to serve with another --root."
            )
        opened_on_purpose = any(folder.is_relative_to(self._home) for folder in holders)
        if real.is_relative_to(self._home) and not opened_on_purpose:
            raise self._private(path)
        return real

    def resolve_tree(self, path: str) -> Path:
        """Like `resolve`, but also refuses a folder that has our own `home` somewhere inside it."""
        real = self.resolve(path)
        if self._home.is_relative_to(real):
            raise self._private(path)
        return real

    def _private(self, path: str) -> InvalidRequestError:
        return InvalidRequestError(
            f"{path!r} reaches into {self._home}, which holds the sign-in and the ledger. Name a "
            "path beside it."
        )
