"""Allocates, lists and releases local runtimes. Each is a folder, and a server that runs in it."""

import os
import secrets
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Self

from filelock import FileLock

from colab_persist_ext.errors import AllocationRefusedError
from colab_persist_ext.providers.base import Machine, Provider, ProviderOptions, SignIn, Usage
from colab_persist_ext.providers.hardware import Hardware
from colab_persist_ext.providers.local.disk import Disk, ServerRecord
from colab_persist_ext.providers.local.image import install_image


class LocalProvider(Provider):
    """Runtimes as local processes. The hardware asked for is recorded, and not provided."""

    stores = ("folder", "bucket")
    bills = False
    runs_here = True

    def __init__(self, home: Path) -> None:
        self._root = home / "runtimes"

    @classmethod
    def create(cls, options: ProviderOptions) -> Self:
        return cls(options.home)

    def check(self, hardware: Hardware) -> None:
        if os.name != "posix":
            raise AllocationRefusedError(
                "The local provider needs Linux or macOS. On Windows, run it in WSL, or use Colab."
            )

    def allocate(self, key: str, hardware: Hardware, timeout: float) -> Machine:
        self.check(hardware)
        self._root.mkdir(parents=True, exist_ok=True, mode=0o700)
        with FileLock(self._root / "allocation.lock"):
            return self.find(key, hardware) or self._boot(self._disk(key), hardware, timeout)

    def find(self, key: str, hardware: Hardware) -> Machine | None:
        return _machine(self._disk(key))

    def machines(self) -> list[Machine]:
        disks = (Disk(path) for path in sorted(self._root.glob("local-*")))
        return [machine for disk in disks if (machine := _machine(disk))]

    def release(self, endpoint: str) -> None:
        for path in self._root.glob("local-*"):
            if path.name == endpoint:
                Disk(path).destroy()

    def usage(self) -> Usage:
        return Usage(balance=None, hourly_rate=0.0)

    def sign_in(self, verify: bool = True) -> SignIn:
        return SignIn(False, False, None, "The local provider needs no sign-in.")

    def _disk(self, key: str) -> Disk:
        return Disk(self._root / f"local-{key.replace('-', '')[:12]}")

    def _boot(self, disk: Disk, hardware: Hardware, timeout: float) -> Machine:
        disk.destroy()  # Whatever an interrupted boot left behind.
        environment = install_image(disk)
        disk.write_record(ServerRecord(secrets.token_urlsafe(32), hardware))
        with disk.log.open("wb") as log:
            server = subprocess.Popen(
                [sys.executable, "-P", "-m", str(__package__), str(disk.path)],
                cwd=disk.root,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        threading.Thread(target=server.wait, daemon=True).start()  # Leaves no zombie.
        deadline = time.monotonic() + timeout
        while server.returncode is None and time.monotonic() < deadline:
            if machine := _machine(disk):
                return machine
            time.sleep(0.02)
        last_words = disk.log.read_text(errors="replace")[-1000:]
        disk.destroy()
        raise AllocationRefusedError(
            f"The local runtime did not start within {timeout:g} s. Check that jupyter_server "
            f"runs in this environment, or raise provision_seconds.\n{last_words}"
        )


def _machine(disk: Disk) -> Machine | None:
    record = disk.read_record()
    if record is None or record.process is None:
        return None
    if not record.is_running():
        disk.destroy()  # As on Colab, a machine that dies takes its processes and disk along.
        return None
    url = f"http://127.0.0.1:{record.port}"
    return Machine(disk.path.name, record.hardware, url, {"Authorization": f"token {record.token}"})
