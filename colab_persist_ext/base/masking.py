"""Keeping secrets out of output, even when one is split between two writes."""

from collections.abc import Iterable
from dataclasses import is_dataclass, replace
from typing import Any

from colab_persist_ext.advice import Advice

MASK = "[secret]"
# Shorter values turn up by chance, and would blank out innocent text or leave out innocent files.
_SHORTEST_MASKED = 4
_SHORTEST_SEARCHED = 8


class Secrets:
    def __init__(self) -> None:
        self.values: tuple[str, ...] = ()

    def add(self, values: Iterable[str]) -> None:
        new = {value for value in values if len(value) >= _SHORTEST_MASKED}
        self.values = tuple(sorted({*self.values, *new}, key=len, reverse=True))

    def searched(self) -> tuple[str, ...]:
        """The secrets that are long enough to keep a file or a variable out of a checkpoint."""
        return tuple(value for value in self.values if len(value) >= _SHORTEST_SEARCHED)

    def mask(self, value: Any) -> Any:
        """A copy of a string, a record or JSON, without the secrets."""
        if isinstance(value, Advice):
            return Advice(*map(self.mask, value.parts), kind=value.kind)
        if isinstance(value, str):
            for secret in self.values:
                value = value.replace(secret, MASK)
        elif self.values and isinstance(value, dict):
            return {key: self.mask(item) for key, item in value.items()}
        elif self.values and isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(self.mask, value))
        elif self.values and is_dataclass(value) and not isinstance(value, type):
            return replace(value, **self.mask(vars(value)))
        return value


class StreamMask:
    """Masks one stream, holding back any ending that could be the start of a secret."""

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._held = ""

    def feed(self, text: str) -> str:
        masked: str = self._secrets.mask(self._held + text)
        cut = len(masked)
        for secret in self._secrets.values:
            starts = range(max(len(masked) - len(secret) + 1, 0), cut)
            cut = next((start for start in starts if secret.startswith(masked[start:])), cut)
        self._held = masked[cut:]
        return masked[:cut]

    def drain(self) -> str:
        held, self._held = self._held, ""
        return held
