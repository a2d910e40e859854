"""Mounts Drive again when the mount has dropped and no client has mended it.

It uses the credentials that the runtime already has, and can neither ask for consent nor give it.
"""

import logging
import queue
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from colab_persist_ext.base.logs import logged, timed
from colab_persist_ext.errors import ColabPersistError, StoreError
from colab_persist_ext.protocol import calls
from colab_persist_ext.stores.base import Storage
from colab_persist_ext.stores.drive_mount import MOUNTING_KERNEL
from colab_persist_ext.vm.kernels import Kernel

_FIRST_PAUSE_SECONDS = 15  # A client goes first, since it can also renew the credentials.
_LONGEST_PAUSE_SECONDS = 1800
_MOUNT_SECONDS = 30  # Clients' calls wait for as long, since they share the kernel.
_log = logging.getLogger(__name__)


class _MountingKernel(Kernel):
    def mount(self) -> None:
        """Colab's `mount` waits for a client to say that the credentials are in place."""
        deadline = time.monotonic() + 4 * _MOUNT_SECONDS

        def answer() -> None:
            if time.monotonic() > deadline:
                raise StoreError("The kernel that mounts Drive does not answer.")
            with suppress(queue.Empty):
                while message := client.get_iopub_msg(timeout=0):
                    if id := message["metadata"].get("colab_msg_id"):
                        reply = {"value": {"type": "colab_reply", "colab_msg_id": id}}
                        client.stdin_channel.send(client.session.msg("input_reply", reply))

        with self._client() as client:
            client.wait_for_ready(_MOUNT_SECONDS)  # What is published before then is missed.
            self.call(calls.Mount(_MOUNT_SECONDS), answer)


@dataclass
class Remounter:
    """The thread that runs `tick` owns its fields."""

    _home: Path
    _storage: Storage
    _pause: float = 0
    _due: float = 0

    def tick(self) -> None:
        if not self._storage.needs_mount or self._storage.state() != "broken":
            self._pause = 0
        elif not self._pause or time.monotonic() >= self._due:
            kernel = _MountingKernel.recorded_in(self._home / MOUNTING_KERNEL)
            if self._pause and kernel and kernel.is_alive():
                with logged(ColabPersistError, RuntimeError), timed(_log, "Mounting Drive again"):
                    kernel.mount()
            self._pause = min(2 * self._pause or _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
            self._due = time.monotonic() + self._pause
