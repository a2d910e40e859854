"""Shards in a bucket, under `datasets/NAME`, each named by its hash.

A cell never gets the bucket's keys. It reads through the supervisor, on a loopback port.
"""

import http.client
import io
import json
import re
from collections.abc import Collection, Iterator
from contextlib import closing
from http import HTTPStatus
from pathlib import Path

from colab_persist_ext.advice import remedy
from colab_persist_ext.checkpoints import Store
from colab_persist_ext.datasets.batch import Advance
from colab_persist_ext.datasets.hashing import hash_shard
from colab_persist_ext.datasets.manifest import Shard
from colab_persist_ext.datasets.sources import SourceAwayError, mismatch
from colab_persist_ext.errors import DatasetError

RANGE_BYTES = 16 << 20
KEY = r"datasets/[\w-]+/[0-9a-f]{64}"
_ANSWER_SECONDS = 300  # Longer than the supervisor keeps trying.


class BucketSource:
    def __init__(self, name: str, address_file: Path) -> None:
        self._name, self._address_file = name, address_file

    def read(self, shard: Shard, offset: int) -> Iterator[bytes]:
        for start in range(offset, shard.size, RANGE_BYTES):
            status, body = self._get(f"/{_folder(self._name)}/{shard.sha256}/{start}")
            if status == HTTPStatus.OK:
                yield body
            elif status == HTTPStatus.NOT_FOUND:
                raise DatasetError(
                    f"Shard {shard.path!r} is not in bucket:{self._name}.",
                    remedy("Send it with {}.", "upload_dataset"),
                )
            elif status == HTTPStatus.BAD_GATEWAY:
                raise DatasetError(f"Cannot read shard {shard.path!r}.", body.decode())
            else:
                raise SourceAwayError(body.decode())

    def _get(self, path: str) -> tuple[int, bytes]:
        try:
            address = json.loads(self._address_file.read_bytes())  # A new supervisor has another.
            with closing(
                http.client.HTTPConnection("127.0.0.1", address["port"], _ANSWER_SECONDS)
            ) as connection:
                connection.request("GET", path, headers={"Authorization": address["token"]})
                reply = connection.getresponse()
                return reply.status, reply.read()
        except (OSError, http.client.HTTPException):
            raise SourceAwayError("The runtime's supervisor does not answer. Try again.") from None


class BucketShelf:
    place = "in the bucket"

    def __init__(self, name: str, store: Store) -> None:
        self._folder, self._store = _folder(name), store

    def holds(self, shards: Collection[Shard]) -> set[str]:
        sizes = self._store.list(self._folder)
        return {shard.sha256 for shard in shards if sizes.get(self._key(shard)) == shard.size}

    def require_room(self, size: int) -> None:
        """A bucket does not tell."""

    def add(self, shard: Shard, root: Path, advance: Advance) -> None:
        with _CountedFile(root / shard.path, advance) as source:
            self._store.write(self._key(shard), source)
        if hash_shard(root, shard.path, lambda _: None) != shard:
            self._store.delete(self._key(shard))
            raise mismatch(shard, "it changed during the upload")

    def _key(self, shard: Shard) -> str:
        return f"{self._folder}/{shard.sha256}"


class _CountedFile(io.BufferedReader):
    """Reports each byte when it is first read, since an upload may begin again."""

    def __init__(self, path: Path, advance: Advance) -> None:
        super().__init__(io.FileIO(path))
        self._advance, self._counted = advance, 0

    def read(self, size: int | None = -1, /) -> bytes:
        data, before = super().read(size), self._counted
        self._counted = max(before, self.tell())
        self._advance(self._counted - before)
        return data


def _folder(name: str) -> str:
    """Two names may share a folder, which is harmless among hashes."""
    return "datasets/" + re.sub(r"[^\w-]", "_", name, flags=re.ASCII)
