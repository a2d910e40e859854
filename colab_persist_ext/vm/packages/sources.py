"""Where pip was told to look for a package, which pip itself does not record."""

import itertools
import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import urlsplit

from colab_persist_ext.base import logs
from colab_persist_ext.base.drafts import write_atomically
from colab_persist_ext.base.logs import logged

FILE = "package-sources.json"
_OPTIONS = {"-i": "--index-url", "-f": "--find-links"} | {
    name: name for name in ("--index-url", "--extra-index-url", "--find-links", "--trusted-host")
}
_INSTALL = re.compile(r"\bpip[\d.]*\b.*?\binstall\b((?:\\\n|[^\n;&|])*)")


def options_in(text: str, workspace: Path, content: Path) -> list[str]:
    """The index and link options of the pip commands in `text`, without credentials."""
    options: list[str] = []
    for arguments in _INSTALL.findall(text):
        with logged(ValueError, OSError):
            options += _options(
                shlex.split(arguments, comments=True), workspace, content, follow=True
            )
    return options


def remember(file: Path, names: Iterable[str], options: list[str]) -> None:
    known = read(file)
    if (sources := known | dict.fromkeys(names, options)) != known and (options or known):
        write_atomically(file, json.dumps(sources))


def read(file: Path) -> dict[str, list[str]]:
    return dict(json.loads(file.read_bytes())) if file.exists() else {}


def needs_files(options: Iterable[str]) -> bool:
    return any(option.startswith("--find-links=") and "://" not in option for option in options)


def without_credentials(url: str) -> str:
    """A URL without its login and its query, which is where a signed URL keeps its key."""
    parts = urlsplit(url)
    user, _, host = parts.netloc.rpartition("@")
    return f"{parts.scheme}://{'git@' if user == 'git' else ''}{host}{parts.path}"


def _options(words: list[str], workspace: Path, content: Path, follow: bool) -> Iterator[str]:
    words = [part for w in words for part in (w.split("=", 1) if w.startswith("--") else [w])]
    for name, value in itertools.pairwise([*words, ""]):
        if name == "--no-index":
            yield name
        elif name in ("-r", "--requirement") and follow:
            yield from _options(
                shlex.split(Path(value).read_text(), True), workspace, content, False
            )
        elif name in _OPTIONS and not re.search(r"[${]", value := os.path.expandvars(value)):
            if "://" in value:
                value = without_credentials(value)
            elif _OPTIONS[name] == "--find-links":
                is_ours = Path(value).absolute().is_relative_to(content)
                value = os.path.relpath(value, workspace) if is_ours else value
            if logs.hidden.mask(value) == value:
                yield f"{_OPTIONS[name]}={value}"
