"""Saves a shell's variables to a folder, and loads them into another shell."""

import math
import re
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, Protocol

from colab_persist_ext.errors import CheckpointError
from colab_persist_ext.logs import logged
from colab_persist_ext.vm.values.arrivals import arrivals_in, belongs_to_ipython, note_arrival
from colab_persist_ext.vm.values.folder import (
    VERSION,
    Deposit,
    Section,
    VariablesFolder,
    VariablesManifest,
    places_of,
    with_variables_of,
)
from colab_persist_ext.vm.values.functions import import_if_present
from colab_persist_ext.vm.values.hub import HubCache
from colab_persist_ext.vm.values.random_states import random_states
from colab_persist_ext.vm.values.reduction import Attend, Sender, UnfitError, explain, unattended
from colab_persist_ext.vm.values.selection import Selection, TooMuch, select
from colab_persist_ext.vm.values.sources import cell_history

LOCALS = "colab_locals"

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
    size: int = 0
    from_hub: dict[str, int] = field(default_factory=dict)
    """The bytes that each repository is relied on for."""
    during_cell: bool = False
    running_locals: tuple[str, ...] = ()
    """As `function.name`. They are loaded into the variable `colab_locals`."""


@dataclass(frozen=True)
class Limits:
    max_bytes: float | None = None
    secrets: Collection[str] = ()
    refer_to_hub: bool = True


class Snapshot:
    """Values as they are now. With `in_memory`, they may change at once, before `write`.

    Raises `NewerFormatError`, or `CheckpointError` if the folder cannot be written. Either way the
    previous save is still there.
    """

    def __init__(
        self,
        variables: Mapping[str, object],
        folder: Path,
        limits: Limits,
        *,
        session: Mapping[str, object] = {},
        running_locals: Mapping[str, object] | None = None,
        unloaded: Collection[str] = (),
        attend: Attend = unattended,
        staging: Path | None = None,
        in_memory: bool = False,
    ) -> None:
        store, previous = VariablesFolder(folder), None
        with logged(CheckpointError):  # A damaged save may be replaced; a newer one may not.
            previous = store.read_manifest()
        hub = HubCache() if limits.refer_to_hub else None
        self._folder, locals_ = folder, running_locals or {}
        self._deposit = Deposit(store, staging or folder / "staging", hub, in_memory)
        chosen = _select({**variables, **locals_}, limits, attend, hub)
        generators = select(random_states(), math.inf, (), attend)
        settings = select(session, math.inf, limits.secrets, attend)
        skipped = {name: why for name, why in chosen.skipped.items() if name not in locals_}
        arrivals = arrivals_in(vars(sys.modules["__main__"]))
        with self._explained():
            section = self._section(chosen)
            if previous and unloaded:
                section = with_variables_of(previous["variables"], unloaded, section)
            self._manifest = VariablesManifest(
                version=VERSION,
                saved_at=time.time(),
                variables=section,
                generators=self._section(generators),
                session=self._section(settings),
                during_cell=running_locals is not None,
                skipped=skipped | generators.skipped | settings.skipped,
                submodules=_submodules(),
                arrivals={name: arrivals[name] for name in chosen.names if name in arrivals},
            )
        self.report = _report(self._manifest, chosen.names, {})

    def write(self) -> None:
        with self._explained():
            self._deposit.write()

    def commit(self) -> None:
        """Replace the save in the folder. It only renames, once `write` is done."""
        with self._explained():
            self._deposit.write()
            self._deposit.commit(self._manifest)
        self.discard()

    def discard(self) -> None:
        self._deposit.discard()

    def _section(self, selection: Selection) -> Section:
        records = list(map(self._deposit.add, selection.records))
        return Section(names=selection.names, records=records)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.discard()
            if not isinstance(error, OSError):
                raise
            text = f"The variables could not be saved in {self._folder}: {error}"
            raise CheckpointError(text) from error


def save_namespace(
    shell: Shell, folder: Path, *, max_bytes: float | None, secrets: Collection[str]
) -> NamespaceReport:
    """Replace the save in `folder`. `max_bytes` limits the total; the largest are left out."""
    snapshot = Snapshot(user_variables(shell), folder, Limits(max_bytes, secrets))
    snapshot.commit()
    return snapshot.report


def over_the_limit(shell: Shell, limits: Limits, attend: Attend) -> dict[str, str]:
    """The variables that a save would leave out for their size, and why."""
    hub = HubCache() if limits.refer_to_hub else None
    skipped = _select(user_variables(shell), limits, attend, hub).skipped
    return {name: why for name, why in skipped.items() if isinstance(why, TooMuch)}


def load_namespace(
    shell: Shell,
    folder: Path,
    attend: Attend = unattended,
    apply_setting: Callable[[str, Any], None] = lambda name, value: None,
) -> NamespaceReport:
    """Bind what `folder` holds. `skipped` also names the variables that the save left out.

    The session's settings come first, since they decide what can be imported.
    Raises `NewerFormatError`, or `CheckpointError` if the manifest cannot be read.
    """
    store = VariablesFolder(folder)
    manifest = store.read_manifest()
    if manifest is None:
        return NamespaceReport((), {}, None)

    def load(section: Section, into: dict[str, Any]) -> dict[str, str]:
        numbers = ((name, number) for number, name in enumerate(section["names"]))
        return store.loader(section, shell.user_ns).bind(numbers, attend, into)

    settings: dict[str, Any] = {}
    failures = load(manifest.get("session", Section(names=[], records=[])), settings)
    for name, value in settings.items():
        try:
            with attend(name):
                apply_setting(name, value)
        except Exception as error:
            failures[name] = explain(error)

    _restored_submodules.update(manifest["submodules"])
    for module in manifest["submodules"]:
        with logged(Exception), attend(f"import {module}"):
            import_if_present([module])
    unloaded = load(manifest["variables"], shell.user_ns)
    # Last, since importing a module or loading a variable may draw random numbers.
    failures |= load(manifest["generators"], {})
    names = [name for name in manifest["variables"]["names"] if name not in unloaded]
    for name in manifest["arrivals"].keys() & names:
        note_arrival(name, shell.user_ns[name], manifest["arrivals"][name])
    for name in filter(_is_local, names):
        function, _, local = name.rpartition(".")
        gathered = shell.user_ns.setdefault(LOCALS, {})
        gathered.setdefault(function, {})[local] = shell.user_ns.pop(name)
    report = _report(manifest, names, unloaded | failures)
    return replace(report, unloaded=tuple(name for name in unloaded if not _is_local(name)))


def read_values(folder: Path, names: Iterable[str]) -> dict[str, Any]:
    """Some values of a snapshot, which are bound nowhere. Raises if one cannot be loaded."""
    store = VariablesFolder(folder)
    if (manifest := store.read_manifest()) is None:
        raise UnfitError("its data is missing")
    section = manifest["variables"]
    loader = store.loader(section, vars(sys.modules["__main__"]))
    return {name: loader.value(section["names"].index(name)) for name in names}


def _select(
    variables: Mapping[str, object], limits: Limits, attend: Attend, hub: HubCache | None
) -> Selection:
    is_free = hub.may_hold if hub and limits.max_bytes else Sender.is_free
    return select(variables, limits.max_bytes or math.inf, limits.secrets, attend, is_free)


def _is_local(name: str) -> bool:
    return "." in name


def _report(
    manifest: VariablesManifest, names: Sequence[str], failures: dict[str, str]
) -> NamespaceReport:
    files: dict[str, int] = {}
    from_hub: dict[str, int] = {}
    for place, size in places_of(manifest["variables"]["records"]):
        if "repository" in place:
            from_hub[place["repository"]] = from_hub.get(place["repository"], 0) + size
        else:
            files[place["file"]] = size
    return NamespaceReport(
        names=tuple(sorted(name for name in names if not _is_local(name))),
        skipped=manifest["skipped"] | failures,
        saved_at=manifest["saved_at"],
        size=sum(files.values()),
        from_hub=from_hub,
        during_cell=manifest.get("during_cell", False),
        running_locals=tuple(filter(_is_local, names)),
    )


def user_variables(shell: Shell) -> dict[str, object]:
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
