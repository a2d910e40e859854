"""A write-back Drive. A mount is a copy on the VM's disk, and only a flush sends changes back.

Marker files tell a VM's processes the state of its mount: see guest/standin_filesystem.py.
"""

import shutil
import threading


class Drive:
    """What Google holds. `folder` is My Drive, and outlives every VM."""

    def __init__(self, root):
        self.folder = root / "MyDrive"
        self.folder.mkdir()
        self.lock = threading.RLock()
        self.mounts = set()
        self._full = root / "drive-full"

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
    """One VM's view of the Drive."""

    def __init__(self, drive, vm_folder):
        self._drive = drive
        self._pointer = vm_folder / "mountpoint"
        self._dead = vm_folder / "mount-dead"
        self._in_sync = {}
        self.flushes = 0

    @property
    def state(self):
        if not self._pointer.is_symlink():
            return "unmounted"
        return "dead" if self._dead.exists() else "mounted"

    @property
    def folder(self):
        """My Drive as the VM sees it."""
        return self._pointer.readlink() / "MyDrive"

    def attach(self, mountpoint):
        with self._drive.lock:
            shutil.copytree(self._drive.folder, mountpoint / "MyDrive")
            (mountpoint / "My Drive").symlink_to("MyDrive")
            self._in_sync = _scan(mountpoint / "MyDrive")
            self._pointer.symlink_to(mountpoint)
            self._drive.mounts.add(self)

    def pending(self):
        """The relative paths whose changes would be lost with the VM."""
        with self._drive.lock:
            if self.state != "mounted":
                return []
            now, then = _scan(self.folder), self._in_sync
            return sorted(path for path in now | then if now.get(path) != then.get(path))

    def upload(self, only=lambda path: True):
        """Send pending changes without unmounting, as DriveFS does at times and in any order."""
        with self._drive.lock:
            for path in filter(only, self.pending()):
                version = _version(self.folder / path)
                _mirror(self.folder / path, self._drive.folder / path)
                self._in_sync[path] = version
                for other in self._drive.mounts - {self}:
                    _mirror(self._drive.folder / path, other.folder / path)
                    other._in_sync[path] = _version(other.folder / path)

    def flush(self):
        """Send everything and unmount. Returns whether that was possible."""
        with self._drive.lock:
            if self.state != "mounted" or (self._drive.full and self.pending()):
                return False
            self.upload()
            self.detach()
            self.flushes += 1
            return True

    def die(self):
        """Crash DriveFS: pending changes are lost, and the path gives errno 107 until remounted."""
        with self._drive.lock:
            assert self.state == "mounted", f"a mount that is {self.state} cannot die"
            self._dead.touch()
            self._discard_cache()

    def detach(self):
        with self._drive.lock:
            if self.state != "unmounted":
                self._discard_cache()
                self._pointer.unlink()
                self._dead.unlink(missing_ok=True)

    def _discard_cache(self):
        self._drive.mounts.discard(self)
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.with_name("My Drive").unlink(missing_ok=True)


def _scan(folder):
    return {path.relative_to(folder): _version(path) for path in folder.rglob("*")}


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
