"""Mounting and flushing, with the traps of the real module."""

import os

import standin_filesystem
from google.colab import _message, _service


def mount(mountpoint, force_remount=False, timeout_ms=120_000, readonly=False):
    if " " in mountpoint:
        raise ValueError("The mountpoint has a space in it.")
    answer = _message.exchange("request_auth", {"authType": "dfs_ephemeral"}, timeout_ms / 1000)
    path = os.path.abspath(os.path.expanduser(mountpoint))
    if os.path.isdir(f"{path}/My Drive") and not force_remount:  # Even if it is a plain folder.
        print(f"Drive already mounted at {mountpoint}")
        return
    _service.post("/drivefs/unmount")
    if os.path.islink(path) or not os.path.isdir(os.path.dirname(path)):
        raise ValueError("The mountpoint is a symlink, or its parent is missing.")
    if os.path.exists(path) and (not os.path.isdir(path) or os.listdir(path)):
        raise ValueError("Mountpoint must not already contain files")
    if answer is None or not _service.post("/drivefs/mount", path):
        raise ValueError("mount failed")
    print(f"Mounted at {mountpoint}")


def flush_and_unmount(timeout_ms=24 * 3600 * 1000):
    if "CLOUDSDK_CONFIG" not in os.environ:  # The real one needs the kernel's environment too.
        raise KeyError("CLOUDSDK_CONFIG")
    if standin_filesystem.mountpoint() is None:
        print("Drive not mounted, so nothing to flush and unmount.")
    elif not _service.post("/drivefs/flush"):
        raise ValueError("flush_and_unmount failed")
