"""Loads the variables in a folder into a shell."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path
from typing import Any

from colab_persist_ext.base.logs import logged
from colab_persist_ext.vm import libraries
from colab_persist_ext.vm.reduction import Guard, Receiver, UnfitError, explain, unguarded
from colab_persist_ext.vm.values.arrivals import note_arrival
from colab_persist_ext.vm.values.folder import Section, VariablesFolder
from colab_persist_ext.vm.values.functions import import_if_present
from colab_persist_ext.vm.values.namespace import (
    LOCALS,
    SALVAGE,
    NamespaceReport,
    Shell,
    is_local,
    is_salvage,
    report_on,
    restored_submodules,
)
from colab_persist_ext.vm.values.parts import arrays_in, by_path, texts_of
from colab_persist_ext.vm.values.placeholders import Placeholder
from colab_persist_ext.vm.values.selection import SALVAGE_PREFIX, is_variable


def load_namespace(
    shell: Shell,
    folder: Path,
    guard: Guard = unguarded,
    apply_setting: Callable[[str, Any], None] = lambda name, value: None,
    set_aside: Callable[[str, Placeholder | None], None] = lambda name, placeholder: None,
) -> NamespaceReport:
    """Bind what `folder` holds. `skipped` also names the variables that the save left out.

    The session's settings come first, since they decide what can be imported. `set_aside` gets
    each variable that does not load, with a placeholder if one can be saved in its place.
    Raises `NewerFormatError`, or `CheckpointError` if the manifest cannot be read.
    """
    store, namespace = VariablesFolder(folder), shell.user_ns
    manifest = store.read_manifest()
    if manifest is None:
        return NamespaceReport((), {}, None)

    def load(section: Section, into: dict[str, Any]) -> dict[str, str]:
        return store.loader(section, Receiver(namespace)).bind(_numbers(section), into, guard)

    settings: dict[str, Any] = {}
    failures = load(manifest.get("session", Section(names=[], records=[])), settings)
    for name, value in settings.items():
        try:
            with guard(name):
                apply_setting(name, value)
        except Exception as error:
            failures[name] = explain(error)

    restored_submodules.update(manifest["submodules"])
    for module in manifest["submodules"]:
        with logged(Exception), guard(f"import {module}"):
            import_if_present([module])
    numbers = _numbers(manifest["variables"])
    loader = store.loader(manifest["variables"], receiver := Receiver(namespace))
    unloaded = loader.bind_forgivingly(numbers, namespace, guard)
    # Last, since importing a module or loading a variable may draw random numbers.
    failures |= load(manifest["generators"], {})
    loaded = {name: namespace[name] for name in numbers if name not in unloaded}
    for name in manifest["arrivals"].keys() & loaded:
        note_arrival(name, loaded[name], manifest["arrivals"][name])
    kept = tuple(filter(is_variable, unloaded))
    for name in kept:
        set_aside(name, loader.stand_ins.get(name))

    report = report_on(manifest, list(loaded))
    variables = {name: loaded[name] for name in report.names}
    # Name only the parts that failed in this load. The save has named those that it left out, and
    # whole variables are reported in `skipped`.
    parts = {
        path: remark
        for path, remark in by_path(receiver.placeholders, variables).items()
        if remark.about._recipe
        and (remark.about._path == path or remark.text not in unloaded.values())
    }
    broken = loader.partly_loaded | {
        path: r.about for path, r in parts.items() if r.about._path == path
    }
    salvage = {path: arrays for path, value in broken.items() if (arrays := arrays_in(value))}
    _gather(namespace, loaded, salvage)
    return replace(
        report,
        skipped=report.skipped | unloaded | failures,
        unloaded=kept,
        missing_parts=report.missing_parts | texts_of(parts),
        salvaged=(*report.salvaged, *salvage),
        caveats=report.caveats | texts_of(by_path(receiver.caveats, variables)),
    )


def read_values(folder: Path, names: Iterable[str]) -> dict[str, Any]:
    """Load these saved values without binding them. Raises if one cannot be loaded."""
    store = VariablesFolder(folder)
    if (manifest := store.read_manifest()) is None:
        raise UnfitError("its data is missing")
    section = manifest["variables"]
    loader = store.loader(section, Receiver(vars(sys.modules["__main__"])))
    return {name: loader.value(section["names"].index(name)) for name in names}


def _numbers(section: Section) -> dict[str, int]:
    """Each name's record number, without the library globals that earlier releases saved."""
    return {name: n for n, name in enumerate(section["names"]) if not libraries.is_injected(name)}


def _gather(namespace: dict[str, Any], names: Iterable[str], salvage: dict[str, Any]) -> None:
    """Move the loaded names that are not variables into `colab_locals` or `colab_salvage`."""
    for name in filterfalse(is_variable, names):
        value = namespace.pop(name)
        if is_local(name):
            function, _, local = name.rpartition(".")
            namespace.setdefault(LOCALS, {}).setdefault(function, {})[local] = value
        elif is_salvage(name):
            salvage = {name.removeprefix(SALVAGE_PREFIX): value} | salvage
    if salvage:
        namespace.setdefault(SALVAGE, {}).update(salvage)
