"""What is wrong on this runtime. Each warning is repeated for as long as its cause lasts."""

import logging
from collections.abc import Callable, Collection, Iterable

from colab_persist_ext.advice import Advice
from colab_persist_ext.base.locks import Lock
from colab_persist_ext.base.masking import Secrets

_log = logging.getLogger(__name__)


class Warnings:
    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._lock = Lock()  # Owns the next.
        self._standing: dict[tuple[str, str], Advice] = {}  # By kind and project.
        self.risks: Callable[[], Iterable[Advice]] = tuple  # Those that are worked out each time.

    def set(self, kind: str, *parts: object, project: str = "") -> None:
        text = Advice(*parts, kind=kind)
        with self._lock:
            if self._standing.get((kind, project)) != text:
                _log.warning("%s", text)
            self._standing[kind, project] = text

    def clear(self, kind: str, project: str = "") -> None:
        with self._lock:
            if self._standing.pop((kind, project), None):
                _log.info("The warning %s is over", f"{kind} {project}".strip())

    def projects_with(self, kinds: Collection[str]) -> list[str]:
        """An empty name stands for the whole runtime."""
        with self._lock:
            return [project for kind, project in self._standing if kind in kinds]

    def current(self) -> tuple[str, ...]:
        with self._lock:
            standing = list(self._standing.values())
        return tuple(self._secrets.mask([*standing, *self.risks()]))
