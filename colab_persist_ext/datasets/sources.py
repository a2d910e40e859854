"""Where shards come from, and how a read outlasts a source that is away for a while."""

import errno
import hashlib
import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Protocol
from unicodedata import normalize

from colab_persist_ext.datasets.manifest import Shard
from colab_persist_ext.errors import DatasetError
from colab_persist_ext.events import format_duration

DRIVE_API_PREFIX, BUCKET_PREFIX = "drive-api:", "bucket:"
_BLOCK_BYTES = 4 * 1024**2
_POLL_SECONDS = 0.1
_MAX_POLL_SECONDS = 2.0
_DRIVE_FOLDERS = ("MyDrive", "My Drive", "Shareddrives", "Shared drives")
_LASTING_ERRORS = (errno.EACCES, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG)


class SourceAwayError(Exception):
    """The source may come back. The message names the cause and the next step."""


class ShardSource(Protocol):
    def read(self, shard: Shard, offset: int) -> Iterator[bytes]:
        """The shard from `offset` on. `SourceAwayError` may pass, and `DatasetError` is final."""


def verified_content(
    source: ShardSource, shard: Shard, wait_seconds: float, cancelled: threading.Event
) -> Iterator[bytes]:
    """The shard's bytes, resumed after each outage. Raises at the end unless their hash matches."""
    digest = hashlib.sha256()
    offset = 0
    last_progress, pause = time.monotonic(), _POLL_SECONDS
    while True:
        try:
            for block in source.read(shard, offset):
                if cancelled.is_set():
                    raise CancelledError
                offset += len(block)
                if offset > shard.size:
                    raise mismatch(shard, "it is longer")
                digest.update(block)
                yield block
                last_progress, pause = time.monotonic(), _POLL_SECONDS
            break
        except SourceAwayError as outage:
            if time.monotonic() - last_progress >= wait_seconds:
                raise DatasetError(
                    f"Waited {format_duration(wait_seconds)} for shard {shard.path!r}. {outage}"
                ) from None
        if cancelled.wait(pause):
            raise CancelledError
        pause = min(pause * 1.5, _MAX_POLL_SECONDS)
    if offset != shard.size:
        raise mismatch(shard, f"it has {offset:,} bytes, not {shard.size:,}")
    if digest.hexdigest() != shard.sha256:
        raise mismatch(shard, f"its SHA-256 checksum is {digest.hexdigest()}")


def mismatch(shard: Shard, how: str) -> DatasetError:
    return DatasetError(
        f"Shard {shard.path!r} differs from its manifest: {how}. "
        "Put the right file there, or write a new manifest."
    )


class FolderSource:
    """Shards in a folder, often on the Drive mount.

    Nothing is ever created there: a folder made on the mount point while Drive is away would block
    the next mount.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        # The folder whose absence means an outage, and not a misspelt root.
        drives = [path for path in (root, *root.parents) if path.name in _DRIVE_FOLDERS]
        self._landmark = drives[-1] if drives else root if os.path.isdir(root) else None

    def read(self, shard: Shard, offset: int) -> Iterator[bytes]:
        was_away = self._is_away()
        path = self._locate(shard.path)
        try:
            with path.open("rb", buffering=0) as file:
                if (size := os.fstat(file.fileno()).st_size) != shard.size:
                    raise mismatch(shard, f"it has {size:,} bytes, not {shard.size:,}")
                file.seek(offset)
                while block := file.read(_BLOCK_BYTES):
                    yield block
                if file.tell() < shard.size:
                    raise self._away("the read was cut short")
        except (FileNotFoundError, NotADirectoryError):
            if was_away or self._is_away():
                raise self._away(f"{self._landmark} is not there") from None
            raise DatasetError(
                f"Shard {shard.path!r} is not in {self._root}. A manifest's paths are relative to "
                "the dataset root: put the shard there, or pass another dataset_root."
            ) from None
        except OSError as error:
            if error.errno in _LASTING_ERRORS:
                raise DatasetError(f"Cannot read {path}: {error.strerror}. Repair it.") from None
            raise self._away(str(error.strerror)) from None

    def _locate(self, path: str) -> Path:
        """The shard's file. A Mac may have encoded the accents in its name in another way."""
        spellings = (path, normalize("NFC", path), normalize("NFD", path))
        return self._root / next((s for s in spellings if os.path.exists(self._root / s)), path)

    def _is_away(self) -> bool:
        return self._landmark is not None and not os.path.isdir(self._landmark)

    def _away(self, cause: str) -> SourceAwayError:
        return SourceAwayError(
            f"Cannot read from {self._root}: {cause}. If a save has unmounted Drive, "
            "the next cell or job mounts it again."
        )
