"""Pages that a cell serves on a port. In a frame, their localhost would be the user's computer."""

import re
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from colab_persist_ext.protocol.records import PORT_MIME

_FRAMES = {
    "text/html": (
        # Gradio, Dash, and IPython's own IFrame.
        r"<iframe[^>]*?src=.http://(?:127\.0\.0\.1|localhost|0\.0\.0\.0)"
        r":(?P<port>\d+)(?P<path>[^\"']*)",
    ),
    "application/javascript": (
        r"proxyPort\((?P<port>\d+)",  # TensorBoard.
        r'(?s)proxyPort\(port.*\)\((?P<port>\d+), "(?P<path>[^"]*)"',  # Colab's own functions.
    ),
}
_HEIGHT = re.compile(r"""height\W{1,6}(\d+)|, "?(\d+)"?, (?:true|false), window""")
_MOST_CHARACTERS = 8192


def with_port_named(content: dict[str, Any]) -> dict[str, Any]:
    """If a display is a frame around a local port, replace it with one that names the port."""
    for mime, patterns in _FRAMES.items():
        text = content["data"].get(mime)
        for pattern in patterns if isinstance(text, str) and len(text) < _MOST_CHARACTERS else ():
            if found := re.search(pattern, text):
                height = _HEIGHT.search(text)
                page = {
                    "port": int(found["port"]),
                    "path": found.groupdict().get("path") or "/",
                    "height": int(height[1] or height[2]) if height else 600,
                }
                plain = f"A page is served on port {page['port']} of the runtime."
                return content | {"data": {PORT_MIME: page, "text/plain": plain}}
    return content


class GradioWatch:
    """Tells Gradio that it is not on Colab, where it would open a public tunnel unasked."""

    def install(self) -> None:
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "gradio.utils" else None
        if spec and spec.origin:
            spec.loader = _NotOnColab(name, spec.origin)
        return spec


class _NotOnColab(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module)["colab_check"] = lambda: False
