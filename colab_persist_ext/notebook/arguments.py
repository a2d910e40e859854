"""Turns a magic's line into options, or into a one-line usage error."""

import argparse
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from IPython.utils.text import DollarFormatter

from colab_persist_ext.errors import InvalidRequestError
from colab_persist_ext.presentation.options import add_hardware

# A quote counts only at the start of a word or a value, and a backslash never does, so that
# C:\Users\O'Brien\ arrives as it was typed.
_WORD = re.compile(
    r"""(?P<comment>\#.*)
      | (?P<flag>--?[\w-]+=)? (?P<quote>["']) (?P<quoted>.*?) (?P=quote) (?=\s|$)
      | (?P<unclosed>(?:--?[\w-]+=)?["'].*)
      | \S+""",
    re.VERBOSE,
)


def split(line: str, namespace: Mapping[str, Any]) -> list[str]:
    """`$name` and `{name}` are filled in from `namespace`, except between quotes."""
    words = []
    for word in _WORD.finditer(line):
        if word["unclosed"]:
            raise InvalidRequestError(f"The quote in {word[0]} is never closed. Close it.")
        if word["quote"]:
            words.append((word["flag"] or "") + word["quoted"])
        elif not word["comment"]:
            words.append(_expand(word[0], namespace))
    return words


def _expand(word: str, namespace: Mapping[str, Any]) -> str:
    if not {"$", "{"} & set(word):
        return word
    try:
        return str(DollarFormatter().vformat(word, [], dict(namespace)))
    except Exception:  # As in any magic, what names no variable stays as it is.
        return word


class Parser(argparse.ArgumentParser):
    def __init__(self, magic: str) -> None:
        super().__init__(prog=magic, add_help=False, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        usage = " ".join(self.format_usage().split()).removeprefix("usage: ")
        raise InvalidRequestError(f"{message[0].upper()}{message[1:]}. Use {usage}")

    def option(self, *names: str, **details: Any) -> "Parser":
        self.add_argument(*names, **details)
        return self

    def flag(self, name: str, help: str) -> "Parser":
        return self.option(name, action="store_true", help=help)

    def runtime(self) -> "Parser":
        return self.option("-r", "--runtime", help="the runtime's name")

    def project(self) -> "Parser":
        return self.option("-p", "--project", help="the project's name")

    def checkpoint(self) -> "Parser":
        return self.option("--at", metavar="ID", help="read this checkpoint")

    def source(self) -> "Parser":
        return self.option(
            "--source", metavar="DIR", help="a local project to mirror into the workspace"
        )

    def secrets(self) -> "Parser":
        return self.listing(
            "--secret", metavar="NAME", help="environment variables to pass, masked"
        )

    def listing(self, flag: str, metavar: str = "a,b", **details: Any) -> "Parser":
        return self.option(
            flag, type=_names, action="extend", default=[], metavar=metavar, **details
        )

    def flags(self) -> list[str]:
        shown = (action for action in self._actions if action.help != argparse.SUPPRESS)
        return [flag for action in shown for flag in action.option_strings]

    def hardware(self) -> "Parser":
        add_hardware(self)
        return self


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]
