"""Which paths stay behind: caches, environments and credentials, unless the user says so."""

import codecs
import glob
import os
import re
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path

from ..errors import InvalidRequestError

IGNORE_FILE = ".colabignore"
DEFAULT_PATTERNS = (
    # Caches and environments, which can be rebuilt.
    *("__pycache__/", ".ipynb_checkpoints/", ".cache/", ".mypy_cache/", ".pytest_cache/"),
    *(".ruff_cache/", ".tox/", ".nox/", ".venv/", "node_modules/"),
    # Unfinished files.
    "*.partial",
    # Credentials.
    *(".env*", "*.pem", "*.key", "*.p12", "*.pfx", "id_rsa", "id_dsa", "id_ecdsa", "id_ed25519"),
    *(".ssh/", ".aws/", ".gnupg/", "**/.config/gcloud/", ".netrc", ".pypirc", ".git-credentials"),
    *("kaggle.json", "credentials.json", "application_default_credentials.json"),
    *("client_secret*.json", "service[-_]account*.json"),
)

_GIT_CONFIG = re.compile(r"(?:^|/)(?:\.gitconfig|\.git/(?:modules/.+/)?config)\Z")
_GIT_CREDENTIAL = re.compile(
    rb"https?://[^/\s]+@|^\s*(?:extraheader|\w*password|\w*token)\s*=", re.IGNORECASE | re.MULTILINE
)
_GLOB_TOKEN = re.compile(r"(?<![^/])\*\*(?:/|\Z)|\*+|\[[!^]?+\]?+[^]]*\]|\\.|.", re.DOTALL)
_WILDCARDS = {"**/": "(?:.*/)?", "?": "[^/]"}


class Exclusions:
    """The rules for the folder `root`: the defaults, its `.colabignore`, then `patterns`.

    Patterns work as in `.gitignore`. The last that matches decides, and `!` brings a path back.
    """

    def __init__(self, root: Path, patterns: Iterable[str] = ()) -> None:
        self._root = root
        lines = [*DEFAULT_PATTERNS, *_read_ignore_file(root / IGNORE_FILE), *patterns]
        rules = [_Rule(line) for line in lines if line.strip() and not line.startswith("#")]
        self._for_folders = _compile(rules)
        self._for_files = _compile([rule for rule in rules if not rule.folders_only])

    def excludes(self, path: str, is_folder: bool = False) -> bool:
        """Judge `path` (relative, with slashes) alone: a walk must not enter excluded folders."""
        name = path.rpartition("/")[2]
        for excluded, by_path, regex in self._for_folders if is_folder else self._for_files:
            if regex.fullmatch(path if by_path else name):
                return excluded
        if is_folder:
            markers = ("pyvenv.cfg", "conda-meta")
            return any(os.path.exists(f"{self._root}/{path}/{marker}") for marker in markers)
        return name.endswith("config") and self._is_git_config_with_credential(path)

    def _is_git_config_with_credential(self, path: str) -> bool:
        file = self._root / path
        try:
            if not _GIT_CONFIG.search(path) or not file.is_file():
                return False
            return bool(_GIT_CREDENTIAL.search(file.read_bytes()))
        except OSError:
            return True


def check_patterns(patterns: Iterable[str]) -> None:
    for pattern in patterns:
        _Rule(pattern)


def pattern_for(path: str) -> str:
    """The pattern that matches this one path."""
    return "/" + glob.escape(path).replace("\\", "\\\\").replace(" ", "\\ ")


class _Rule:
    def __init__(self, line: str) -> None:
        pattern = re.sub(r"(?<!\\) +\Z", "", line)
        self.excluded = not pattern.startswith("!")
        self.folders_only = pattern.endswith("/")
        pattern = pattern.removeprefix("!").removesuffix("/")
        self.by_path = "/" in pattern
        # Git matches nothing for `./data`, which is never what was meant.
        pattern = pattern.removeprefix("./").removeprefix("/")
        self.regex = "".join(map(_translate, _GLOB_TOKEN.findall(pattern)))
        if "[" in pattern:
            try:
                if "[[:" in pattern:
                    raise re.error("write classes such as [:digit:] as ranges, such as 0-9")
                re.compile(self.regex)
            except re.error as error:
                raise InvalidRequestError(
                    f"The exclusion pattern {line!r} is not valid: {error.msg}. "
                    f"Correct it in the options or in {IGNORE_FILE}."
                ) from None


def _translate(token: str) -> str:
    if token in _WILDCARDS:
        return _WILDCARDS[token]
    if token == "**":
        return ".+"
    if token.startswith("*"):
        return "[^/]*"
    if token.startswith("[") and len(token) > 2:
        negated = token[1] in "!^"
        members = "-".join(map(re.escape, token[1 + negated : -1].split("-")))
        return f"(?!/)[{'^' if negated else ''}{members}]"
    return re.escape(token[-1])


def _compile(rules: list[_Rule]) -> list[tuple[bool, bool, re.Pattern[str]]]:
    """One regex for each run of like rules, the last run first."""
    runs = groupby(reversed(rules), lambda rule: (rule.excluded, rule.by_path))
    return [
        (excluded, by_path, re.compile("|".join(rule.regex for rule in run), re.DOTALL))
        for (excluded, by_path), run in runs
    ]


def _read_ignore_file(path: Path) -> list[str]:
    try:
        data = path.read_bytes()
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return data.decode("utf-16").splitlines()
        return data.decode("utf-8-sig", "surrogateescape").splitlines()
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (OSError, UnicodeError) as error:
        raise InvalidRequestError(
            f"Cannot read {path}: {error}. Save it as a UTF-8 text file, or remove it."
        ) from error
