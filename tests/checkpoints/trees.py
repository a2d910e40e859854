"""Real folders to save, and a way to compare them."""

import os
import random
import stat
import struct
from pathlib import Path

from colab_persist_ext.checkpoints.saving.scan import has_settled, stamp_of
from tests.support.waiting import until

KIB, MIB = 1 << 10, 1 << 20


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def weights(count, seed=0):
    """`count` normal fp32 values."""
    rng = random.Random(seed)
    return struct.pack(f"<{count}f", *(rng.gauss(0, 0.02) for _ in range(count)))


def write(root, files):
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)


def walk(root):
    for folder, folders, files in os.walk(root):
        yield from (Path(folder, name) for name in folders + files)


def contents(root):
    return {p.relative_to(root).as_posix(): p.read_bytes() for p in walk(root) if p.is_file()}


def picture(root):
    """Everything that a checkpoint promises to bring back."""

    def describe(path):
        status = path.lstat()
        if stat.S_ISLNK(status.st_mode):
            return "link", status.st_mtime_ns, os.readlink(path)
        data = path.read_bytes() if stat.S_ISREG(status.st_mode) else None
        return status.st_mode, status.st_mtime_ns, data

    return {path.relative_to(root).as_posix(): describe(path) for path in walk(root)}


def settle(root):
    """Wait until the files are old enough for their stamps to be trusted."""
    until(lambda: all(has_settled(stamp_of(path.lstat())) for path in walk(root)))


def flip(path, offset=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if offset is None else offset] ^= 0x10
    path.write_bytes(data)


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)
