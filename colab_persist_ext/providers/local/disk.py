"""A local runtime's folder, and the processes that belong to it."""

import json
import os
import shutil
import stat
import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from colab_persist_ext.base.drafts import write_atomically
from colab_persist_ext.base.logs import logged
from colab_persist_ext.base.processes import ProcessId, end_marked
from colab_persist_ext.providers.hardware import Hardware

MARKER = "COLAB_LOCAL_RUNTIME"


@dataclass(frozen=True)
class ServerRecord:
    """The provider writes the first two fields, and the server adds the rest once it listens."""

    token: str
    hardware: Hardware
    port: int | None = None
    process: ProcessId | None = None

    def is_running(self) -> bool:
        return self.process is not None and self.process.is_alive()


class Disk:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.root = path / "root"
        self.log = path / "server.log"
        # A short link to the runtime's `tmp`. A DataLoader puts sockets there, and a socket's path
        # has 104 bytes at most.
        self.short_tmp = Path("/tmp", f"colab-{zlib.crc32(bytes(path)):08x}-{path.name[-6:]}")
        self._record = path / "server.json"

    def read_record(self) -> ServerRecord | None:
        try:
            fields = json.loads(self._record.read_bytes())
        except FileNotFoundError:
            return None
        process = ProcessId(**fields["process"]) if fields["process"] else None
        return ServerRecord(
            fields["token"], Hardware(**fields["hardware"]), fields["port"], process
        )

    def write_record(self, record: ServerRecord) -> None:
        write_atomically(self._record, json.dumps(asdict(record)))

    def destroy(self) -> None:
        """End every process of the runtime but the caller, then wipe the folder.

        The record goes last, so that a server that destroys itself is listed until it is done.
        """
        if not self.path.exists():
            return
        record = self.read_record()
        roots = []
        if record and record.process and record.is_running():
            with suppress(psutil.NoSuchProcess):
                roots.append(psutil.Process(record.process.pid))
        end_marked(MARKER, str(self.path), roots)
        self.short_tmp.unlink(missing_ok=True)
        for folder, subfolders, _ in os.walk(self.path):
            for name in subfolders:
                _make_writable(Path(folder, name))
        for child in self.path.glob("*/"):
            shutil.rmtree(child, ignore_errors=True)
        shutil.rmtree(self.path, ignore_errors=True)


def _make_writable(folder: Path) -> None:
    with logged(OSError):
        if not folder.is_symlink():
            folder.chmod(stat.S_IRWXU)
