"""Mounting and flushing, with the traps of the real module."""

import os
import subprocess

import standin_filesystem
from google.colab import _message, _service, output


def mount(mountpoint, force_remount=False, timeout_ms=120_000, readonly=False):
    if " " in mountpoint:
        raise ValueError("The mountpoint has a space in it.")
    number = _message.send_request("request_auth", {"authType": "dfs_ephemeral"})
    answer = _message.await_reply(number, timeout_ms / 1000)
    path = os.path.abspath(os.path.expanduser(mountpoint))
    if os.path.isdir(f"{path}/My Drive") and not force_remount:  # Even if it is a plain folder.
        print(f"Drive already mounted at {mountpoint}")
        return
    place = standin_filesystem.resolve(path)
    _service.post("/drivefs/kill", place)
    if os.path.islink(path) or not os.path.isdir(os.path.dirname(path)):
        raise ValueError("The mountpoint is a symlink, or its parent is missing.")
    if os.path.exists(path) and (not os.path.isdir(path) or os.listdir(path)):
        raise ValueError("Mountpoint must not already contain files")
    if answer is None or not _service.post("/drivefs/mount", place):
        raise ValueError("mount failed")
    output.clear(wait=True, output_tags="dfs-auth-dance")
    print(f"Mounted at {mountpoint}")


def flush_and_unmount(timeout_ms=24 * 3600 * 1000):
    root = os.path.realpath(os.environ["CLOUDSDK_CONFIG"] + "/../..")
    if not standin_filesystem.mounts():
        print("Drive not mounted, so nothing to flush and unmount.")
        return
    flags = ["--push_changes_and_quit", "--single_process", f"--timeout_sec={timeout_ms // 1000}"]
    if subprocess.run([f"{root}/opt/google/drive/drive", *flags], capture_output=True).returncode:
        raise ValueError("flush_and_unmount failed")
