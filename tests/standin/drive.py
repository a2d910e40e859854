"""A write-back Drive. A mount is a copy on the VM's disk, and only a flush sends changes back.

Marker files tell a VM's processes the state of its mount: see guest/standin_filesystem.py.
"""

import math
import os
import shutil
import threading
import time
from enum import Enum, auto


class Bin(Enum):
    """What a deleted file costs while it lies in the bin. Which one Google's is, is unconfirmed."""

    LAST_VERSION = auto()  # Nothing, if it was emptied first.
    LAST_UPLOAD = auto()  # The delete overtakes the emptying, so its whole size.


class Drive:
    """What Google holds. `folder` is My Drive, and outlives every VM."""

    def __init__(self, root):
        self.folder = root / "MyDrive"
        self.folder.mkdir()
        self.lock = threading.RLock()
        self.mounts = set()
        self.quota, self.free = None, math.inf
        self.bin, self.binned = Bin.LAST_VERSION, 0
        self._full, self._free = root / "drive-full", root / "drive-free"

    def limit(self, quota, bin):
        """Call it before a mount. Mounts then report the room that uploads have left so far."""
        self.quota, self.bin = quota, bin
        self.count()

    def empty_bin(self):
        with self.lock:
            self.binned = 0
            self.count()

    def count(self):
        """Work out `free`, and tell the guests."""
        if self.quota:
            self.free = self.quota - self.binned - sum(map(_size, self.folder.rglob("*")))
            draft = self._free.with_suffix(".draft")
            draft.symlink_to(f"{self.quota} {self.free}")
            draft.replace(self._free)

    @property
    def full(self):
        """While set, writes to a mount fail with ENOSPC, and pending ones cannot be flushed."""
        return self._full.exists()

    @full.setter
    def full(self, value):
        if value:
            self._full.touch()
        else:
            self._full.unlink(missing_ok=True)


class Mount:
    """One VM's view of the Drive, through its one DriveFS process."""

    def __init__(self, drive, vm_folder):
        self._drive = drive
        self._table = vm_folder / "mounts"
        self._abandoned = {}  # Paths that no process serves, and until when each is in the table.
        self._in_sync = {}
        self._handles = {}  # Under a quota, to tell what size a file had when it was deleted.
        self._running = False
        self.path = None  # Of the latest mount.
        self.flushes = 0

    @property
    def state(self):
        if self._running:
            return "mounted"
        return "dead" if self._abandoned.get(self.path) == math.inf else "unmounted"

    @property
    def folder(self):
        """My Drive as the VM sees it."""
        return self.path / "MyDrive"

    def attach(self, mountpoint):
        with self._drive.lock:
            self.make_way(mountpoint)
            shutil.copytree(self._drive.folder, mountpoint / "MyDrive")
            (mountpoint / "My Drive").symlink_to("MyDrive")
            self._in_sync = _scan(mountpoint / "MyDrive")
            self.path, self._running = mountpoint, True
            for path in self._in_sync:
                self._hold(path)
            self._drive.mounts.add(self)
            self._publish()

    def make_way(self, mountpoint):
        """Kill DriveFS, wherever it is mounted, and unmount this one path."""
        with self._drive.lock:
            if self._running:
                self.die()
            self._abandoned.pop(mountpoint, None)
            self._publish()

    def pending(self):
        """The relative paths whose changes would be lost with the VM."""
        with self._drive.lock:
            if self.state != "mounted":
                return []
            now, then = _scan(self.folder), self._in_sync
            return sorted(path for path in now | then if now.get(path) != then.get(path))

    def upload(self, only=lambda path: True):
        """Send pending changes without unmounting, as DriveFS does at times and in any order.

        A file that does not fit the quota stays pending.
        """
        with self._drive.lock:
            for path in filter(only, self.pending()):
                version, stored = _version(self.folder / path), _size(self._drive.folder / path)
                if _size(self.folder / path) - stored > self._drive.free:
                    continue
                if version is None and path in self._handles:
                    is_spared = self._drive.bin is Bin.LAST_VERSION
                    self._drive.binned += _size(self._handles[path]) if is_spared else stored
                _mirror(self.folder / path, self._drive.folder / path)
                self._in_sync[path] = version
                self._hold(path)
                self._drive.count()
                for other in self._drive.mounts - {self}:
                    _mirror(self._drive.folder / path, other.folder / path)
                    other._in_sync[path] = _version(other.folder / path)

    def flush(self, lag=0):
        """Send everything, and leave the table `lag` seconds later. Returns whether it could."""
        with self._drive.lock:
            if self.state != "mounted" or (self._drive.full and self.pending()):
                return False
            self.upload()
            if self._drive.quota:
                self.upload()  # What fits now that the deletes are through.
                if self.pending():
                    return False
            self._quit(listed_for=lag)
            self.flushes += 1
            return True

    def die(self):
        """Crash DriveFS: pending changes are lost, and the path gives errno 107 until remounted."""
        with self._drive.lock:
            assert self.state == "mounted", f"a mount that is {self.state} cannot die"
            self._quit(listed_for=math.inf)

    def die_with_a_checkpoint(self):
        """Wait until one is pending, unless the mount ends first."""
        while self._running:
            with self._drive.lock:
                if any(path.match("manifests/*/*.json") for path in self.pending()):
                    return self.die()
            time.sleep(0.05)
        return None

    def detach(self):
        """Unmount every path, and lose what is pending."""
        with self._drive.lock:
            if self._running:
                self.die()
            if self._abandoned:
                self._abandoned.clear()
                self._publish()

    def _hold(self, path):
        if path in self._handles:
            os.close(self._handles.pop(path))
        if self._drive.quota and (self.folder / path).is_file():
            self._handles[path] = os.open(self.folder / path, os.O_RDONLY)

    def _quit(self, listed_for):
        while self._handles:
            os.close(self._handles.popitem()[1])
        self._drive.mounts.discard(self)
        self._running = False
        self._abandoned[self.path] = math.inf
        self._publish()
        # Working directories and open files follow the rename, which marks them for good.
        cache = self.path.rename(self.path.with_name(f".stale-mount-{time.time_ns()}"))
        self.path.mkdir(exist_ok=True)
        shutil.rmtree(cache, ignore_errors=True)
        self._abandoned[self.path] = time.time() + listed_for
        self._publish()

    def _publish(self):
        """The table is a link's target, which a guest reads whole and without opening a file."""
        lines = [f"down {until} {path}" for path, until in self._abandoned.items()]
        lines += [f"up inf {self.path}"] if self._running else []
        draft = self._table.with_suffix(".draft")
        draft.symlink_to("\n".join(["state until path", *lines]))
        draft.replace(self._table)


def _scan(folder):
    return {path.relative_to(folder): _version(path) for path in folder.rglob("*")}


def _size(file):
    """Of a path or a descriptor. 0 for what is no file."""
    return os.path.getsize(file) if os.path.isfile(file) else 0


def _version(path):
    try:
        status = path.stat()
    except OSError:
        return None
    return "folder" if path.is_dir() else (status.st_ino, status.st_size, status.st_ctime_ns)


def _mirror(source, target):
    if target.is_dir() and not source.is_dir():
        shutil.rmtree(target)
    elif target.is_file():
        target.unlink()
    if source.is_dir():
        target.mkdir(parents=True, exist_ok=True)
    elif source.is_file():
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(source, target)
