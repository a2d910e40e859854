"""Secrets that outlive a killed supervisor, whose successor would else save the files with them."""

import json
import mmap
from collections.abc import Iterable

from colab_persist_ext.base import logs
from colab_persist_ext.base.locks import Lock
from colab_persist_ext.base.masking import Secrets


class LastingSecrets(Secrets):
    """Keeps a line of JSON for each secret in `memory`, which the guardian hands on."""

    def __init__(self, memory: mmap.mmap) -> None:
        super().__init__()
        self._memory = memory
        self._lock = Lock()  # Owns the secrets and `memory`.
        end = memory.rfind(b"\n", 0, memory.find(b"\0", 0)) + 1  # A kill may have cut a line short.
        memory.seek(end)
        super().add(map(json.loads, memory[:end].splitlines()))
        logs.hidden.add(self.values)

    def add(self, values: Iterable[str]) -> None:
        with self._lock:
            known = self.values
            super().add(values)
            logs.hidden.add(self.values)
            for value in set(self.values).difference(known):
                self._memory.write(json.dumps(value).encode() + b"\n")
