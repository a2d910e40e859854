"""Saves a shell's variables to a folder, and loads them into another shell."""

import math
import re
import sys
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, Protocol

from colab_persist_ext.errors import CheckpointError
from colab_persist_ext.logs import logged
from colab_persist_ext.vm.values.arrivals import arrivals_in, belongs_to_ipython, note_arrival
from colab_persist_ext.vm.values.folder import (
    VERSION,
    Section,
    VariablesFolder,
    VariablesManifest,
    with_variables_of,
)
from colab_persist_ext.vm.values.functions import import_if_present
from colab_persist_ext.vm.values.random_states import random_states
from colab_persist_ext.vm.values.reduction import Attend, unattended
from colab_persist_ext.vm.values.selection import Selection, select
from colab_persist_ext.vm.values.sharing import Loader
from colab_persist_ext.vm.values.sources import cell_history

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
    unloaded: tuple[str, ...] = ()
    """Those of `skipped` that the folder does hold."""


def save_namespace(
    shell: Shell,
    folder: Path,
    *,
    max_bytes: int,
    secrets: Collection[str],
    unloaded: Collection[str] = (),
    attend: Attend = unattended,
) -> NamespaceReport:
    """Replace the save in `folder`. `max_bytes` limits the total; the largest are left out.

    The variables named in `unloaded` stay as the previous save has them.
    Raises `NewerFormatError`, or `CheckpointError` if the folder cannot be written. Either way
    the previous save is still there.
    """
    store, previous = VariablesFolder(folder), None
    with logged(CheckpointError):  # A damaged save may be replaced; a newer one may not.
        previous = store.read_manifest()
    variables = select(_user_variables(shell), max_bytes, secrets, attend)
    generators = select(random_states(), math.inf, (), attend)
    arrivals = arrivals_in(shell.user_ns)
    try:
        section = _section(variables, store)
        if previous and unloaded:
            section = with_variables_of(previous["variables"], unloaded, section)
        manifest = VariablesManifest(
            version=VERSION,
            saved_at=time.time(),
            variables=section,
            generators=_section(generators, store),
            skipped=variables.skipped | generators.skipped,
            submodules=_submodules(),
            arrivals={name: arrivals[name] for name in variables.names if name in arrivals},
        )
        store.commit(manifest)
    except OSError as error:
        raise CheckpointError(f"The variables could not be saved in {folder}: {error}") from error
    finally:
        store.sweep()
    return NamespaceReport(
        tuple(sorted(variables.names)), manifest["skipped"], manifest["saved_at"]
    )


def load_namespace(shell: Shell, folder: Path, attend: Attend = unattended) -> NamespaceReport:
    """Bind what `folder` holds. `skipped` also names the variables that the save left out.

    Raises `NewerFormatError`, or `CheckpointError` if the manifest cannot be read.
    """
    store = VariablesFolder(folder)
    manifest = store.read_manifest()
    if manifest is None:
        return NamespaceReport((), {}, None)
    _restored_submodules.update(manifest["submodules"])
    for module in manifest["submodules"]:
        with logged(Exception), attend(f"import {module}"):
            import_if_present([module])
    unloaded = _load(manifest["variables"], store, shell.user_ns, attend)
    # Last, since importing a module or loading a variable may draw random numbers.
    skipped = manifest["skipped"] | unloaded | _load(manifest["generators"], store, {}, attend)
    names = sorted(name for name in manifest["variables"]["names"] if name not in unloaded)
    for name in manifest["arrivals"].keys() & names:
        note_arrival(name, shell.user_ns[name], manifest["arrivals"][name])
    return NamespaceReport(tuple(names), skipped, manifest["saved_at"], tuple(unloaded))


def _section(selection: Selection, store: VariablesFolder) -> Section:
    return Section(names=selection.names, records=list(map(store.add_record, selection.records)))


def _load(
    section: Section, store: VariablesFolder, namespace: dict[str, Any], attend: Attend
) -> dict[str, str]:
    records = section["records"]
    loader = Loader(records, lambda number: store.open_record(records[number]), namespace)
    return loader.bind(((name, number) for number, name in enumerate(section["names"])), attend)


def _user_variables(shell: Shell) -> dict[str, object]:
    """Modules, then definitions, then data: the order in which they tend to need each other."""
    hidden = shell.user_ns_hidden
    variables = [
        (name, value)
        for name, value in list(shell.user_ns.items())
        if isinstance(name, str)
        and not belongs_to_ipython(name, value)
        and not (name in hidden and hidden[name] is value)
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
