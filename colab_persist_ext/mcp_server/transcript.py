"""A cell's output, cut down to what fits into a model's context."""

import base64
import re
import threading
from typing import Any

from mcp.types import ImageContent

from colab_persist_ext.events import Output

_HEAD_CHARACTERS = 8_000
_TAIL_CHARACTERS = 24_000
_MAX_IMAGES = 6
_MAX_IMAGE_BYTES = 1 << 20
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def readable(text: str) -> str:
    """Text as a terminal would end up showing it: no colours, and only a bar's last state."""
    lines = _ESCAPES.sub("", text).split("\n")
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)


class Transcript:
    """Keeps the start and the end of the text, and the latest images."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._head = self._tail = ""
        self._omitted = 0
        self._line = ""  # The unfinished last line, which a carriage return may yet replace.
        self._images: list[ImageContent] = []

    def add(self, output: Output) -> None:
        content = output.content
        match output.kind:
            case "stream":
                self.write(content["text"])
            case "error":
                self.write("\n".join(content["traceback"]) + "\n")
            case "display_data" | "update_display_data" | "execute_result":
                self._display(content["data"])
            case "page":
                self._display(content)

    def write(self, text: str) -> None:
        with self._lock:
            whole, end, line = (self._line + text).rpartition("\n")
            text, self._line = readable(whole + end), readable(line) + "\r" * line.endswith("\r")
            if len(self._line) > _HEAD_CHARACTERS:
                text, self._line = text + self._line, ""
            room = _HEAD_CHARACTERS - len(self._head)
            self._head += text[:room]
            tail = self._tail + text[room:]
            self._omitted += max(len(tail) - _TAIL_CHARACTERS, 0)
            self._tail = tail[-_TAIL_CHARACTERS:]

    def since(self, cursor: int) -> tuple[str, int]:
        """The text from character `cursor` on, and a cursor to just after its last whole line."""
        with self._lock:
            tail_start = len(self._head) + self._omitted
            missed = min(self._omitted, tail_start - cursor)
            gap = f"\n[{missed:,} characters left out]\n" if missed > 0 else ""
            text = self._head[cursor:] + gap + self._tail[max(cursor - tail_start, 0) :]
            return text + self._line.rstrip("\r"), tail_start + len(self._tail)

    def images(self) -> list[ImageContent]:
        return list(self._images)

    def _display(self, bundle: dict[str, Any]) -> None:
        if text := bundle.get("text/markdown") or bundle.get("text/plain"):
            self.write(f"{text}\n")
        if kind := next((kind for kind in _IMAGE_TYPES if kind in bundle), None):
            self._keep_image(kind, bundle[kind])

    def _keep_image(self, kind: str, encoded: Any) -> None:
        try:
            image = base64.b64decode(encoded)
        except (TypeError, ValueError):
            self.write("[An image that is not valid base64 was left out.]\n")
            return
        if len(image) > _MAX_IMAGE_BYTES:
            self.write("[An image over 1 MiB was left out. Save it, and use download_files.]\n")
            return
        if len(self._images) == _MAX_IMAGES:
            self.write(f"[An earlier image was left out: only the last {_MAX_IMAGES} are kept.]\n")
        # Encoded again, since kernels add line breaks that strict clients refuse.
        fresh = ImageContent(type="image", data=base64.b64encode(image).decode(), mime_type=kind)
        self._images = [*self._images, fresh][-_MAX_IMAGES:]
