"""Makes a remote cell's number, line numbers and syntax match what its notebook shows."""

import os
import re
from pathlib import Path
from typing import Any

from colab_persist_ext.protocol.layout import Layout

_COMMENTS_ABOVE_A_MAGIC = re.compile(r"\A(?:[ \t]*(?:#.*)?\n)+(?=%%)")
_CONTENT = re.compile(r"(?<![\w.~/)}\]-])/content(?![\w.-])")


class CellText:
    """Keeps a cell's leading empty lines and its number, both of which IPython would change."""

    def __init__(self, shell: Any, layout: Layout, project: str) -> None:
        self._shell, self._layout, self._project = shell, layout, project
        self._code = ""
        self._number: int | None = None
        self._labels: dict[str, str] = {}  # By the file name that a traceback would show.

    def install(self) -> None:
        shell = self._shell
        transform, cache, show = shell.transform_cell, shell.compile.cache, shell._showtraceback

        def transform_cell(raw: str) -> str:
            dropped = len(raw) - len(raw.lstrip("\n")) if raw == self._code else 0
            return "\n" * dropped + str(transform(raw))

        def cache_under_its_number(code: str, number: int = 0, raw_code: str | None = None) -> str:
            is_the_cell = self._number is not None and raw_code == self._code
            name: str = cache(code, self._number if is_the_cell else number, raw_code=raw_code)
            if is_the_cell:
                self._labels[name] = f"Cell In[{self._number}]"
            return name

        def show_traceback(kind: object, value: object, frames: list[str]) -> None:
            for name, label in self._labels.items():
                frames = [frame.replace(name, label) for frame in frames]
            show(kind, value, frames)

        shell.transform_cell, shell.compile.cache = transform_cell, cache_under_its_number
        shell._showtraceback = show_traceback
        if "shell" not in shell.magics_manager.magics["cell"]:
            shell.magics_manager.register_alias("shell", "bash", "cell")

    def prepare(self, code: str, number: int | None = None) -> str:
        """The code to run. IPython allows no comment, such as `#@title`, above a cell magic."""
        self._code, self._number = _COMMENTS_ABOVE_A_MAGIC.sub("", self._rehearsed(code)), number
        return self._code

    def _rehearsed(self, code: str) -> str:
        """On a local runtime, which has no /content, rewrite that path to a link.

        The link has the same name on every runtime, so the paths that variables hold stay valid.
        """
        links = os.environ.get("COLAB_CONTENT_LINKS")
        if not links or self._layout.tenant != self._project:
            return code
        link = Path(links, self._project)
        if link.resolve() != self._layout.content.resolve():
            link.parent.mkdir(parents=True, exist_ok=True)
            draft = link.with_suffix(f".{os.getpid()}")  # A sweep's trials come here together.
            draft.symlink_to(self._layout.content)
            draft.replace(link)
        return _CONTENT.sub(lambda _: str(link), code)
