"""Makes a plain folder behave like a DriveFS mount. Every Python process of a VM imports this.

The stand-in keeps the mount's state in marker files, so all processes agree on it.
"""

import builtins
import errno
import functools
import io
import os
import sys

_VM = sys.prefix.removesuffix("/disk/usr/local")
_POINTER = f"{_VM}/mountpoint"
_DEAD = f"{_VM}/mount-dead"
_FULL = f"{_VM}/../drive-full"
# Audit events, and how many of their first arguments are paths.
_PATH_COUNTS = {
    "open": 1,
    "os.chmod": 1,
    "os.link": 2,
    "os.listdir": 1,
    "os.mkdir": 1,
    "os.remove": 1,
    "os.rename": 2,
    "os.rmdir": 1,
    "os.scandir": 1,
    "os.symlink": 2,
    "os.truncate": 1,
    "os.utime": 1,
}


def mountpoint():
    try:
        return os.readlink(_POINTER)
    except OSError:
        return None


def _on_mount(path):
    if not isinstance(path, str | bytes | os.PathLike) or not (root := mountpoint()):
        return False
    return f"{os.path.abspath(os.fsdecode(path))}/".startswith(f"{root}/")


def _fail(code, path):
    raise OSError(code, os.strerror(code), os.fspath(path))


def _check_alive(path):
    if os.access(_DEAD, os.F_OK) and _on_mount(path):
        _fail(errno.ENOTCONN, path)


def _audit(event, arguments):
    if event not in _PATH_COUNTS:
        return
    paths = arguments[: _PATH_COUNTS[event]]
    on_mount = [path for path in paths if _on_mount(path)]
    if not on_mount:
        return
    path = on_mount[0]
    _check_alive(path)
    if event in ("os.link", "os.rename") and len(on_mount) == 1:
        _fail(errno.EXDEV, path)
    if event in ("os.link", "os.symlink") and _on_mount(paths[1]):
        _fail(errno.EOPNOTSUPP, path)
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    grows = writes or (event == "os.mkdir" and not os.path.exists(path))
    if grows and os.access(_FULL, os.F_OK):
        _fail(errno.ENOSPC, path)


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
@_wraps(os, "statvfs")
def _stat(original, path, **options):
    _check_alive(path)
    return original(path, **options)


@_wraps(os.path, "ismount")
def _ismount(original, path):
    if os.path.abspath(os.fsdecode(path)) == mountpoint():
        return not os.access(_DEAD, os.F_OK)
    return original(path)


@_wraps(builtins, "open")
def _open(original, file, mode="r", *arguments, **options):
    if not isinstance(file, str | os.PathLike) or os.fspath(file) != "/proc/mounts":
        return original(file, mode, *arguments, **options)
    table = "overlay / overlay rw,relatime 0 0\n"
    if root := mountpoint():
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
