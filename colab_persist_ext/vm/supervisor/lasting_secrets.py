"""Secrets that outlive a killed supervisor, whose successor would else save the files with them."""

import json
import mmap
from collections.abc import Iterable
from typing import Any

from colab_persist_ext.base import logs
from colab_persist_ext.base.locks import Lock
from colab_persist_ext.base.masking import Secrets


class LastingSecrets(Secrets):
    """Keeps a line of JSON for each secret in `memory`, which the guardian hands on.

    `values` are the user's own, which kernels are told so that they can mask them. What is `kept`
    is the supervisor's alone.
    """

    def __init__(self, memory: mmap.mmap) -> None:
        super().__init__()
        self._memory = memory
        self._lock = Lock()  # Owns the secrets and `memory`.
        self.kept: dict[str, Any] = {}
        self._own = Secrets()
        end = memory.rfind(b"\n", 0, memory.find(b"\0", 0)) + 1  # A kill may have cut a line short.
        memory.seek(end)
        for entry in map(json.loads, memory[:end].splitlines()):
            if isinstance(entry, str):
                super().add([entry])
            else:
                self._take(*entry)
        logs.hidden.add(self.values)

    def keep(self, name: str, value: Any, secrets: list[str]) -> None:
        """Hold `value`, which is JSON. Its `secrets` are kept out of logs and of saved files."""
        with self._lock:
            self._memory.write(json.dumps([name, value, secrets]).encode() + b"\n")
            self._take(name, value, secrets)

    def searched(self) -> tuple[str, ...]:
        return super().searched() + self._own.searched()

    def add(self, values: Iterable[str]) -> None:
        with self._lock:
            known = self.values
            super().add(values)
            logs.hidden.add(self.values)
            for value in set(self.values).difference(known):
                self._memory.write(json.dumps(value).encode() + b"\n")

    def _take(self, name: str, value: Any, secrets: list[str]) -> None:
        logs.hidden.add(secrets)
        self._own.add(secrets)
        self.kept[name] = value
