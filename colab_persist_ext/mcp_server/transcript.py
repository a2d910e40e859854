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


class Transcript:
    """Keeps the start and the end of the text, and the latest images."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._head = self._tail = ""
        self._omitted = 0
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
        text = _ESCAPES.sub("", text)
        with self._lock:
            room = _HEAD_CHARACTERS - len(self._head)
            self._head += text[:room]
            tail = self._tail + text[room:]
            self._omitted += max(len(tail) - _TAIL_CHARACTERS, 0)
            self._tail = tail[-_TAIL_CHARACTERS:]

    def text(self) -> str:
        with self._lock:
            gap = f"\n[{self._omitted:,} characters left out]\n" if self._omitted else ""
            return self._head + gap + self._tail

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
