"""Shards kept through Drive's API, in `colab-persist-api/datasets/NAME`.

Each is named by its hash, so a new version of a dataset never replaces a shard of an old one.
"""

import os
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

from colab_persist_ext.advice import remedy
from colab_persist_ext.checkpoints.backends.drive_api import AccessLapsedError, DriveAccess
from colab_persist_ext.checkpoints.backends.drive_api.client import Client
from colab_persist_ext.checkpoints.backends.drive_api.failures import TransientError
from colab_persist_ext.checkpoints.backends.drive_api.folder import File, Folder
from colab_persist_ext.datasets.batch import Advance, run_batch
from colab_persist_ext.datasets.hashing import hash_shard
from colab_persist_ext.datasets.manifest import Shard
from colab_persist_ext.datasets.sources import SourceAwayError, mismatch
from colab_persist_ext.errors import DatasetError, StoreError
from colab_persist_ext.events import Listener, Progress, Receipt, format_bytes, format_count

_RANGE_BYTES = 32 * 1024**2
_THREADS = 4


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


def send_missing(
    shards: list[Shard],
    root: Path,
    name: str,
    access: Callable[[], DriveAccess],
    listener: Listener,
) -> None:
    client = Client(access)
    folder = Folder(client, ("datasets", name))
    by_hash = {shard.sha256: shard for shard in shards}
    there = {f.name for f in folder.files() if f.name in by_hash and _matches(f, by_hash[f.name])}
    missing = [shard for sha256, shard in by_hash.items() if sha256 not in there]
    total = sum(shard.size for shard in missing)
    if (free := client.free_space()) is not None and total > free:
        raise StoreError(
            f"The shards need {format_bytes(total)}, and Drive has {format_bytes(free)} free. "
            "Free some space there (empty the bin too), then try again."
        )

    def verify(shard: Shard, advance: Advance) -> None:
        if hash_shard(root, shard.path, advance) != shard:
            raise mismatch(shard, f"the file in {root} has another size or hash")

    def send(shard: Shard, advance: Advance) -> None:
        with (root / shard.path).open("rb") as source:
            file = folder.add(shard.sha256, source, advance)
        if not _matches(file, shard):
            folder.delete(file)
            raise mismatch(shard, "it changed during the upload")

    counts = (0, len(missing), 0, total)
    run_batch(verify, missing, Progress("verify", f"Checking {name}", *counts), listener, _THREADS)
    run_batch(send, missing, Progress("transfer", f"Uploading {name}", *counts), listener, _THREADS)
    sent = f"Uploaded {format_count(len(missing), 'shard')} ({format_bytes(total)})"
    listener(Receipt("transfer", f"{sent}; {len(there):,} already on Drive"))


def _matches(file: File, shard: Shard) -> bool:
    return file.size == shard.size and file.sha256 in (None, shard.sha256)
