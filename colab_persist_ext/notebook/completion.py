"""Tab and Shift-Tab: the remote names in a remote cell, and our flags on a magic's line."""

import builtins
import keyword
import re
from argparse import Namespace
from collections.abc import Iterable
from typing import Any

from IPython.utils.tokenutil import token_at_cursor

from colab_persist_ext.base.logs import logged
from colab_persist_ext.errors import ColabPersistError
from colab_persist_ext.manager.session import SessionManager
from colab_persist_ext.notebook.arguments import Parser, split
from colab_persist_ext.notebook.context import NotebookContext
from colab_persist_ext.notebook.routing import CellRouter
from colab_persist_ext.presentation.flags import where_of
from colab_persist_ext.providers.hardware import GPUS, TPUS

_HEADER = re.compile(r"(?m)^[ \t]*%%?(colab_\w+)[ \t].*")
_CHOICES = {"--gpu": GPUS, "--tpu": TPUS}


class RemoteCompletion:
    """Asks the remote kernel. If none is running, it offers Python's built-in names."""

    def __init__(
        self, shell: Any, manager: SessionManager, context: NotebookContext, router: CellRouter
    ) -> None:
        self._shell, self._manager, self._context, self._router = shell, manager, context, router

    def install(self) -> None:
        if kernel := getattr(self._shell, "kernel", None):
            self._complete_here, self._inspect_here = kernel.do_complete, kernel.do_inspect
            kernel.do_complete, kernel.do_inspect = self._complete, self._inspect

    def _complete(self, code: str, cursor: int | None) -> Any:
        cursor = len(code) if cursor is None else cursor
        line = code[:cursor].rpartition("\n")[2]
        if (header := _HEADER.match(line)) and (parser := self._parser(header[1])):
            *_, before, word = re.split(r"\s+", line)
            flags = [flag for flag in parser.flags() if word.startswith("-")]
            if offers := _CHOICES.get(before, flags):
                return _reply(offers, word, cursor)
        if header or re.match(r"%%?(co|lo)\w*$", line) or not self._router.is_remote(code):
            return self._complete_here(code, cursor)
        with logged(ColabPersistError):
            if remote := self._manager.complete(_body(code), cursor, **self._where(code)):
                # The remote kernel has Jedi off, so its metadata calls every type "<unknown>".
                return remote | {"metadata": {}}
        word = re.split(r"[^\w.]", line)[-1]
        return _reply([*dir(builtins), *keyword.kwlist], word, cursor)

    def _inspect(self, code: str, cursor: int, detail: int = 0, *more: object) -> Any:
        name = token_at_cursor(code, cursor)
        if name.lstrip("%").startswith("colab_") or not self._router.is_remote(code):
            return self._inspect_here(code, cursor, detail, *more)
        with logged(ColabPersistError):
            if remote := self._manager.inspect(_body(code), cursor, detail, **self._where(code)):
                return remote
        if name in vars(builtins):
            return self._inspect_here(code, cursor, detail, *more)
        return {"status": "ok", "found": False, "data": {}, "metadata": {}}

    def _where(self, code: str) -> dict[str, Any]:
        options = Namespace(project=None, runtime=None)
        header = _HEADER.search(code)
        if header and "%%" in header[0] and (parser := self._parser(header[1])):
            words = split(header[0], self._shell.user_ns)[1:]
            options = parser.parse_known_args(words)[0]
        self._context.fill(options)
        return where_of(options)

    def _parser(self, magic: str) -> Parser | None:
        return getattr(self._shell.find_line_magic(magic), "parser", None)


def _body(code: str) -> str:
    """Turn the magic's line into a comment of the same length, so the cursor stays in place."""
    return code.replace("%%colab_", "# colab_", 1)


def _reply(offers: Iterable[str], word: str, cursor: int) -> dict[str, Any]:
    matches = sorted(offer for offer in offers if offer.startswith(word))
    span = {"cursor_start": cursor - len(word), "cursor_end": cursor}
    return {"status": "ok", "matches": matches, "metadata": {}, **span}
