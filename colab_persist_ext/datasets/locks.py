"""Locks on files. The operating system drops them with their process, so a crash leaves none."""

import os
import sys
import threading
from pathlib import Path
from typing import Self

SUPPORTED = sys.platform != "win32"
if sys.platform != "win32":
    import fcntl

_open_locks: set["FileLock"] = set()
# Reentrant, because the garbage collector can end an abandoned lease at any point.
_registry_mutex = threading.RLock()


class FileLock:
    """An open file that can be locked. Closing it unlocks it."""

    def __init__(self, path: Path, *, create: bool = False) -> None:
        self.path = path
        self.thread = threading.get_ident()
        with _registry_mutex:
            self.fd = os.open(path, os.O_RDWR | os.O_CREAT if create else os.O_RDONLY, 0o644)
            _open_locks.add(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def is_open(self) -> bool:
        return self in _open_locks

    def acquire(self, *, shared: bool = False) -> Self:
        try:
            fcntl.flock(self.fd, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        except BaseException:
            self.close()
            raise
        return self

    def close(self) -> None:
        with _registry_mutex:
            if self.is_open:
                _open_locks.remove(self)
                os.close(self.fd)


def is_locked(path: Path) -> bool:
    try:
        with FileLock(path) as probe:
            fcntl.flock(probe.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Unlock explicitly: a child process that is starting may hold a copy of the descriptor.
            fcntl.flock(probe.fd, fcntl.LOCK_UN)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def held_by_this_thread() -> set[Path]:
    with _registry_mutex:
        return {lock.path for lock in list(_open_locks) if lock.thread == threading.get_ident()}


def _drop_inherited_locks() -> None:
    """A forked worker would otherwise keep its parent's locks for as long as it lives."""
    for lock in list(_open_locks):
        lock.close()
    _registry_mutex.release()


if sys.platform != "win32":
    os.register_at_fork(
        before=_registry_mutex.acquire,
        after_in_parent=_registry_mutex.release,
        after_in_child=_drop_inherited_locks,
    )
