"""Makes a plain folder behave like a DriveFS mount. Every Python process of a VM imports this.

The stand-in keeps the mounts' state in marker files, so all processes agree on it.
"""

import builtins
import errno
import functools
import io
import os
import posix
import sys
import time
import weakref

_VM = sys.prefix.removesuffix("/disk/usr/local")
_TABLE = f"{_VM}/mounts"
_FULL = f"{_VM}/../drive-full"
_FREE = f"{_VM}/../drive-free"
_STALE = "/.stale-mount"
# For each audit event: where its paths are among the arguments, and where their `dir_fd`s.
_PATHS = {
    "open": {0: None},
    "os.chdir": {0: None},
    "os.chmod": {0: 2},
    "os.link": {0: 2, 1: 3},
    "os.listdir": {0: None},
    "os.mkdir": {0: 2},
    "os.remove": {0: 1},
    "os.rename": {0: 2, 1: 3},
    "os.rmdir": {0: 1},
    "os.scandir": {0: None},
    "os.symlink": {1: 2},
    "os.truncate": {0: None},
    "os.utime": {0: 3},
}
_ON_THE_LINK_ITSELF = ("os.link", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.symlink")


def mounts():
    """The paths in the mount table, and whether each answers."""
    entries = (line.split(" ", 2) for line in _link(_TABLE).splitlines()[1:])
    return {path: state == "up" for state, until, path in entries if time.time() < float(until)}


def is_stale(handle):
    """Whether "cwd" or "fd/N" is on a mount that has ended since."""
    return _STALE in _link(f"/proc/self/{handle}")


def resolve(path, follow=True):
    """Like `realpath`, which would call the functions that we replace."""
    done, ahead, hops = "", path.split("/"), 0
    while ahead:
        name = ahead.pop(0)
        if name == "..":
            done = done.rpartition("/")[0]
        elif name not in ("", "."):
            if (ahead or follow) and hops < 40 and (target := _link(f"{done}/{name}")):
                done = "" if target.startswith("/") else done
                ahead, hops = target.split("/") + ahead, hops + 1
            else:
                done = f"{done}/{name}"
    return done or "/"


def _link(path):
    try:
        return os.readlink(path)
    except (OSError, ValueError):
        return ""


def _absolute(path, dir_fd=None):
    if isinstance(path, int):
        return _link(f"/proc/self/fd/{path}")
    path = os.fsdecode("." if path is None else path)
    if path.startswith("/"):
        return path
    base = "cwd" if dir_fd in (None, -1) else f"fd/{dir_fd}"
    return f"{_link(f'/proc/self/{base}')}/{path}"


def _is_under(roots, path, dir_fd=None, follow=True):
    if not roots:
        return False
    place = resolve(_absolute(path, dir_fd), follow) + "/"
    return place.startswith(tuple(f"{root}/" for root in roots))


def _fail(code, path=None):
    raise OSError(code, os.strerror(code), path if path is None else _name(path))


def _name(path):
    return path if isinstance(path, int) else os.fspath(path)


def _check_alive(path, dir_fd=None, follow=True):
    if not os.access(_TABLE, os.F_OK, follow_symlinks=False):  # Nothing was ever mounted.
        return
    dead = [root for root, answers in mounts().items() if not answers]
    if _STALE in _absolute(path, dir_fd) or _is_under(dead, path, dir_fd, follow):
        _fail(errno.ENOTCONN, path)


def _check_room(path, dir_fd=None):
    if os.access(_FULL, os.F_OK) and _is_under(mounts(), path, dir_fd):
        _fail(errno.ENOSPC, path)


def _check_open(path, flags, dir_fd=None):
    _check_alive(path, dir_fd)
    if flags & (os.O_WRONLY | os.O_RDWR):
        _check_room(path, dir_fd)


def _audit(event, arguments):
    if event not in _PATHS:
        return
    if event == "open":
        if arguments[1] is not None:  # Else it is `os.open`, whose event leaves out the `dir_fd`.
            _check_open(arguments[0], arguments[2])
        return
    places = [(arguments[at], fd_at and arguments[fd_at]) for at, fd_at in _PATHS[event].items()]
    for place in places:
        _check_alive(*place, follow=event not in _ON_THE_LINK_ITSELF)
    path = places[0][0]
    if event == "os.mkdir" and not os.access(path, os.F_OK):
        _check_room(*places[0])
    if event in ("os.link", "os.rename", "os.symlink"):
        on_mount = {_is_under(mounts(), *place, follow=False) for place in places}
        if len(on_mount) > 1:
            _fail(errno.EXDEV, path)
        if event != "os.rename" and True in on_mount:
            _fail(errno.EOPNOTSUPP, path)


def _guard(file):
    """Make an open file fail once its mount has ended. Buffers call these methods by name."""
    buffer = getattr(file, "buffer", file)
    raw = getattr(buffer, "raw", buffer)
    reference = weakref.ref(raw)  # A cycle would keep the file open.

    def call(name, *arguments):
        if is_stale(f"fd/{reference().fileno()}"):
            _fail(errno.ENOTCONN)
        return getattr(io.FileIO, name)(reference(), *arguments)

    for name in ("read", "readall", "readinto", "write"):
        setattr(raw, name, functools.partial(call, name))


def _wraps(module, name):
    """Replace a function of the standard library by one that gets the original first."""

    def install(replacement):
        original = getattr(module, name)

        @functools.wraps(original)
        def wrapper(*arguments, **options):
            return replacement(original, *arguments, **options)

        wrapper.__module__ = module.__name__  # So that it is pickled by name.
        setattr(module, name, wrapper)
        for capable in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if original in capable:
                capable.add(wrapper)
        return replacement

    return install


@_wraps(os, "stat")
@_wraps(os, "lstat")
def _stat(original, path, **options):
    follow = options.get("follow_symlinks", original.__name__ != "lstat")
    _check_alive(path, options.get("dir_fd"), follow)
    return original(path, **options)


@_wraps(os, "statvfs")
def _statvfs(original, path):
    _check_alive(path)
    if (figures := _link(_FREE)) and _is_under(mounts(), path):
        quota, free = map(int, figures.split())
        return os.statvfs_result((1, 1, quota, free, free, 0, 0, 0, 0, 255))
    return original(path)


@_wraps(os, "open")
def _open_descriptor(original, path, flags, mode=0o777, *, dir_fd=None):
    _check_open(path, flags, dir_fd)
    return original(path, flags, mode, dir_fd=dir_fd)


@_wraps(os, "fsync")
@_wraps(os, "read")
@_wraps(os, "write")
def _use_descriptor(original, descriptor, *arguments):
    if is_stale(f"fd/{descriptor}"):
        _fail(errno.ENOTCONN)
    return original(descriptor, *arguments)


@_wraps(os, "getcwd")
@_wraps(os, "getcwdb")
@_wraps(posix, "getcwd")  # An import calls this one, so it fails too.
def _getcwd(original):
    if is_stale("cwd"):
        _fail(errno.ENOTCONN)
    return original()


@_wraps(os.path, "ismount")
def _ismount(original, path):
    answers = mounts().get(resolve(_absolute(path), follow=False))
    return original(path) if answers is None else answers


@_wraps(builtins, "open")
def _open(original, file, mode="r", *arguments, **options):
    if not isinstance(file, str | os.PathLike) or os.fspath(file) != "/proc/mounts":
        opened = original(file, mode, *arguments, **options)
        if _is_under(mounts(), opened.fileno()):
            _guard(opened)
        return opened
    table = "overlay / overlay rw,relatime 0 0\n"
    for root in mounts():
        table += f"drive {root} fuse.drive rw,nosuid,nodev,relatime,user_id=0,group_id=0 0 0\n"
    return io.BytesIO(table.encode()) if "b" in mode else io.StringIO(table)


@_wraps(os, "chdir")
@_wraps(os, "makedirs")
def _stay_on_disk(original, *arguments, **options):
    # Google's CLI creates and enters /content before it runs any code.
    if arguments[:1] == ("/content",):
        arguments = (f"{_VM}/disk/content", *arguments[1:])
    return original(*arguments, **options)


io.open = builtins.open
sys.addaudithook(_audit)
