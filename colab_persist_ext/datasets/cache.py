"""Serves a dataset's shards from a local folder of bounded size."""

import operator
import os
import threading
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import SupportsIndex, TypeAlias

from colab_persist_ext.advice import remedy
from colab_persist_ext.datasets import locks
from colab_persist_ext.datasets.cache_folder import CacheFolder, NoRoomYetError
from colab_persist_ext.datasets.manifest import (
    Manifest,
    ManifestLike,
    Shard,
    check_label,
    load_manifest,
)
from colab_persist_ext.datasets.planning import (
    CACHE_GIB,
    GIB,
    RESERVE_GIB,
    check_amount,
    check_shards_fit,
)
from colab_persist_ext.datasets.prefetch import Prefetcher
from colab_persist_ext.datasets.sources import (
    BUCKET_PREFIX,
    DRIVE_API_PREFIX,
    FolderSource,
    ShardSource,
    verified_content,
)
from colab_persist_ext.errors import DatasetError, InvalidRequestError
from colab_persist_ext.events import format_bytes, format_duration

Root: TypeAlias = str | os.PathLike[str]
ShardLike: TypeAlias = Shard | str | os.PathLike[str] | SupportsIndex

_POLL_SECONDS = 0.05


class ShardCache:
    """Verified local copies of shards, within a budget that all users of `cache_root` share.

        cache = ShardCache("corpus.json")
        for shard, path in cache:
            train_on(path)

    The roots default to `COLAB_DATASET_ROOT` and `COLAB_DATASET_CACHE`. `reserve_bytes` of the
    disk stay free. A reader waits up to `wait_seconds` for Drive to come back, or for room.
    A cache can be shared between threads, inherited by a fork, and pickled.
    """

    def __init__(
        self,
        manifest: ManifestLike,
        *,
        dataset_root: Root | None = None,
        cache_root: Root | None = None,
        cache_bytes: int = CACHE_GIB * GIB,
        reserve_bytes: int = RESERVE_GIB * GIB,
        wait_seconds: float = 600,
    ) -> None:
        if not locks.SUPPORTED:
            raise InvalidRequestError("ShardCache cannot run on Windows. Use it on a runtime.")
        self.cache_bytes = int(check_amount("cache_bytes", cache_bytes))
        self.reserve_bytes = int(check_amount("reserve_bytes", reserve_bytes))
        self._wait_seconds = check_amount("wait_seconds", wait_seconds)
        self.manifest = load_manifest(manifest)
        check_shards_fit(self.manifest, self.cache_bytes)
        self._source, self._folder = _open_roots(self.manifest, dataset_root, cache_root)
        with self._explaining_disk_errors():
            self._files = CacheFolder(self._folder, self.cache_bytes, self.reserve_bytes)

    def __len__(self) -> int:
        return len(self.manifest.shards)

    def __iter__(self) -> Iterator[tuple[Shard, Path]]:
        return self.iterate()

    @contextmanager
    def lease(self, shard: ShardLike) -> Iterator[Path]:
        """The local file of a shard, given as itself, its path or its index.

        The file is read-only, and stays until the block ends.
        """
        lease = self._wait_for_lease(self._find(shard))
        try:
            yield lease.path
        finally:
            self._files.release(lease)

    def iterate(
        self,
        order: Iterable[ShardLike] | None = None,
        *,
        start: ShardLike | None = None,
        worker: int = 0,
        workers: int = 1,
        prefetch: int = 2,
    ) -> Generator[tuple[Shard, Path], None, None]:
        """Yield each shard with its local file, which is leased until the next is asked for.

        `order` defaults to the manifest's, and the shards before `start` are skipped. Of `workers`
        readers, number `worker` takes every `workers`-th shard, the same ones whatever `start` is.
        Up to `prefetch` shards are fetched ahead, as far as the budget allows.
        """
        if not all(isinstance(number, int) for number in (worker, workers, prefetch)):
            raise InvalidRequestError("worker, workers and prefetch must be whole numbers.")
        if not 0 <= worker < workers:
            raise InvalidRequestError(
                f"worker is {worker} and workers is {workers}. Number them from 0 to workers - 1."
            )
        check_amount("prefetch", prefetch)
        shards = list(self.manifest.shards if order is None else map(self._find, order))
        first = 0
        if start is not None:
            if (shard := self._find(start)) not in shards:
                raise InvalidRequestError(f"start is {shard.path!r}. Give a shard of `order`.")
            first = shards.index(shard)
        first += (worker - first) % workers
        return self._stream(shards[first::workers], prefetch)

    def _stream(self, shards: list[Shard], ahead: int) -> Generator[tuple[Shard, Path], None, None]:
        with Prefetcher(self._prefetch) as prefetcher:
            for following, shard in enumerate(shards, start=1):
                with self.lease(shard) as path:
                    prefetcher.look_ahead(shards[following : following + ahead])
                    yield shard, path

    def _prefetch(self, shard: Shard, cancelled: threading.Event) -> locks.FileLock:
        content = verified_content(self._source, shard, self._wait_seconds, cancelled)
        return self._files.prefetch(shard, content)

    def _wait_for_lease(self, shard: Shard) -> locks.FileLock:
        deadline = None
        while True:
            content = verified_content(self._source, shard, self._wait_seconds, threading.Event())
            try:
                with self._explaining_disk_errors():
                    return self._files.lease(shard, content)
            except NoRoomYetError:
                deadline = deadline or time.monotonic() + self._wait_seconds
            if time.monotonic() >= deadline:
                raise DatasetError(
                    f"Waited {format_duration(self._wait_seconds)} for room for shard "
                    f"{shard.path!r}, but active shard leases fill the cache's "
                    f"{format_bytes(self.cache_bytes)} or its disk. Every worker needs room for "
                    "one shard: use fewer workers, or raise cache_bytes."
                )
            time.sleep(_POLL_SECONDS)

    def _find(self, wanted: ShardLike) -> Shard:
        found = None
        if isinstance(wanted, Shard):
            found = wanted if self._by_path.get(wanted.path) == wanted else None
        elif isinstance(wanted, str | os.PathLike):
            found = self._by_path.get(os.fspath(wanted))
        elif isinstance(wanted, SupportsIndex) and not isinstance(wanted, bool):
            index = operator.index(wanted)
            found = self.manifest.shards[index] if 0 <= index < len(self) else None
        if found is None:
            raise InvalidRequestError(
                f"{wanted!r} is not a shard of {self.manifest.name}. Give one of its shards, a "
                f"path such as {self.manifest.shards[0].path!r}, or an index from 0 to "
                f"{len(self) - 1}."
            )
        return found

    @cached_property
    def _by_path(self) -> dict[str, Shard]:
        return {shard.path: shard for shard in self.manifest.shards}

    @contextmanager
    def _explaining_disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DatasetError(
                f"Cannot use the cache folder {self._folder}: {error.strerror}. "
                "Make a new ShardCache, with a cache_root on a local disk that has room."
            ) from error


def _open_roots(
    manifest: Manifest, dataset_root: Root | None, cache_root: Root | None
) -> tuple[ShardSource, Path]:
    """The source of the shards and the cache's folder, as given or from the environment."""
    dataset = _given("dataset_root", dataset_root, "COLAB_DATASET_ROOT")
    cache = _folder(_given("cache_root", cache_root, "COLAB_DATASET_CACHE"))
    if dataset.startswith(DRIVE_API_PREFIX):
        # Imported here so that only those who use the API pay for importing requests.
        from colab_persist_ext.datasets.drive import DriveSource

        return DriveSource(*_uploaded(manifest, dataset, "COLAB_DRIVE_ACCESS")), cache
    if dataset.startswith(BUCKET_PREFIX):
        from colab_persist_ext.datasets.bucket import BucketSource

        return BucketSource(*_uploaded(manifest, dataset, "COLAB_SHARD_SERVER")), cache
    if "://" in dataset:
        raise InvalidRequestError(
            f"The dataset root {dataset} is an address.",
            remedy(
                "Give a folder, or the drive-api:NAME or bucket:NAME that {} gave.",
                "upload_dataset",
            ),
        )
    source = _folder(dataset)
    if cache.is_relative_to(source) or source.is_relative_to(cache):
        raise InvalidRequestError(
            f"The cache {cache} and the dataset root {source} overlap. "
            "Give a cache_root outside the dataset root."
        )
    return FolderSource(source), cache


def _uploaded(manifest: Manifest, root: str, variable: str) -> tuple[str, Path]:
    """The name of a dataset in the store, and the file that says how to reach it."""
    store, _, name = root.partition(":")
    name = check_label("name", name or manifest.name)
    if not (file := os.environ.get(variable)):
        raise InvalidRequestError(
            f"The dataset root {root} needs {variable}, which is not set. "
            f"Run this on a runtime with the {store} store."
        )
    return name, Path(file)


def _given(parameter: str, value: Root | None, variable: str) -> str:
    root = os.fspath(os.environ.get(variable, "") if value is None else value)
    if not root:
        raise InvalidRequestError(
            f"There is no {parameter}. Pass one, or run this on a runtime, which sets {variable}."
        )
    return root


def _folder(root: str) -> Path:
    # Unlike Path.resolve, this never fails on a mount that is coming or going.
    return Path(os.path.realpath(os.path.expanduser(root)))
