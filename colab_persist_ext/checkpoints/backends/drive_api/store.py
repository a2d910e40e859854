"""The `Store` protocol over Drive's API."""

from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO

from colab_persist_ext.base.backoff import Backoff
from colab_persist_ext.checkpoints.backends.drive_api.access import DriveAccess
from colab_persist_ext.checkpoints.backends.drive_api.client import Client
from colab_persist_ext.checkpoints.backends.drive_api.failures import FULL, NotFoundError
from colab_persist_ext.checkpoints.backends.drive_api.folder import TOP_FOLDER, File, Folder
from colab_persist_ext.checkpoints.backends.store import MissingObjectError
from colab_persist_ext.errors import InvalidRequestError, StoreError


class DriveApiStore:
    """The key `project/rest` is a file named `rest` in `colab-persist-api/projects/project`.

    Drive allows slashes in names, and one flat folder takes one listing instead of dozens.
    `access` is asked before each request, so a renewed token takes effect in mid-upload.
    """

    def __init__(self, access: Callable[[], DriveAccess], backoff: Backoff | None = None) -> None:
        self._client = Client(access, backoff)
        self._folders: dict[str, Folder] = {}
        self._known: dict[str, File] = {}

    def check(self) -> None:
        """Prove, without writing, that Drive accepts the token and has room."""
        if self.free_space() == 0:
            raise StoreError(FULL)
        # Also list files, since even a token with no access to files can read the quota.
        Folder(self._client, ()).files()

    def list(self, folder: str) -> dict[str, int]:
        project = folder.partition("/")[0]
        # Of files with one name, the largest wins, since a failed write can only be too short.
        files = sorted(self._folder(project).files(), key=_rank)
        found = {f"{project}/{file.name}": file for file in files}
        self._known.update(found)
        return {key: file.size for key, file in found.items() if key.startswith(f"{folder}/")}

    def folders(self) -> set[str]:
        return Folder(self._client, ("projects",)).subfolders()

    def read(self, key: str, offset: int = 0, length: int | None = None) -> bytes:
        folder, name = self._locate(key)
        if known := self._known.get(key):
            with suppress(NotFoundError):
                return folder.read(known, offset, known.size if length is None else length)
        for file in sorted(folder.named(name), key=_rank, reverse=True):
            self._known[key] = file
            with suppress(NotFoundError):
                return folder.read(file, offset, file.size if length is None else length)
        raise MissingObjectError(f"{key} is not in the Drive folder {TOP_FOLDER}.")

    def write(self, key: str, source: BinaryIO) -> None:
        """Returns only when Drive's own size and hash match `source`."""
        folder, name = self._locate(key)
        self._known[key] = folder.add(name, source)

    def delete(self, key: str) -> None:
        folder, name = self._locate(key)
        self._known.pop(key, None)
        for file in folder.named(name):
            folder.delete(file)

    def free_space(self) -> int | None:
        return self._client.free_space()

    def _locate(self, key: str) -> tuple[Folder, str]:
        project, _, name = key.partition("/")
        if not project or not name:
            raise InvalidRequestError(f"{key!r} is not a key. Write it as project/name.")
        return self._folder(project), name

    def _folder(self, project: str) -> Folder:
        return self._folders.setdefault(project, Folder(self._client, ("projects", project)))


def _rank(file: File) -> tuple[int, str]:
    return file.size, file.id
