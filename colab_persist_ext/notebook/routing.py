"""Decides, before IPython reads a cell, which of its lines run here and which on the runtime."""

import re
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from colab_persist_ext.manager.results import QueuedCell
from colab_persist_ext.notebook.context import NotebookContext
from colab_persist_ext.notebook.queued import key_of, requests_behind

_HEADED = re.compile(
    r"(?P<comments>(?:[ \t]*(?:#.*)?\r?\n)*)[ \t]*%%(?P<magic>colab_\w+|local)\b(?P<rest>.*)\n?"
)
_OUR_LINE = re.compile(r"%colab_|%\w+_ext\s+colab_persist_ext|%config\s+SessionManager|\?+%*colab_")
_AUTO = re.compile(r"%colab_auto\b(?P<off>[^#]*--off)?")
_HELP = re.compile(r"\s*(?:(?P<a>\?{1,2})([\w.]+)|([\w.]+)(?P<b>\?{1,2}))\s*")


class CellRouter:
    def __init__(self, shell: Any, context: NotebookContext) -> None:
        self._shell, self._context = shell, context
        self._transform = shell.transform_cell
        self._split_cell = ""

    def install(self) -> None:
        self._shell.transform_cell = lambda raw: self._transform(self._route(raw))

    def is_remote(self, cell: str) -> bool:
        if headed := _HEADED.match(cell):
            return headed["magic"] != "local"
        return self._context.is_automatic

    def take_over_running_cell(self) -> None:
        """Send off the rest of the cell that has just run %colab_auto.

        IPython has already parsed those lines as local code, so it is made to skip them.
        """
        shell = self._shell
        raw = self._request().get("code") or shell.history_manager.input_hist_raw[-1]
        lines = raw.splitlines(keepends=True)
        at = next((n for n, line in enumerate(lines, 1) if _AUTO.match(line)), len(lines))
        if raw == self._split_cell or not _has_code("".join(lines[at:])):
            return

        async def skip(*args: object, **kwargs: object) -> bool:
            return False

        def stop_skipping() -> None:
            del shell.run_code
            shell.events.unregister("post_execute", stop_skipping)

        exec(self._transform(self._split("\n" * at + "".join(lines[at:]))), shell.user_ns)
        shell.run_code = skip
        shell.events.register("post_execute", stop_skipping)

    def _route(self, raw: str) -> str:
        stack = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
        if "run_code" in stack:  # A magic is running code of its own.
            return raw
        if headed := _HEADED.match(raw):
            body, first_line = raw[headed.end() :], headed[0].count("\n") + 1
            if headed["magic"] == "colab_run":
                return f"%%colab_run --first-line={first_line} --is-last{headed['rest']}\n{body}"
            if headed["magic"] != "local" or "local" in self._shell.magics_manager.magics["cell"]:
                return raw[headed.end("comments") :]
            return body if body.lstrip().startswith("%%") else "#\n" * (first_line - 1) + body
        if _is_an_editors(self._request()) or not self._context.is_automatic:
            return raw
        self._split_cell = raw
        return self._split(raw)

    def _split(self, raw: str) -> str:
        """Rewrite a cell so that our magics run here, and the lines between them remotely."""
        program, is_remote, runs = [], True, list(_runs(raw))
        for number, text, is_ours in runs:
            if is_remote and not is_ours and _has_code(text):
                flags = f"--first-line={number} --automatic"
                flags += " --is-last" * (number == runs[-1][0])
                text = f"get_ipython().run_cell_magic('colab_run', {flags!r}, {text!r})\n"
            elif is_ours and (auto := _AUTO.match(text)):
                is_remote = not auto["off"]
            program.append(text)
        return "".join(program)

    def _request(self) -> dict[str, Any]:
        kernel = getattr(self._shell, "kernel", None)
        return dict(kernel.get_parent("shell").get("content", {})) if kernel else {}


def queued_cells(context: NotebookContext, kernel: Any) -> Iterator[QueuedCell]:
    """The cells that wait behind the running one, up to the first that needs this computer."""
    number, retries = context.caller.cell_number or 0, context.defaults["retries"]
    for ahead, request in enumerate(requests_behind(kernel), 1):
        content = request["content"]
        code = content.get("code", "")
        is_ours = _HEADED.match(code) or any(is_ours for *_, is_ours in _runs(code))
        if is_ours or help_wanted(code) or _is_an_editors(content):
            return
        if _has_code(code):
            yield QueuedCell(key_of(request), code, number + ahead, retries)


def help_wanted(cell: str) -> tuple[str, int] | None:
    """The name and the level of detail, if the cell is only `name?`."""
    found = _HELP.fullmatch(cell)
    return (found[2] or found[3], len(found["a"] or found["b"]) - 1) if found else None


def _runs(raw: str) -> Iterator[tuple[int, str, bool]]:
    """A cell's parts, each as its first line's number, its text, and whether it is ours."""
    lines, start = raw.splitlines(keepends=True), 0
    for n, line in enumerate(lines):
        if _OUR_LINE.match(line) and not _is_inside_text(before := "".join(lines[start:n])):
            yield start + 1, before, False
            yield n + 1, line, True
            start = n + 1
    yield start + 1, "".join(lines[start:]), False


def _is_an_editors(request: dict[str, Any]) -> bool:
    return bool(request.get("silent")) or request.get("store_history") is False


def _has_code(text: str) -> bool:
    return any(line.strip() and not line.lstrip().startswith("#") for line in text.splitlines())


def _is_inside_text(before: str) -> bool:
    """Whether the line after `before` lies in a string, or in the body of a cell magic."""
    is_a_magics_body = re.match(r"(?:\s*#.*\n)*\s*%%", before)
    return bool(is_a_magics_body or before.count('"""') % 2 or before.count("'''") % 2)
