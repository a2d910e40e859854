"""The cache's folder, which any number of threads and processes share.

    shards/NAME     verified and read-only; a shared lock on it is a lease
    incoming/NAME   a copy under way, at its full size from the start; locked by its writer
    wanted/NAME     a shared lock on it says that an iterator will soon lease NAME
    tally           its lock guards every change above; holds the total size of shards/

A shard's access time is its last use. Its modification time is a fixed seal, which any write
breaks, so a hit needs no hashing. The tally may err upwards after a crash, never downwards.
"""

import os
import re
import shutil
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from colab_persist_ext.datasets.locks import FileLock, held_by_this_thread, is_locked
from colab_persist_ext.datasets.manifest import Shard
from colab_persist_ext.errors import DatasetError
from colab_persist_ext.events import format_bytes

_SEAL_NS = 946_684_800 * 10**9
# Readers such as pandas and tarfile choose a format by these.
_EXTENSIONS = re.compile(r"(\.[A-Za-z][A-Za-z0-9]{0,11}){1,2}\Z")
_OUR_NAMES = re.compile(r"[0-9a-f]{64}")


class NoRoomYetError(Exception):
    """Leases or copies of other readers take up the room."""


class CacheFolder:
    def __init__(self, root: Path, budget: int, reserve: int) -> None:
        self._budget = budget
        self._reserve = reserve
        self._shards = root / "shards"
        self._incoming = root / "incoming"
        self._wanted = root / "wanted"
        self._tally = root / "tally"
        # (last use, name) as of our last survey. Whatever was used or added since is younger than
        # all of these, so one survey serves many evictions.
        self._oldest: deque[tuple[int, str]] = deque()
        for folder in (self._shards, self._incoming, self._wanted):
            folder.mkdir(parents=True, exist_ok=True)

    def lease(self, shard: Shard, content: Iterable[bytes]) -> FileLock:
        """Lock the shard's file, first filling it from `content` unless someone else has."""
        name = _name(shard)
        while True:
            with self._guard():
                if self._has_intact(shard):
                    return self._hold(name)
                if not is_locked(self._incoming / name):
                    draft = self._claim(shard, urgent=True)
                    break
                try:
                    other_copy = FileLock(self._incoming / name)
                except FileNotFoundError:  # that copy has just failed
                    continue
            other_copy.acquire(shared=True).close()
        return self._fill(draft, content)

    def release(self, lease: FileLock) -> None:
        with lease:
            if lease.is_open:
                _mark_used(lease)

    def prefetch(self, shard: Shard, content: Iterable[bytes]) -> FileLock:
        """Fetch a shard early. While the returned lock is open, it is the last to be evicted."""
        name = _name(shard)
        with self._guard():
            on_its_way = self._has_intact(shard) or is_locked(self._incoming / name)
            draft = None if on_its_way else self._claim(shard, urgent=False)
            reservation = FileLock(self._wanted / name, create=True).acquire(shared=True)
        try:
            if draft:
                self._fill(draft, content).close()
        except BaseException:
            reservation.close()
            raise
        return reservation

    def _guard(self) -> FileLock:
        return FileLock(self._tally, create=True).acquire()

    def _hold(self, name: str) -> FileLock:
        lease = FileLock(self._shards / name).acquire(shared=True)
        _mark_used(lease)
        return lease

    def _has_intact(self, shard: Shard) -> bool:
        path = self._shards / _name(shard)
        try:
            status = path.stat()
        except FileNotFoundError:
            return False
        if (status.st_size, status.st_mtime_ns) == (shard.size, _SEAL_NS):
            return True
        if is_locked(path):
            raise DatasetError(
                f"The cached copy of shard {shard.path!r} was changed under a lease. "
                "Open leased files for reading only."
            )
        path.unlink()
        self._survey()
        return False

    def _claim(self, shard: Shard, *, urgent: bool) -> FileLock:
        self._make_room(shard.size, urgent=urgent)
        draft = FileLock(self._incoming / _name(shard), create=True).acquire()
        os.ftruncate(draft.fd, shard.size)
        return draft

    def _fill(self, draft: FileLock, content: Iterable[bytes]) -> FileLock:
        """Write a shard and lease it. `content` raises by its end if the data is wrong."""
        with draft:
            try:
                with open(draft.fd, "wb", closefd=False) as file:
                    for block in content:
                        if self._spare_disk() < len(block):  # another program is filling the disk
                            with self._guard():
                                self._make_room(0, urgent=True)
                        file.write(block)
                os.fsync(draft.fd)
                os.fchmod(draft.fd, 0o444)
                os.utime(draft.fd, ns=(time.time_ns(), _SEAL_NS))
            except BaseException:
                draft.path.unlink(missing_ok=True)
                raise
            with self._guard():
                self._write_tally(self._read_tally() + os.fstat(draft.fd).st_size)
                draft.path.replace(self._shards / draft.path.name)
                draft.acquire(shared=True)
                return self._hold(draft.path.name)

    def _make_room(self, size: int, *, urgent: bool) -> None:
        claimed, unwritten = self._copies_under_way()

        def fits() -> bool:
            in_budget = self._read_tally() + claimed + size <= self._budget
            return in_budget and unwritten + size <= self._spare_disk()

        if fits():
            return
        self._check_room_is_possible(size, written=claimed - unwritten)
        for path in self._eviction_order(urgent):
            if fits():
                return
            freed = path.stat().st_size
            path.unlink()
            (self._wanted / path.name).unlink(missing_ok=True)
            self._write_tally(self._read_tally() - freed)
            if fits():
                return
        if not fits():
            raise NoRoomYetError

    def _check_room_is_possible(self, size: int, written: int) -> None:
        """Raise if no eviction and no waiting could make room for `size` more bytes."""
        leases = [path for path in held_by_this_thread() if path.parent == self._shards]
        ours = sum(path.stat().st_size for path in leases if path.exists())
        if ours + size > self._budget:
            raise DatasetError(
                f"This thread's active shard leases hold {format_bytes(ours)} of the cache's "
                f"{format_bytes(self._budget)}, which leaves no room for {format_bytes(size)} "
                "more. End a lease first, or raise cache_bytes."
            )
        if size > self._spare_disk() + self._read_tally() - ours + written:
            raise DatasetError(
                f"The disk of {self._shards.parent} has "
                f"{format_bytes(self._spare_disk() + self._reserve)} free, too little to add a "
                f"shard and keep {format_bytes(self._reserve)} in reserve. "
                "Delete files, or lower reserve_bytes."
            )

    def _eviction_order(self, urgent: bool) -> Iterator[Path]:
        yield from self._unleased(spare_wanted=True)
        self._survey()
        yield from self._unleased(spare_wanted=True)
        if urgent:
            self._survey()
            yield from self._unleased(spare_wanted=False)

    def _unleased(self, *, spare_wanted: bool) -> Iterator[Path]:
        while self._oldest:
            last_use, name = self._oldest.popleft()
            path = self._shards / name
            if not path.exists() or path.stat().st_atime_ns != last_use or is_locked(path):
                continue
            if not (spare_wanted and is_locked(self._wanted / name)):
                yield path

    def _survey(self) -> int:
        """Read every cached shard's size and last use, and return the total size."""
        found = {path.name: path.stat() for path in _our_files(self._shards)}
        self._oldest = deque(sorted((status.st_atime_ns, name) for name, status in found.items()))
        total = sum(status.st_size for status in found.values())
        self._write_tally(total)
        return total

    def _copies_under_way(self) -> tuple[int, int]:
        """The total size of the copies in progress, and their unwritten part. Removes dead ones."""
        claimed = unwritten = 0
        for path in _our_files(self._incoming):
            with suppress(FileNotFoundError):
                if is_locked(path):
                    status = path.stat()
                    claimed += status.st_size
                    unwritten += max(status.st_size - status.st_blocks * 512, 0)
                else:
                    path.unlink()
        return claimed, unwritten

    def _spare_disk(self) -> int:
        return shutil.disk_usage(self._shards).free - self._reserve

    def _read_tally(self) -> int:
        text = self._tally.read_bytes()
        return int(text) if text.isdigit() else self._survey()

    def _write_tally(self, total: int) -> None:
        with self._tally.open("r+b") as file:
            file.write(b"%020d" % total)


def _name(shard: Shard) -> str:
    extensions = _EXTENSIONS.search(shard.path)
    return shard.sha256 + (extensions[0] if extensions else "")


def _our_files(folder: Path) -> list[Path]:
    """The files that we named. A cache root may hold others, which we must never delete."""
    return [path for path in folder.iterdir() if _OUR_NAMES.match(path.name) and path.is_file()]


def _mark_used(lease: FileLock) -> None:
    os.utime(lease.fd, ns=(time.time_ns(), os.fstat(lease.fd).st_mtime_ns))
