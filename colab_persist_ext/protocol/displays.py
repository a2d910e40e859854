"""What a cell has shown that a log cannot hold, such as its plots."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

Display = dict[str, Any]  # The content of a `display_data`.
_KEPT_CHARACTERS = 4 << 20
_NEEDS_ITS_KERNEL = ("application/vnd.jupyter.widget", "application/vnd.colab-persist")


class Displays:
    """Keeps the latest, each as it stands after its updates."""

    def __init__(self) -> None:
        self._kept: dict[object, tuple[Display, int]] = {}  # With their sizes.

    def add(self, kind: str, content: dict[str, Any]) -> None:
        if kind == "clear_output":
            self._kept.clear()
        elif _is_more_than_text(data := content.get("data", {})):
            key = (content.get("transient") or {}).get("display_id") or object()
            display = {"data": data, "metadata": content.get("metadata") or {}}
            if (size := sum(len(str(value)) for value in data.values())) <= _KEPT_CHARACTERS:
                self._kept[key] = display, size
            while sum(size for _, size in self._kept.values()) > _KEPT_CHARACTERS:
                del self._kept[next(iter(self._kept))]

    @property
    def kept(self) -> tuple[Display, ...]:
        return tuple(display for display, _ in self._kept.values())


def displays_in(journal: Path) -> tuple[Display, ...]:
    displays = Displays()
    with suppress(FileNotFoundError), journal.open("rb") as file:
        for line in file:
            if line.endswith(b"\n") and not line.startswith(b'["stream"'):
                displays.add(*json.loads(line))
    return displays.kept


def _is_more_than_text(data: dict[str, Any]) -> bool:
    """A table has itself as text too. A plot has at most a placeholder in angle brackets."""
    if data.keys() <= {"text/plain"} or any(mime.startswith(_NEEDS_ITS_KERNEL) for mime in data):
        return False
    is_placeholder = str(data.get("text/plain", "<")).startswith("<")
    return is_placeholder or any(mime.startswith("image/") for mime in data)
