"""Turns a magic's line into options, or into a one-line usage error."""

import argparse
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from IPython.utils.text import DollarFormatter

from colab_persist_ext.errors import InvalidRequestError
from colab_persist_ext.presentation.flags import Flags, add_flags, near_flag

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
    """Split a line into words. Outside quotes, `$name` and `{name}` come from `namespace`."""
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
    """A magic's flags. With `takes_arguments`, whatever follows `--` belongs to a script."""

    def __init__(self, magic: str, *flags: Flags, takes_arguments: bool = False) -> None:
        super().__init__(prog=magic, add_help=False, allow_abbrev=False)
        self._takes_arguments = takes_arguments
        add_flags(self, flags)

    def parse(self, words: list[str]) -> argparse.Namespace:
        end = words.index("--") if self._takes_arguments and "--" in words else len(words)
        options, unknown = self.parse_known_args(words[:end])
        if unknown:
            if hint := near_flag(unknown[0], self.flags()):
                raise InvalidRequestError(hint)
            problem = f"Unrecognized arguments: {' '.join(unknown)}"
            if getattr(options, "script", None):
                problem += ". A script's own go after --, and lists of names take no spaces"
            self.error(problem)
        options.arguments = words[end + 1 :]
        return options

    def error(self, message: str) -> NoReturn:
        usage = " ".join(self.format_usage().split()).removeprefix("usage: ")
        raise InvalidRequestError(f"{message[0].upper()}{message[1:]}. Use {usage}")

    def flags(self) -> list[str]:
        """The spellings that a user may type, for completion and hints."""
        shown = (action for action in self._actions if action.help != argparse.SUPPRESS)
        return [flag for action in shown for flag in action.option_strings]
