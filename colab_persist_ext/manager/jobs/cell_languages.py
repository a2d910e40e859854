"""Which language a line of a cell is in, so that text which goes there can be quoted for it."""

import re
import shlex
from enum import Enum, auto

from colab_persist_ext.base.logs import logged

_CELL_MAGIC = re.compile(r"(?:[ \t]*(?:#.*)?\n)*%%(?P<header>.*)\n")
_HOLDS_PYTHON = re.compile(
    r"(colab_\w+|time|timeit|capture|prun|python3?)( .*)?|(writefile|file) .*\.py"
)
_HOLDS_SHELL = re.compile(r"(script +)?(bash|sh|shell)( .*)?|(writefile|file) .*\.sh")


class Language(Enum):
    PYTHON = auto()
    SHELL = auto()
    OTHER = auto()  # Also the inside of a string, whose language nobody can know.


def language_at(cell: str, line_start: int) -> Language:
    """`PYTHON` and `SHELL` mean that a statement of that language can begin on the line."""
    before = cell[:line_start]
    while magic := _CELL_MAGIC.match(before):
        header, before = magic["header"].strip(), before[magic.end() :]
        if _HOLDS_SHELL.fullmatch(header):
            return Language.SHELL if _ends_between_commands(before) else Language.OTHER
        if not _HOLDS_PYTHON.fullmatch(header):
            return Language.OTHER
    return Language.PYTHON if _ends_between_statements(before) else Language.OTHER


def _ends_between_commands(script: str) -> bool:
    with logged(ValueError):  # A quotation is still open.
        words = shlex.split(script, comments=True)
        # Quotes mean nothing in a here-document, and backticks are read before them.
        return not any("<<" in word for word in words) and script.count("`") % 2 == 0
    return False


def _ends_between_statements(code: str) -> bool:
    """Ask IPython, which takes a line for a magic only there."""
    from IPython.core.inputtransformer2 import TransformerManager

    with logged(SyntaxError, RuntimeError):
        python: str = TransformerManager().transform_cell(f"{code}%probe\n")
        return python.endswith("run_line_magic('probe', '')\n")
    return False
