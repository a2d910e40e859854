"""Moves variables in and out of a project's kernel: to the client, and to the checkpoint."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from colab_persist_ext.advice import remedy
from colab_persist_ext.errors import TransferError
from colab_persist_ext.protocol.layout import Layout
from colab_persist_ext.protocol.records import Blob, CellRequest, Variables, output_lease
from colab_persist_ext.vm.agent.attendance import Attendance
from colab_persist_ext.vm.agent.unloaded import Unloaded
from colab_persist_ext.vm.values import load_namespace, pack, save_namespace, unpack


class Namespace:
    def __init__(self, shell: Any, layout: Layout, project: str) -> None:
        self._shell = shell
        self._blobs = layout.blobs
        self._folder = layout.variables(project)
        self._in_hand = layout.variable_in_hand(project)
        self.unloaded = Unloaded(shell)

    def receive(self, inputs: Mapping[str, str]) -> None:
        for name, blob in inputs.items():
            self._shell.user_ns[name] = unpack(self._blobs / blob, name, self._shell.user_ns)

    def send(self, cell: CellRequest) -> dict[str, Blob]:
        if missing := [name for name in cell.outputs if name not in self._shell.user_ns]:
            raise TransferError(
                f"The cell ran, but defined no {', '.join(map(repr, missing))}, so nothing was "
                "fetched.",
                remedy("Correct the names in {}. An empty cell can fetch them.", outputs=None),
            )
        return {name: self._write(name, cell) for name in cell.outputs}

    def save(self, max_bytes: int, secrets: Sequence[str], seconds: float) -> Variables:
        with Attendance(self._in_hand, seconds, {}) as attendance:
            report = save_namespace(
                self._shell,
                self._folder,
                max_bytes=max_bytes,
                secrets=secrets,
                unloaded=self.unloaded.current(),
                attend=attendance.attend,
            )
        return Variables(**vars(report))

    def load(self, seconds: float, refused: Mapping[str, str]) -> Variables:
        with Attendance(self._in_hand, seconds, refused) as attendance:
            report = load_namespace(self._shell, self._folder, attendance.attend)
        self.unloaded.remember(report.unloaded)
        return Variables(**vars(report))

    def _write(self, name: str, cell: CellRequest) -> Blob:
        major, minor = cell.client_python
        parcel = pack(name, self._shell.user_ns[name], (major, minor))
        path = self._blobs / f"{output_lease(cell.id)}-{os.urandom(8).hex()}"
        with ThreadPoolExecutor(1) as pool, path.open("wb") as file:
            sha256 = pool.submit(parcel.digest)  # It takes as long as the writing.
            file.writelines(parcel.parts)
        return Blob(path.name, parcel.size, sha256.result())
