"""Colab can tag output, and later clear only that. Jupyter would clear the whole cell."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

Part = tuple[str, dict[str, Any]]  # The type and the content of a message.
_COLAB_ONLY = "application/vnd.colab-display-data+json"


class Tags:
    """Turns each piece of tagged output into a display, which an update can empty."""

    def __init__(self) -> None:
        self._active: set[str] = set()
        self._displays: dict[str, frozenset[str]] = {}
        self._hiding = False

    def reset(self) -> None:
        self._active.clear()
        self._displays.clear()

    @contextmanager
    def hiding(self) -> Iterator[None]:
        """Drop tagged output. Colab shows a captured command's output only while it runs."""
        self._hiding = True
        try:
            yield
        finally:
            self._hiding = False

    def translate(self, kind: str, content: dict[str, Any]) -> list[Part]:
        """What Jupyter must get in place of this message."""
        if change := (content.get("metadata") or {}).get("outputarea"):
            self._active.update(change.get("add_tags", ()))
            self._active.difference_update(change.get("remove_tags", ()))
        if kind == "display_data" and content["data"].keys() <= {_COLAB_ONLY}:
            return [] if change or content["data"] else [(kind, content)]
        if kind == "clear_output" and (tags := set(content.get("output_tags") or ())):
            cleared = [id for id, held in self._displays.items() if held >= tags]
            return [self._clear(id) for id in cleared]
        if not self._active or kind not in ("stream", "display_data"):
            return [(kind, content)]
        if self._hiding:
            return []
        if kind == "stream":
            content = {"data": {"text/plain": content["text"].removesuffix("\n")}, "metadata": {}}
        id = (content.get("transient") or {}).get("display_id") or uuid.uuid4().hex
        self._displays[id] = frozenset(self._active)
        return [("display_data", content | {"transient": {"display_id": id}})]

    def _clear(self, id: str) -> Part:
        del self._displays[id]
        return "update_display_data", {"data": {}, "metadata": {}, "transient": {"display_id": id}}
