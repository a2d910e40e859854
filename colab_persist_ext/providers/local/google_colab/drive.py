"""Drive is a folder that all the local runtimes of one `home` share."""

import os
import sys
from contextlib import suppress
from pathlib import Path

_DISK = Path(sys.prefix).parent
_DRIVE = _DISK / "root" / "content" / "drive"

# On Colab a project's kernel always finds Drive mounted, so link it on import.
with suppress(FileExistsError):
    _DRIVE.symlink_to(_DISK.parents[1] / "drive")


def mount(
    mountpoint: str, force_remount: bool = False, timeout_ms: int = 0, readonly: bool = False
) -> None:
    path = Path(mountpoint).absolute()
    if not path.is_symlink():
        # Relative, so that the link leads there on the project's next runtime too.
        path.symlink_to(os.path.relpath(_DRIVE.parent.resolve() / "drive", path.parent.resolve()))
    print(f"Mounted at {mountpoint}. This is a rehearsal: it is the folder {_DRIVE.resolve()}.")


def flush_and_unmount(timeout_ms: int = 0) -> None:
    """There is nothing to upload."""
