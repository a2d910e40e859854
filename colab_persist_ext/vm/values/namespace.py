"""Saves a shell's variables to a folder, and loads them into another shell."""

import re
import sys
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, Protocol

from colab_persist_ext.errors import CheckpointError
from colab_persist_ext.events import format_bytes
from colab_persist_ext.vm.values.arrivals import arrivals_in, belongs_to_ipython, note_arrival
from colab_persist_ext.vm.values.folder import VERSION, Folder, Manifest
from colab_persist_ext.vm.values.functions import import_if_present
from colab_persist_ext.vm.values.random_states import random_states
from colab_persist_ext.vm.values.records import Record, TooLargeError
from colab_persist_ext.vm.values.reduction import Sender, UnfitError, explain
from colab_persist_ext.vm.values.sharing import Loader, Owners, Survey, cut, survey
from colab_persist_ext.vm.values.sources import cell_history

_SEARCH_WINDOW = 1 << 20
_HOLDS_SECRET = "it holds a secret"

# The cells that imported these ran on an earlier runtime, and are not in this one's history.
_restored_submodules: set[str] = set()


class Shell(Protocol):
    @property
    def user_ns(self) -> dict[str, Any]: ...

    @property
    def user_ns_hidden(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class NamespaceReport:
    """The variables that were saved or loaded, and why each of the others was not."""

    names: tuple[str, ...]
    skipped: dict[str, str]
    saved_at: float | None


def save_namespace(
    shell: Shell, folder: Path, *, max_bytes: int, secrets: Collection[str]
) -> NamespaceReport:
    """Replace the save in `folder`. `max_bytes` limits the total; the largest are left out.

    Raises `NewerFormatError`, or `CheckpointError` if the folder cannot be written. Either way
    the previous save is still there.
    """
    store = Folder(folder)
    with suppress(CheckpointError):  # A damaged save may be replaced; a newer one may not.
        store.read_manifest()
    variables, generators = _user_variables(shell), random_states()
    records, skipped = _pickle(variables, max_bytes, [secret for secret in secrets if secret])
    states, unread = _pickle(generators, float("inf"), [])
    names = [name for name in variables if name not in skipped]
    try:
        manifest = Manifest(
            version=VERSION,
            saved_at=time.time(),
            variables={name: number for number, name in enumerate(names)},
            random_states={},
            skipped=skipped | unread,
            submodules=_submodules(),
            arrivals={k: v for k, v in arrivals_in(shell.user_ns).items() if k in names},
            records=[store.add_record(record) for record in records],
        )
        for name, state in zip([n for n in generators if n not in unread], states, strict=True):
            manifest["random_states"][name] = len(manifest["records"])
            manifest["records"].append(store.add_record(state))
        store.commit(manifest)
    except OSError as error:
        raise CheckpointError(f"The variables could not be saved in {folder}: {error}") from error
    finally:
        store.sweep()
    return NamespaceReport(tuple(sorted(names)), manifest["skipped"], manifest["saved_at"])


def load_namespace(shell: Shell, folder: Path) -> NamespaceReport:
    """Bind what `folder` holds. `skipped` also names the variables that the save left out.

    Raises `NewerFormatError`, or `CheckpointError` if the manifest cannot be read.
    """
    store = Folder(folder)
    manifest = store.read_manifest()
    if manifest is None:
        return NamespaceReport((), {}, None)
    records = manifest["records"]

    def loader(namespace: dict[str, Any]) -> Loader:
        return Loader(records, lambda number: store.open_record(records[number]), namespace)

    _restored_submodules.update(manifest["submodules"])
    import_if_present(manifest["submodules"])
    failures = loader(shell.user_ns).bind(manifest["variables"].items())
    # Last, since importing a module or loading a variable may draw random numbers.
    failures |= loader({}).bind(manifest["random_states"].items())
    names = sorted(manifest["variables"].keys() - failures.keys())
    for name in manifest["arrivals"].keys() & names:
        note_arrival(name, shell.user_ns[name], manifest["arrivals"][name])
    return NamespaceReport(tuple(names), manifest["skipped"] | failures, manifest["saved_at"])


def _user_variables(shell: Shell) -> dict[str, object]:
    """Modules, then definitions, then data: the order in which they tend to need each other."""
    hidden = shell.user_ns_hidden
    variables = [
        (name, value)
        for name, value in list(shell.user_ns.items())
        if not belongs_to_ipython(name, value) and not (name in hidden and hidden[name] is value)
    ]

    def rank(variable: tuple[str, object]) -> tuple[bool, bool, str]:
        name, kind = variable[0], type(variable[1])
        return not issubclass(kind, ModuleType), not issubclass(kind, type | FunctionType), name

    return dict(sorted(variables, key=rank))


def _submodules() -> list[str]:
    """Those named in `import a.b`, which binds only `a`."""
    statements = re.findall(r"(?m)(?:^|;)\s*import\s+([^#;\n]+)", "\n".join(cell_history()))
    named = re.findall(r"\w+(?:\.\w+)+", " ".join(statements))
    return sorted(_restored_submodules.union(named) & sys.modules.keys())


def _pickle(
    variables: Mapping[str, object], limit: float, secrets: Sequence[str]
) -> tuple[list[Record], dict[str, str]]:
    """The records of the variables that can be saved, and why the others cannot."""
    sender = Sender(sys.version_info[:2])
    surveys: dict[str, Survey] = {}
    skipped = {}
    for name, value in variables.items():
        try:
            alone = survey(value, sender, limit)
            if _holds_any(alone.record, secrets):
                raise UnfitError(_HOLDS_SECRET)
            surveys[name] = alone
        except TooLargeError:
            skipped[name] = f"it is larger than the limit of {format_bytes(limit)}"
        except (Exception, SystemExit) as error:
            reason = explain(error)
            skipped[name] = (
                _HOLDS_SECRET if any(s in f"{reason} {error}" for s in secrets) else reason
            )
    records = cut(surveys, sender)
    if excess := _excess(surveys, records, limit):
        skipped |= dict.fromkeys(excess, f"the total would pass the limit of {format_bytes(limit)}")
        records = cut({k: v for k, v in surveys.items() if k not in excess}, sender)
    return [record for _, record in records], skipped


def _excess(
    surveys: Mapping[str, Survey], records: list[tuple[Owners, Record]], limit: float
) -> list[str]:
    """The variables that do not fit when the smallest go first. Shared data counts once."""
    admitted: set[str] = set()
    for name in sorted(surveys, key=lambda name: surveys[name].record.size):
        cost = sum(r.size for owners, r in records if name in owners and not owners & admitted)
        if cost <= limit:
            admitted.add(name)
            limit -= cost
    return [name for name in surveys if name not in admitted]


def _holds_any(record: Record, secrets: Sequence[str]) -> bool:
    if not secrets:
        return False
    # NumPy keeps text as UTF-32.
    needles = [s.encode(code, "surrogatepass") for s in secrets for code in ("utf-8", "utf-32-le")]
    overlap = max(map(len, needles))
    windows = (
        bytes(part[start : start + _SEARCH_WINDOW + overlap])
        for part in record.parts()
        for start in range(0, len(part), _SEARCH_WINDOW)
    )
    return any(needle in window for window in windows for needle in needles)
