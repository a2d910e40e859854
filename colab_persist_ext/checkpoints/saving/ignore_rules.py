"""Patterns as in `.gitignore`, and the one reader of the files that hold them.

pathspec is not used: a runtime may lack it, and it is many times slower for each file.
"""

import codecs
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path

from colab_persist_ext.errors import InvalidRequestError

_GLOB_TOKEN = re.compile(
    r"(?<![^/])\*\*(?:/|\Z)|\*+|\[[!^]?+\]?+(?:\[:\w+:\]|[^]])*\]|\\.|.", re.DOTALL
)
_MEMBER = re.compile(r"\[:(\w+):\]|\\?(.)", re.DOTALL)
_WILDCARDS = {"**/": "(?:.*/)?", "?": "[^/]", "**": ".+"}
_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "lower": "a-z",
    "upper": "A-Z",
    "digit": "0-9",
    "xdigit": "0-9A-Fa-f",
    "blank": r" \t",
    "space": r" \t-\r",
    "cntrl": r"\x00-\x1f\x7f",
    "graph": "!-~",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
}
# Escapes that mean something come first, so that only the other backslashes are captured.
_BACKSLASH = re.compile(r"\\[][#!?\\ ]|(?<![^/!])\\\*|(\\)")
_UTF16_LINES = re.compile(rb"^(?:\xff\xfe)?((?:[^\0]\0)+)", re.MULTILINE)
_NARROW_LINE_END = re.compile(rb"\r\n|[^\0]\n\Z")
_UNREADABLE = re.compile("[\0\ufffd]")


class Rule:
    def __init__(self, pattern: str) -> None:
        self.excluded = not pattern.startswith("!")
        self.folders_only = pattern.endswith("/")
        pattern = pattern.removeprefix("!").removesuffix("/")
        self.by_path = "/" in pattern
        # Git matches nothing for `./data`, which is never what was meant.
        pattern = pattern.removeprefix("./").removeprefix("/")
        self.regex = "".join(map(_translate, _GLOB_TOKEN.findall(pattern)))
        if "[" in pattern:
            re.compile(self.regex)


class Rules:
    """The last rule that matches decides, and `!` brings a path back."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        rules = list(rules)
        self._for_folders = _compile(rules)
        self._for_files = _compile([rule for rule in rules if not rule.folders_only])

    def verdict(self, path: str, is_folder: bool) -> bool | None:
        """Whether `path` (relative, with slashes) is excluded. None if no rule matches."""
        name = path.rpartition("/")[2]
        for excluded, by_path, regex in self._for_folders if is_folder else self._for_files:
            if regex.fullmatch(path if by_path else name):
                return excluded
        return None


def parse_patterns(patterns: Iterable[str], where: str = "the exclude setting") -> list[Rule]:
    return [rule for pattern in patterns for rule in _parse(pattern, where)]


def read_ignore_file(path: Path) -> list[Rule]:
    """The rules in an ignore file, or none if the file does not exist."""
    try:
        text = _decode(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise InvalidRequestError(
            f"Cannot read {path}: {error.strerror}. Make it a readable text file, or remove it."
        ) from error
    rules: list[Rule] = []
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        line, where = line.removeprefix("\ufeff"), f"{path}, line {number}"
        # In a comment, only a NUL matters: the lines after it may have been split wrongly.
        if "\0" in line or (_UNREADABLE.search(line) and not line.startswith("#")):
            raise InvalidRequestError(
                f"{where} is not UTF-8 text. Type that line again, and save the file as UTF-8."
            )
        rules += _parse(line, where)
    return rules


def _decode(data: bytes) -> str:
    """Decode UTF-8, UTF-16 or a mix, which PowerShell's `>>` makes of a UTF-8 file."""
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if is_wide and not _NARROW_LINE_END.search(data):
        return data.decode("utf-16", "replace")
    narrowed = _UTF16_LINES.sub(lambda run: run[1].decode("utf-16-le").encode(), data)
    return narrowed.decode("utf-8", "replace")


def _parse(line: str, where: str) -> Iterator[Rule]:
    pattern = re.sub(r"(?<!\\)[ \t]+\Z", "", line)
    if not pattern.strip() or pattern.startswith("#"):
        return
    # `data\raw` is `dataraw` to Git, and `data/raw` to whoever typed it on Windows. Both count.
    as_typed = _BACKSLASH.sub(lambda found: "/" if found[1] else found[0], pattern)
    try:
        yield from map(Rule, {pattern, as_typed})
    except re.error as error:
        raise InvalidRequestError(
            f"The pattern {line!r} in {where} is not valid: {error.msg}. Correct it."
        ) from None


def _translate(token: str) -> str:
    if token in _WILDCARDS:
        return _WILDCARDS[token]
    if token.startswith("*"):
        return "[^/]*"
    if token.startswith("[") and len(token) > 2:
        negated = token[1] in "!^"
        members = _MEMBER.sub(_translate_member, token[1 + negated : -1])
        return f"(?!/)[{'^' if negated else ''}{members}]"
    return re.escape(token[-1])


def _translate_member(member: re.Match[str]) -> str:
    if member[1] is None:
        return "-" if member[0] == "-" else re.escape(member[2])
    if member[1] not in _CLASSES:
        raise re.error(f"there is no class {member[0]}")
    return _CLASSES[member[1]]


def _compile(rules: list[Rule]) -> list[tuple[bool, bool, re.Pattern[str]]]:
    """One regex for each run of like rules, the last run first."""
    runs = groupby(reversed(rules), lambda rule: (rule.excluded, rule.by_path))
    return [
        (excluded, by_path, re.compile("|".join(rule.regex for rule in run), re.DOTALL))
        for (excluded, by_path), run in runs
    ]
