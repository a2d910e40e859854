"""A folder of immutable files, on a service where names repeat and listings lag."""

import hashlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO

from colab_persist_ext.checkpoints.backends.drive_api.client import FILES, Client
from colab_persist_ext.checkpoints.backends.drive_api.failures import NotFoundError, TransientError
from colab_persist_ext.checkpoints.backends.drive_api.uploads import FIELDS, upload
from colab_persist_ext.errors import StoreError

# Not the mount's `colab-persist`: this API cannot see that folder, and would make a second one.
TOP_FOLDER = "colab-persist-api"
_FOLDER_TYPE = "application/vnd.google-apps.folder"


@dataclass(frozen=True)
class File:
    id: str
    name: str
    size: int
    sha256: str | None
    md5: str | None

    @classmethod
    def parse(cls, resource: dict[str, Any]) -> "File":
        hashes = resource.get("sha256Checksum"), resource.get("md5Checksum")
        return cls(resource["id"], resource["name"], int(resource.get("size", 0)), *hashes)

    def holds(self, source: BinaryIO) -> bool:
        """Whether Drive's size and hash match `source`. Where Drive has no SHA-256, MD5 is used."""
        if source.seek(0, os.SEEK_END) != self.size:
            return False
        source.seek(0)
        digest = hashlib.sha256() if self.sha256 else hashlib.md5(usedforsecurity=False)
        while block := source.read(1024**2):
            digest.update(block)
        return digest.hexdigest() == (self.sha256 or self.md5)


class Folder:
    """The folder at `path` below the top folder.

    Racing clients can make several folders of one name, its twins, so reads cover them all. A write
    returns only once listings show it, so that the next reader finds it too.
    """

    def __init__(self, client: Client, path: Sequence[str]) -> None:
        self._client = client
        self._path = (TOP_FOLDER, *path)
        self._home: str | None = None
        self._twins: list[str] = []
        self._mutex = threading.Lock()

    def files(self) -> list[File]:
        self._twins = self._resolve(create=False)
        return self._children(self._twins)

    def subfolders(self) -> set[str]:
        return {found.name for found in self._children(self._resolve(create=False), folders=True)}

    def named(self, name: str) -> list[File]:
        with suppress(NotFoundError):
            if found := self._children(self._twins, name):
                return found
        self._twins = self._resolve(create=False)
        return self._children(self._twins, name)

    def add(
        self, name: str, source: BinaryIO, advance: Callable[[int], None] = lambda count: None
    ) -> File:
        try:
            return self._add(name, source, advance)
        except NotFoundError:
            self._home = None  # Someone removed the folder on Drive's website.
            return self._add(name, source, advance)

    def read(self, file: File, offset: int, length: int) -> bytes:
        length = min(length, file.size - offset)
        if length <= 0:
            return b""

        def attempt() -> bytes:
            headers = {"Range": f"bytes={offset}-{offset + length - 1}"}
            reply = self._client.send("GET", f"{FILES}/{file.id}?alt=media", headers=headers)
            start = 0 if reply.status_code == 206 else offset
            content = reply.content[start : start + length]
            if reply.status_code == 416 or len(content) != length:
                raise TransientError(f"Drive sent only part of {file.name}. Try again later.")
            return content

        return self._client.retry(attempt)

    def delete(self, file: File) -> None:
        with suppress(NotFoundError):
            self._client.request("DELETE", f"{FILES}/{file.id}")

    def _add(self, name: str, source: BinaryIO, advance: Callable[[int], None]) -> File:
        with self._mutex:
            home = self._home = self._home or self._resolve(create=True)[0]
        metadata = {"id": self._new_id(), "name": name, "parents": [home]}
        resource = upload(self._client, metadata, source, source.seek(0, os.SEEK_END), advance)
        file = File.parse(resource)
        if resource.get("trashed"):
            self.delete(file)
            raise NotFoundError(f"{'/'.join(self._path)} is in Drive's bin. Restore it there.")
        if not file.holds(source):
            self.delete(file)
            raise StoreError(
                f"Drive's size and hash of {name} do not match what was sent, so its copy was "
                "removed. Try again."
            )
        self._wait_until_listed(home, name, file.id)
        return file

    def _resolve(self, *, create: bool) -> list[str]:
        parents = ["root"]
        for name in self._path:
            found = sorted(twin.id for twin in self._children(parents, name, folders=True))
            parents = found or ([self._create_folder(parents[0], name)] if create else [])
        return parents

    def _create_folder(self, parent: str, name: str) -> str:
        folder_id = self._new_id()
        metadata = {"id": folder_id, "name": name, "parents": [parent], "mimeType": _FOLDER_TYPE}
        self._client.request("POST", FILES, json=metadata)
        self._wait_until_listed(parent, name, folder_id, folders=True)
        return folder_id

    def _new_id(self) -> str:
        return str(self._client.get(f"{FILES}/generateIds", count=1)["ids"][0])

    def _wait_until_listed(
        self, parent: str, name: str, file_id: str, *, folders: bool = False
    ) -> None:
        def look() -> bool:
            return any(f.id == file_id for f in self._children([parent], name, folders=folders))

        if not self._client.poll(look):
            raise StoreError(f"Drive took {name} but does not list it yet. Try again later.")

    def _children(
        self, parents: list[str], name: str | None = None, *, folders: bool = False
    ) -> list[File]:
        terms = f"trashed = false and mimeType {'=' if folders else '!='} '{_FOLDER_TYPE}'"
        if name is not None:
            terms += " and name = '{}'".format(name.replace("\\", "\\\\").replace("'", "\\'"))
        found = [
            f for parent in parents for f in self._search(f"'{parent}' in parents and {terms}")
        ]
        # Keys differ by case, and Drive does not promise that its comparison does.
        return [file for file in found if name in (None, file.name)]

    def _search(self, query: str) -> Iterator[File]:
        fields, token = f"nextPageToken,files({FIELDS})", None
        while True:
            page = self._client.get(FILES, q=query, fields=fields, pageSize=1000, pageToken=token)
            yield from map(File.parse, page.get("files", ()))
            if not (token := page.get("nextPageToken")):
                return
