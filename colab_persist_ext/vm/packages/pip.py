"""Records what pip installed on top of the image, and installs it on the next runtime."""

import json
import logging
import os
import re
import shutil
import site
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from colab_persist_ext.base.drafts import write_atomically
from colab_persist_ext.base.locks import Lock, Rank
from colab_persist_ext.base.logs import logged, timed
from colab_persist_ext.errors import CheckpointError, NewerFormatError
from colab_persist_ext.vm.packages import sources

VERSION = 1

_EDITABLE = "-e "
_WORKSPACE = "${COLAB_WORKSPACE}"
_PIP_SECONDS = 1800
_installing = Lock(Rank.PACKAGES, purpose="another project's packages to be installed")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PackageReport:
    """What `reinstall` installed, and why it could not install each of the others."""

    installed: tuple[str, ...]
    failed: dict[str, str]


@dataclass(frozen=True)
class _Entry:
    requirement: str
    # Not installed on this runtime yet, so its absence does not mean that the user removed it.
    pending: bool = False

    @property
    def needs_files(self) -> bool:
        return self.requirement.startswith(_EDITABLE) or _WORKSPACE in self.requirement

    def requirement_in(self, workspace: Path) -> str:
        return self.requirement.replace(_WORKSPACE, workspace.resolve().as_uri())


def installed() -> dict[str, str]:
    """Each package of this interpreter by normalised name, with a requirement that reinstalls it.

    `importlib.metadata` would parse every package's whole description to find two lines.
    """
    found: dict[str, str] = {}
    for path in metadata_paths():
        with logged(OSError, ValueError, LookupError):  # pip may be halfway through it.
            name, requirement = _describe(path)
            found.setdefault(name, requirement)
    return found


def record(baseline: Mapping[str, str], file: Path, workspace: Path) -> None:
    """Write down what differs from `baseline`, which is `installed()` on the untouched image."""
    try:
        before = _read(file)
    except CheckpointError:
        before = {}
    entries = {name: entry for name, entry in before.items() if entry.pending}
    roots = "|".join(re.escape(p.as_uri()) for p in (workspace.resolve(), workspace.absolute()))
    for name, requirement in installed().items():
        if requirement != baseline.get(name):
            entries[name] = _Entry(re.sub(rf"(?:{roots})(?=[/#]|$)", _WORKSPACE, requirement))
    if entries != before:
        _write(file, entries)


def reinstall(
    file: Path, workspace: Path, *, editable: bool | None = None, try_uv: bool = False
) -> PackageReport:
    """Install what `file` lists and this interpreter lacks.

    `editable=True` takes only the packages that need the workspace's files: editable ones, and
    any other that was installed from there. False takes only the rest. Calls of this and of
    `record` for one file must not overlap.
    """
    before, present = _read(file), installed()
    entries = {
        name: replace(entry, pending=present.get(name) != entry.requirement_in(workspace))
        for name, entry in before.items()
    }
    if entries != before:
        _write(file, entries)
    options_for = sources.read(file.with_name(sources.FILE))
    groups: dict[tuple[str, ...], dict[str, str]] = {}
    for name, entry in entries.items():
        options = tuple(options_for.get(name, ()))
        needs_files = entry.needs_files or sources.needs_files(options)
        if entry.pending and editable in (None, needs_files):
            groups.setdefault(options, {})[name] = entry.requirement_in(workspace)
    wanted = [name for group in groups.values() for name in group]
    failed: dict[str, str] = {}
    for options, group in groups.items():
        if try_uv and not options and _run_uv(list(group.values())):
            continue
        failed |= install_what_can_be(
            group, partial(_run_pip, options=options, workspace=workspace)
        )
    done = {name: replace(entries[name], pending=False) for name in wanted if name not in failed}
    if done:
        _write(file, entries | done)
    return PackageReport(tuple(done), failed)


def site_folders() -> list[str]:
    """The folders of installed packages, in the order of import."""
    user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    on_path = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    return list(dict.fromkeys([*user, *on_path, *site.getsitepackages()]))


def metadata_paths() -> Iterator[Path]:
    for folder in site_folders():
        with logged(OSError):
            for name in sorted(os.listdir(folder)):
                # pip renames a package to ~ackage while it removes it.
                if name.endswith((".dist-info", ".egg-info", ".egg-link")) and name[0] != "~":
                    yield Path(folder, name)


def _describe(path: Path) -> tuple[str, str]:
    if path.suffix == ".egg-link":  # An editable install of a project that has only setup.py.
        project = Path(*path.read_text().splitlines()).resolve()
        return normalise(path.stem), f"{_EDITABLE}{project.as_uri()}"
    name, version = _name_and_version(path)
    try:
        origin = json.loads((path / "direct_url.json").read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return name, f"{name}=={version}"
    return name, _direct_requirement(name, origin)


def _name_and_version(path: Path) -> tuple[str, str]:
    if path.is_dir():
        path /= "METADATA" if path.suffix == ".dist-info" else "PKG-INFO"
    fields: dict[str, str] = {}
    with path.open(encoding="utf-8", errors="replace") as lines:
        for line in lines:
            key, _, value = line.partition(":")
            fields.setdefault(key.lower(), value.strip())
            if "name" in fields and "version" in fields:
                break
    return normalise(fields["name"]), fields["version"]


def normalise(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _direct_requirement(name: str, origin: dict[str, Any]) -> str:
    url = sources.without_credentials(origin["url"])
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    if subdirectory := origin.get("subdirectory"):
        url += f"#subdirectory={subdirectory}"
    return f"{_EDITABLE}{url}" if origin.get("dir_info", {}).get("editable") else f"{name} @ {url}"


def install_what_can_be(
    requirements: dict[str, str], install: Callable[[list[str]], str | None]
) -> dict[str, str]:
    """Install all that can be, and return the causes for the rest.

    `install` does all or nothing, so a list that fails is halved until the culprits stand alone.
    """
    cause = install(list(requirements.values()))
    if cause is None:
        return {}
    if len(requirements) == 1:
        return dict.fromkeys(requirements, cause)
    items, middle = list(requirements.items()), len(requirements) // 2
    return install_what_can_be(dict(items[:middle]), install) | install_what_can_be(
        dict(items[middle:]), install
    )


def _run_uv(requirements: list[str]) -> bool:
    """Whether uv exists and has installed them all. If not, the caller falls back on pip."""
    if not (program := shutil.which("uv")):
        return False
    command = [program, "pip", "install", "--no-deps", "--quiet", "--python", sys.executable]
    return run_installer("uv", [*command, "--", *requirements]) is None


def _run_pip(requirements: list[str], options: Iterable[str], workspace: Path) -> str | None:
    # Dependencies were recorded too, and resolving them anew could replace the image's packages.
    command = [sys.executable, "-m", "pip", "install", "--no-deps", "--quiet", "--no-input"]
    command += ["--disable-pip-version-check", "--no-color", *options]
    for requirement in requirements:
        command += requirement.split(" ", 1) if requirement.startswith(_EDITABLE) else [requirement]
    return run_installer("pip", command, cwd=workspace if sources.needs_files(options) else None)


def run_installer(name: str, command: list[str], **options: Any) -> str | None:
    """Run an installer. Returns why it failed, or None if it succeeded."""
    try:
        with _installing, timed(_log, name):
            done = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_PIP_SECONDS,
                **options,
            )
    except subprocess.TimeoutExpired:
        return f"{name} did not finish in {_PIP_SECONDS // 60} minutes"
    except OSError as error:
        return f"{name} did not start: {error}"
    return _cause(done.stderr) if done.returncode else None


def _cause(output: str) -> str:
    errors = re.findall(r"(?im)^\s*(?:error|E): (.+)", output) or output.strip().splitlines()
    if not errors:
        return "it failed without a message"
    cause = re.sub(r"\w+://[^\s'\"]+", lambda url: sources.without_credentials(url[0]), errors[-1])
    return cause[:200]


def _read(file: Path) -> dict[str, _Entry]:
    try:
        stored = json.loads(file.read_bytes())
        if stored["version"] > VERSION:
            raise NewerFormatError(
                f"The package list {file} is in format {stored['version']}, and this release "
                f"reads up to {VERSION}. Upgrade colab-persist-ext."
            )
        return {name: _Entry(**entry) for name, entry in stored["packages"].items()}
    except FileNotFoundError:
        return {}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(
            f"The package list {file} is damaged ({error}). Install the packages again."
        ) from error


def _write(file: Path, entries: Mapping[str, _Entry]) -> None:
    packages = {name: asdict(entries[name]) for name in sorted(entries)}
    file.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(file, json.dumps({"version": VERSION, "packages": packages}, indent=1))
