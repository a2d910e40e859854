"""Moves variables in and out of a project's kernel: to the client, and to the checkpoint."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from colab_persist_ext.errors import TransferError
from colab_persist_ext.vm.layout import Layout
from colab_persist_ext.vm.records import Blob, Variables


class Namespace:
    def __init__(self, shell: Any, layout: Layout, project: str) -> None:
        self._shell = shell
        self._blobs = layout.blobs
        self._folder = layout.state(project) / "variables"
        self._loading = layout.project(project) / "loading-variables"

    def receive(self, inputs: Mapping[str, str]) -> None:
        for name, blob in inputs.items():
            from colab_persist_ext.vm.values import unpack

            self._shell.user_ns[name] = unpack(self._blobs / blob, name, self._shell.user_ns)

    def send(self, names: Sequence[str], python: Sequence[int]) -> dict[str, Blob]:
        if missing := [name for name in names if name not in self._shell.user_ns]:
            raise TransferError(
                f"The cell ran, but defined no {', '.join(map(repr, missing))}, so nothing was "
                "fetched. Correct the names after -o; a cell that only says pass can fetch them."
            )
        return {name: self._write(name, (python[0], python[1])) for name in names}

    def save(self, max_bytes: int, secrets: Sequence[str]) -> Variables:
        from colab_persist_ext.vm.values import save_namespace

        report = save_namespace(self._shell, self._folder, max_bytes=max_bytes, secrets=secrets)
        return Variables(report.names, report.skipped, report.saved_at)

    def load(self) -> Variables | None:
        if not self._folder.exists():
            return None
        if self._loading.exists():
            self._loading.unlink()
            return Variables(skipped={"all": "loading them crashed the kernel"})
        from colab_persist_ext.vm.values import load_namespace

        self._loading.touch()
        try:
            report = load_namespace(self._shell, self._folder)
        finally:
            self._loading.unlink()
        return Variables(report.names, report.skipped, report.saved_at)

    def _write(self, name: str, python: tuple[int, int]) -> Blob:
        from colab_persist_ext.vm.values import pack

        parcel = pack(name, self._shell.user_ns[name], python)
        path = self._blobs / f"out-{os.urandom(8).hex()}"
        with ThreadPoolExecutor(1) as pool, path.open("wb") as file:
            sha256 = pool.submit(parcel.digest)  # It takes as long as the writing.
            file.writelines(parcel.parts)
        return Blob(path.name, parcel.size, sha256.result())
