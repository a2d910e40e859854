"""Shards kept through Drive's API, in `colab-persist-api/datasets/NAME`.

Each is named by its hash, so a new version of a dataset never replaces a shard of an old one.
"""

import os
from collections.abc import Callable, Collection, Iterator
from functools import cache, partial
from pathlib import Path

from colab_persist_ext.advice import remedy
from colab_persist_ext.checkpoints.backends.drive_api import AccessLapsedError, DriveAccess
from colab_persist_ext.checkpoints.backends.drive_api.client import Client
from colab_persist_ext.checkpoints.backends.drive_api.failures import TransientError
from colab_persist_ext.checkpoints.backends.drive_api.folder import File, Folder
from colab_persist_ext.datasets.batch import Advance
from colab_persist_ext.datasets.manifest import Shard
from colab_persist_ext.datasets.sources import SourceAwayError, mismatch
from colab_persist_ext.errors import DatasetError, StoreError
from colab_persist_ext.events import format_bytes

_RANGE_BYTES = 32 * 1024**2


class DriveSource:
    def __init__(self, name: str, access_file: Path) -> None:
        self._name = name
        self._access_file = access_file

    def read(self, shard: Shard, offset: int) -> Iterator[bytes]:
        folder = _reading_folder(self._name, self._access_file, os.getpid())
        try:
            file = next((f for f in folder.named(shard.sha256) if _matches(f, shard)), None)
            if file is None:
                raise DatasetError(
                    f"Shard {shard.path!r} is not in drive-api:{self._name}, where the API sees "
                    "only what it has uploaded.",
                    remedy("Send it with {}.", "upload_dataset"),
                )
            for start in range(offset, shard.size, _RANGE_BYTES):
                yield folder.read(file, start, _RANGE_BYTES)
        except AccessLapsedError as lapse:
            raise SourceAwayError(f"{lapse.cause}. Any client's next call renews it.") from None
        except TransientError as error:
            raise SourceAwayError(str(error)) from None
        except StoreError as error:
            raise DatasetError(f"Cannot read shard {shard.path!r}.", error) from None


@cache
def _reading_folder(name: str, access_file: Path, process: int) -> Folder:
    """The dataset's folder, cached by `process` so that a fork gets connections of its own."""
    return Folder(Client(partial(DriveAccess.read, access_file)), ("datasets", name))


class DriveShelf:
    place = "on Drive"

    def __init__(self, name: str, access: Callable[[], DriveAccess]) -> None:
        self._client = Client(access)
        self._folder = Folder(self._client, ("datasets", name))

    def holds(self, shards: Collection[Shard]) -> set[str]:
        by_hash = {shard.sha256: shard for shard in shards}
        files = self._folder.files()
        return {f.name for f in files if f.name in by_hash and _matches(f, by_hash[f.name])}

    def require_room(self, size: int) -> None:
        if (free := self._client.free_space()) is not None and size > free:
            raise StoreError(
                f"The shards need {format_bytes(size)}, and Drive has {format_bytes(free)} free. "
                "Free some space there (empty the bin too), then try again."
            )

    def add(self, shard: Shard, root: Path, advance: Advance) -> None:
        with (root / shard.path).open("rb") as source:
            file = self._folder.add(shard.sha256, source, advance)
        if not _matches(file, shard):
            self._folder.delete(file)
            raise mismatch(shard, "it changed during the upload")


def _matches(file: File, shard: Shard) -> bool:
    return file.size == shard.size and file.sha256 in (None, shard.sha256)
