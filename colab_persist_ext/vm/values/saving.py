"""Saves a shell's variables to a folder."""

import math
import re
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from colab_persist_ext.base.logs import logged
from colab_persist_ext.errors import CheckpointError
from colab_persist_ext.vm import libraries
from colab_persist_ext.vm.reduction import Call, Guard, Routine, Sender, unguarded
from colab_persist_ext.vm.values.arrivals import arrivals_in
from colab_persist_ext.vm.values.folder import (
    VERSION,
    Section,
    VariablesFolder,
    VariablesManifest,
    with_variables_of,
)
from colab_persist_ext.vm.values.hub import HubCache
from colab_persist_ext.vm.values.namespace import (
    SALVAGE,
    NamespaceReport,
    Shell,
    is_local,
    is_salvage,
    report_on,
    restored_submodules,
    user_variables,
)
from colab_persist_ext.vm.values.placeholders import Placeholder
from colab_persist_ext.vm.values.random_states import random_states
from colab_persist_ext.vm.values.selection import (
    Selection,
    TooMuch,
    Unreadable,
    is_variable,
    select,
)
from colab_persist_ext.vm.values.sources import cell_history
from colab_persist_ext.vm.values.staging import StagedSave

# The most that files carried along by variables may take, unless a limit is set.
_FILE_BYTES = 2 << 30
_MIXED = "another thread changed it while it was being saved, so it may be mixed"


@dataclass(frozen=True)
class Limits:
    max_bytes: float | None = None
    secrets: Collection[str] = ()
    refer_to_hub: bool = True
    will_be_there: Callable[[Path], bool] = lambda path: False
    """Whether the next runtime will have this file anyway, so that no variable must carry it."""
    stand_in: Callable[[object], Call | None] | None = None
    """Returns what to save in place of an object, if anything."""


class Snapshot:
    """A copy of the variables as they are now, which `commit` makes the folder's save.

    With `is_brief`, slow work is left to `write`, and the values may change before that. `unloaded`
    names the variables that did not load, each with its placeholder if it has one.
    `others_have_run` says whether another thread may have changed values meanwhile.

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
        unloaded: Mapping[str, Placeholder | None] = {},
        guard: Guard = unguarded,
        others_have_run: Callable[[], bool] = lambda: False,
        staging: Path | None = None,
        is_brief: bool = False,
        trusts_hub: bool = False,
    ) -> None:
        store, previous = VariablesFolder(folder), None
        with logged(CheckpointError):  # A damaged save may be replaced; a newer one may not.
            previous = store.read_manifest()
        earlier = previous["variables"] if previous else Section(names=[], records=[])
        hub = HubCache() if limits.refer_to_hub else None
        self._folder, locals_ = folder, running_locals or {}
        self._staged = StagedSave(store, staging or folder / "staging", hub, is_brief, trusts_hub)
        plain = _sender(limits, None)
        generators = select(random_states(), math.inf, plain, guard)
        settings = select(session, math.inf, plain, guard)
        values = {**_with_unloaded(variables, unloaded), **locals_, **libraries.states()}
        limit = limits.max_bytes or math.inf
        chosen = select(values, limit, _sender(limits, hub), guard)
        skipped = {
            name: why
            for name, why in chosen.skipped.items()
            if not (name in locals_ or is_salvage(name))
        }
        # Losing a variable that the last save held deserves a warning, so drop the `Routine` mark.
        skipped |= {n: str(skipped[n]) for n in earlier["names"] if type(skipped.get(n)) is Routine}
        older = [name for name in earlier["names"] if isinstance(skipped.get(name), Unreadable)]
        caveats = {name: f"it is from an earlier save, since {skipped.pop(name)}" for name in older}
        arrivals = arrivals_in(vars(sys.modules["__main__"]))
        with self._explained():
            section = self._section(chosen)
            if others_have_run():
                again = select(values, limit, chosen.template, guard)
                caveats |= dict.fromkeys(self._changed(chosen, section, again), _MIXED)
            carried = {*older, *unloaded.keys() - {*chosen.names}}
            self._manifest = VariablesManifest(
                version=VERSION,
                saved_at=time.time(),
                variables=with_variables_of(earlier, carried, section) if carried else section,
                generators=self._section(generators),
                session=self._section(settings),
                during_cell=running_locals is not None,
                skipped=skipped | generators.skipped | settings.skipped,
                missing_parts=_without(limits.secrets, chosen.missing_parts),
                caveats=_without(limits.secrets, chosen.caveats | caveats),
                submodules=_submodules(),
                arrivals={name: arrivals[name] for name in chosen.names if name in arrivals},
            )
        self._names = [name for name in (*chosen.names, *older) if name not in unloaded]

    @property
    def report(self) -> NamespaceReport:
        return report_on(self._manifest, self._names)

    def write(self) -> None:
        """Write what is still in memory. With `trusts_hub`, it may raise `NotOnHubError`."""
        with self._explained():
            self._staged.write()

    def commit(self) -> None:
        """Replace the save in the folder. It only renames, once `write` is done."""
        with self._explained():
            self._staged.write()
            self._staged.commit(self._manifest)
        self.discard()

    def discard(self) -> None:
        self._staged.discard()

    def _section(self, selection: Selection) -> Section:
        records = [self._staged.add(record) for _, record in selection.records]
        return Section(names=selection.names, records=records)

    def _changed(self, first: Selection, section: Section, again: Selection) -> list[str]:
        """The variables whose second pickling, `again`, differs from the first."""
        now, changed = dict(again.records), set[str]()
        for (owners, _), stored in zip(first.records, section["records"], strict=True):
            if owners not in now or not self._staged.is_unchanged(now[owners], stored):
                changed |= owners
        return sorted(name for name in changed if is_variable(name) or is_local(name))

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


def over_the_limit(shell: Shell, limits: Limits, guard: Guard) -> dict[str, str]:
    """The variables that a save would leave out for their size, and why."""
    sender = _sender(limits, HubCache() if limits.refer_to_hub else None)
    skipped = select(user_variables(shell), limits.max_bytes or math.inf, sender, guard).skipped
    return {k: why for k, why in skipped.items() if isinstance(why, TooMuch) and not is_salvage(k)}


def _sender(limits: Limits, hub: HubCache | None) -> Sender:
    return Sender(
        sys.version_info[:2],
        is_save=True,
        secrets=[secret for secret in limits.secrets if secret],
        is_free=hub.may_hold if hub and limits.max_bytes else Sender.is_free,
        will_be_there=limits.will_be_there,
        stand_in=limits.stand_in,
        room_for_files=limits.max_bytes or _FILE_BYTES,
    )


def _with_unloaded(
    variables: Mapping[str, object], unloaded: Mapping[str, Placeholder | None]
) -> dict[str, object]:
    """Add the placeholders of unloaded variables, so that what they share stays shared."""
    values = {
        **variables,
        **{name: placeholder for name, placeholder in unloaded.items() if placeholder},
    }
    if unloaded and isinstance(salvage := values.pop(SALVAGE, None), dict):
        # The next load salvages these again, unless it can do better.
        rest = {name: arrays for name, arrays in salvage.items() if name not in unloaded}
        values |= {SALVAGE: rest} if rest else {}
    return values


def _without(secrets: Collection[str], remarks: dict[str, str]) -> dict[str, str]:
    """Mask secrets in the paths of `remarks`, which can include a dictionary's keys."""
    pattern = "|".join(map(re.escape, filter(None, secrets)))
    return {re.sub(pattern, "…", k): why for k, why in remarks.items()} if pattern else remarks


def _submodules() -> list[str]:
    """The submodules that cells imported, since `import a.b` leaves only `a` as a variable."""
    statements = re.findall(r"(?m)(?:^|;)\s*import\s+([^#;\n]+)", "\n".join(cell_history()))
    named = re.findall(r"\w+(?:\.\w+)+", " ".join(statements))
    return sorted(restored_submodules.union(named) & sys.modules.keys())
