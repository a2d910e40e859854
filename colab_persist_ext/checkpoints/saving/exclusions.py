"""Which paths stay behind: caches, environments and credentials, unless the user says so."""

import functools
import os
import re
from collections.abc import Iterable
from pathlib import Path

from colab_persist_ext.checkpoints.saving.ignore_rules import (
    Rule,
    Rules,
    parse_patterns,
    read_ignore_file,
)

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


class Exclusions:
    """The rules for the folder `root`: the defaults, its `.colabignore`, then `patterns`.

    Patterns work as in `.gitignore`. The last that matches decides, and `!` brings a path back.
    """

    def __init__(self, root: Path, patterns: Iterable[str] = ()) -> None:
        self._root = root
        own = read_ignore_file(root / IGNORE_FILE)
        self._rules = Rules([*_default_rules(), *own, *parse_patterns(patterns)])

    def excludes(self, path: str, is_folder: bool = False) -> bool:
        """Whether `path` (relative, with slashes) is excluded. Its parents are not checked."""
        if (verdict := self._rules.verdict(path, is_folder)) is not None:
            return verdict
        if is_folder:
            markers = ("pyvenv.cfg", "conda-meta")
            return any(os.path.exists(f"{self._root}/{path}/{marker}") for marker in markers)
        return path.endswith("config") and self._is_git_config_with_credential(path)

    def _is_git_config_with_credential(self, path: str) -> bool:
        file = self._root / path
        try:
            if not _GIT_CONFIG.search(path) or not file.is_file():
                return False
            return bool(_GIT_CREDENTIAL.search(file.read_bytes()))
        except OSError:
            return True


@functools.cache
def _default_rules() -> list[Rule]:
    return parse_patterns(DEFAULT_PATTERNS)


def check_patterns(patterns: Iterable[str]) -> None:
    parse_patterns(patterns)
