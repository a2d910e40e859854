"""Which of a shell's names are the user's variables, and what a save or a load has made of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any, Protocol

from colab_persist_ext.vm import libraries
from colab_persist_ext.vm.values.arrivals import belongs_to_ipython
from colab_persist_ext.vm.values.folder import VariablesManifest, places_of
from colab_persist_ext.vm.values.selection import SALVAGE_PREFIX, is_variable

LOCALS = "colab_locals"
SALVAGE = "colab_salvage"

restored_submodules: set[str] = set()
"""Submodules that cells imported on an earlier runtime, so this kernel's history lacks them."""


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
    """The variables in `skipped` that are saved, and did not load."""
    size: int = 0
    from_hub: dict[str, int] = field(default_factory=dict)
    """The bytes that are saved only as references, by Hugging Face repository."""
    during_cell: bool = False
    running_locals: tuple[str, ...] = ()
    """Running functions' locals, as `function.name`. They are loaded into `colab_locals`."""
    missing_parts: dict[str, str] = field(default_factory=dict)
    """The parts that are placeholders, by path, each with the reason."""
    salvaged: tuple[str, ...] = ()
    """Lost variables and parts whose arrays are loaded into the variable `colab_salvage`."""
    caveats: dict[str, str] = field(default_factory=dict)


def report_on(manifest: VariablesManifest, names: Sequence[str]) -> NamespaceReport:
    files: dict[str, int] = {}
    from_hub: dict[str, int] = {}
    for place, size in places_of(manifest["variables"]["records"]):
        if "repository" in place:
            from_hub[place["repository"]] = from_hub.get(place["repository"], 0) + size
        else:
            files[place["file"]] = size
    return NamespaceReport(
        names=tuple(sorted(filter(is_variable, names))),
        skipped=manifest["skipped"],
        saved_at=manifest["saved_at"],
        size=sum(files.values()),
        from_hub=from_hub,
        during_cell=manifest.get("during_cell", False),
        running_locals=tuple(filter(is_local, names)),
        missing_parts=manifest.get("missing_parts", {}),
        salvaged=tuple(name.removeprefix(SALVAGE_PREFIX) for name in filter(is_salvage, names)),
        caveats=manifest.get("caveats", {}),
    )


def is_local(name: str) -> bool:
    return "." in name and not is_salvage(name)


def is_salvage(name: str) -> bool:
    return name.startswith(SALVAGE_PREFIX)


def user_variables(shell: Shell) -> dict[str, object]:
    """The user's variables: modules, then definitions, then data, which is the order to load in."""
    hidden = shell.user_ns_hidden
    variables = [
        (name, value)
        for name, value in list(shell.user_ns.items())
        if isinstance(name, str)
        and not (belongs_to_ipython(name, value) or libraries.is_injected(name))
        and not (name in hidden and hidden[name] is value)
    ]

    def rank(variable: tuple[str, object]) -> tuple[bool, bool, str]:
        name, kind = variable[0], type(variable[1])
        return not issubclass(kind, ModuleType), not issubclass(kind, type | FunctionType), name

    return dict(sorted(variables, key=rank))
