"""Lets cells use the one Drive mount that a runtime can have.

A second mount, or a forced one, would kill the first with all that it had not yet uploaded.
"""

import functools
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

from colab_persist_ext.base.drafts import write_atomically
from colab_persist_ext.base.logs import logged
from colab_persist_ext.errors import StoreError
from colab_persist_ext.protocol.layout import Layout
from colab_persist_ext.stores.drive_mount import is_mounted, mount_drive
from colab_persist_ext.vm.agent.colab_requests import ColabRequests
from colab_persist_ext.vm.agent.environment import KernelEnvironment

_MOUNT_MILLISECONDS = 120_000


class SharedDrive:
    """Wraps `google.colab.drive`. Other mount points become links, also on later runtimes."""

    def __init__(
        self, layout: Layout, project: str, environment: KernelEnvironment, requests: ColabRequests
    ) -> None:
        self._layout = layout
        self._record = layout.state(project) / "drive-links.json"
        self._environment = environment
        self._requests = requests

    def install(self) -> None:
        if "google.colab" not in sys.modules:  # Only Colab's own kernel starts with it.
            return
        from google.colab import drive

        colab_mount: Callable[..., None] = drive.mount
        colab_flush: Callable[..., None] = drive.flush_and_unmount

        def mount_ours(timeout_ms: float = _MOUNT_MILLISECONDS) -> None:
            mount_drive(self._layout.drive, timeout_ms / 1000, colab_mount)
            self._environment.return_to_drive()

        @functools.wraps(colab_mount)
        def mount(
            mountpoint: str,
            force_remount: bool = False,
            timeout_ms: float = _MOUNT_MILLISECONDS,
            readonly: bool = False,
        ) -> None:
            path = Path(os.path.abspath(os.path.expanduser(mountpoint)))
            path = path.parent.resolve() / path.name
            self._environment.note_directory()
            try:
                mount_ours(timeout_ms)
            except StoreError as error:
                raise ValueError(str(error)) from None  # As Colab's own `mount` does.
            if path != self._layout.drive:
                self._link(path)
                links = {*self._links(), os.path.relpath(path, self._layout.content)}
                write_atomically(self._record, json.dumps(sorted(links)))
            print(f"Drive is at {mountpoint}{', and stays writable' if readonly else ''}.")

        @functools.wraps(colab_flush)
        def flush_and_unmount(*args: object, **kwargs: object) -> None:
            self._environment.note_directory()
            was_mounted = is_mounted(self._layout.drive)
            colab_flush(*args, **kwargs)
            if was_mounted and not self._requests.has_client:  # Mount again, or saves would stop.
                with logged(StoreError):
                    mount_ours()

        drive.mount, drive.flush_and_unmount = mount, flush_and_unmount
        for link in self._links():
            with logged(OSError, ValueError):  # The cell that uses the path will say so.
                self._link(self._layout.content / link)

    def _links(self) -> list[str]:
        return list(json.loads(self._record.read_bytes())) if self._record.exists() else []

    def _link(self, path: Path) -> None:
        try:
            if path.is_symlink():
                path.unlink()
            elif path.exists():
                path.rmdir()
            path.symlink_to(self._layout.drive)
        except OSError as error:
            raise ValueError(f"Drive cannot be put at {path}: {error.strerror}.") from None
