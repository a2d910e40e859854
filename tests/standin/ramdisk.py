"""Disks that are small enough to fill."""

import os
import subprocess

from tests.support.environments import unavailable


def require(folder):
    """Give up the test unless we may mount, which is tried at `folder`."""
    try:
        mount(folder, 4096)
    except (OSError, subprocess.CalledProcessError):
        unavailable("needs the right to mount a tmpfs")
    unmount(folder)


def mount(folder, size):
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "standin", folder], check=True)


def unmount(folder):
    if os.path.ismount(folder):
        subprocess.run(["umount", "--lazy", folder], check=True)
