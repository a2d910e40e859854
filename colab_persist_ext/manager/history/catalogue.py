"""The projects in a store: listing, copying, removing and importing them."""

import os
import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from colab_persist_ext.advice import remedy
from colab_persist_ext.base.logs import logged
from colab_persist_ext.checkpoints import Repository, SaveOptions, Store, Workspace
from colab_persist_ext.checkpoints.records import Checkpoint, Pruned
from colab_persist_ext.checkpoints.upkeep import whole_projects
from colab_persist_ext.errors import InvalidRequestError, NoRuntimeError, RuntimeBusyError
from colab_persist_ext.events import (
    Listener,
    Receipt,
    format_bytes,
    format_count,
    format_durability,
    format_names,
    notice,
    warning,
)
from colab_persist_ext.manager.arguments import StrPath, check_store, project_named_after
from colab_persist_ext.manager.history.old_archives import (
    BadArchiveError,
    OldArchive,
    find_archives,
)
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.ledger.rows import Allocation, JobRow, KnownFiles, Visitor
from colab_persist_ext.manager.ledger.states import LIVE
from colab_persist_ext.manager.lifecycle.machines import Machines
from colab_persist_ext.manager.results import Imported, ProjectInfo, ProjectList, Removal
from colab_persist_ext.manager.settings import Settings, location_of
from colab_persist_ext.manager.transfers.reading import Reading, RelayedStore
from colab_persist_ext.stores import storage_type

T = TypeVar("T")

_IMPORTED = "imported "  # With an archive's id, the stored message of its checkpoint.
OLD_COMMAND = (
    "The older colab-persist also installs a command of that name. Remove it with "
    "pip uninstall colab-persist, and install this package again. Until then, "
    "python -m colab_persist_ext is this one's."
)


@dataclass
class Catalogue:
    _settings: Settings
    _ledger: Ledger
    _machines: Machines
    _reading: Reading

    def projects(self, listener: Listener) -> ProjectList:
        """List the projects, the most recently used first."""
        location, ledger = self._settings._store, self._ledger
        try:
            stored, last_known = (
                self._reading.store(location, "", "", self._survey, listener),
                False,
            )
        except NoRuntimeError:
            known = {name: ledger.checkpoints(location, name) for name in ledger.known_projects()}
            runtimes = ledger.select(Allocation, store=location)
            saving = {each.project for row in runtimes for each in row.last_saves}
            stored = {
                name: (None, found) for name, found in known.items() if found or name in saving
            }
            last_known = True
        allocations, found = ledger.select(Allocation, store=location), []
        for name in {
            *stored,
            *(name for row in allocations if row.state in LIVE for name in row.projects),
        }:
            size, checkpoints = stored.get(name, (None, ()))
            last = next((row for row in allocations if name in row.projects), None)
            is_in_use = bool(last and last.state in LIVE)
            times = [each.created_at for each in checkpoints] + (
                [last.requested_at] if last else []
            )
            found.append(
                ProjectInfo(
                    name,
                    time.time() if is_in_use else max(times, default=None),
                    last.hardware if last else None,
                    len(checkpoints),
                    size,
                    last.name if last and is_in_use else None,
                )
            )
        return ProjectList(
            tuple(sorted(found, key=lambda each: -(each.last_used_at or 0))), last_known
        )

    def copy(
        self,
        source: str,
        name: str,
        snapshot: str,
        listener: Listener,
        from_store: StrPath | None = None,
        to_store: StrPath | None = None,
    ) -> Checkpoint:
        origin, goal = self._location(from_store), self._location(to_store)

        def copy(into: Store, store: Store) -> Checkpoint:
            one = partial(whole_projects.copy_object, store, into=into)
            return whole_projects.copy_project(
                Repository(store, source),
                snapshot,
                Repository(into, name),
                store.copy if store is into and isinstance(store, RelayedStore) else one,
                listener,
            )

        def fill(into: Store) -> Checkpoint:
            if origin == goal:
                return copy(into, into)
            return self._reading.store(origin, "", "copy from it", partial(copy, into), listener)

        try:
            made, durability = self._change(name, "copy a project", fill, listener, goal)
        except NoRuntimeError:
            if storage_type(self._settings._store).needs_mount:
                raise
            raise NoRuntimeError(  # The usual advice would start one that has no mount.
                "Only a runtime whose store is drive can use the Drive mount.",
                remedy("Start one with {}, and copy again.", "SessionManager", store="drive"),
            ) from None
        made = replace(made, durability=durability)
        self._ledger.remember(goal, [made])
        text = f"Project {name!r} was {made.message}, and is {format_durability(durability)}."
        listener(Receipt("checkpoint", text))
        if goal != self._settings._store:
            step = remedy("To go on with the copy, set {}.", "SessionManager", store=goal)
            listener(notice("other_store", step))
        return made

    def remove(self, name: str, listener: Listener) -> Removal:
        location = self._settings._store

        def remove(store: Store) -> Pruned:
            return whole_projects.remove_project(Repository(store, name), listener)

        gone, _ = self._change(name, "remove a project", remove, listener)
        self._ledger.remember_all(location, name, [])
        if known := self._ledger.get(KnownFiles, f"{location}/{name}"):
            self._ledger.remove(known)
        for visitor in self._ledger.select(Visitor, project=name):
            self._ledger.remove(visitor)
        for job in self._ledger.select(JobRow, project=name):
            self._ledger.update(job, trials=tuple(trial.without_outputs() for trial in job.trials))
        is_binned, size = storage_type(location).needs_mount, format_bytes(gone.bytes)
        room = (
            f"{size} went to Drive's bin, and is freed once you empty that."
            if is_binned
            else f"That freed {size}."
        )
        listener(
            Receipt(
                "cleanup",
                f"Removed {name!r}, with {format_count(gone.checkpoints, 'checkpoint')}. {room}",
            )
        )
        return Removal(name, gone.checkpoints, gone.bytes * (not is_binned), gone.bytes * is_binned)

    def import_archives(self, folder: Path, name: str | None, listener: Listener) -> Imported:
        if not (found := find_archives(folder)):
            raise InvalidRequestError(
                f"{folder} has no archives of colab-persist. Give its folder from your Drive: "
                "Colab-Persist, or Colab-CUDA up to its version 0.3."
            )
        if name and len(found) > 1:
            raise InvalidRequestError(
                f"{folder} has several projects. To rename one, give its own folder."
            )
        made, refused = list[Checkpoint](), list[str]()
        for origin, manifests in found.items():
            project = name or project_named_after(origin)
            work = partial(self._import, project, manifests, refused, listener)
            checkpoints, durability = self._change(project, "import archives", work, listener)
            made += [replace(each, durability=durability) for each in checkpoints]
        self._ledger.remember(self._settings._store, made)
        known = sum(map(len, found.values())) - len(made) - len(refused)
        text = (
            f"Imported {format_count(len(made), 'archive')}."
            + f" {known} had been before." * bool(known)
        )
        listener(Receipt("checkpoint", text))
        for reason in refused:
            listener(warning("archive_refused", f"Not imported: {reason}."))
        if left_out := sorted({path for each in made for path in each.left_out}):
            listener(
                warning("left_out", f"Left out, as from any checkpoint: {format_names(left_out)}.")
            )
        listener(notice("old_command", OLD_COMMAND))
        return Imported(tuple(made), known, tuple(refused))

    def _import(
        self,
        project: str,
        manifests: list[Path],
        refused: list[str],
        listener: Listener,
        store: Store,
    ) -> list[Checkpoint]:
        repository, made = Repository(store, project), list[Checkpoint]()
        present = repository.listing().checkpoints
        done = {each.message.removeprefix(_IMPORTED) for each in present}
        newest = present[0].message if present else _IMPORTED
        limit = int(self._settings.max_workspace_gib * 2**30)
        with tempfile.TemporaryDirectory(dir=self._ledger.home) as scratch:
            root = Path(scratch, "files")
            workspace = Workspace(repository, root, None, Path(scratch, "cache"))
            for manifest in (each for each in manifests if each.stem not in done):
                try:
                    if not newest.startswith(_IMPORTED) or manifest.stem < newest.removeprefix(
                        _IMPORTED
                    ):
                        raise BadArchiveError(
                            "the project has newer work, so import it under another name"
                        )
                    archive = OldArchive.read(manifest)
                    if archive.unpacked_size > min(limit, shutil.disk_usage(scratch).free):
                        raise BadArchiveError(
                            "it is larger than max_workspace_gib, or than the free disk"
                        )
                    shutil.rmtree(root, ignore_errors=True)
                    if present and not workspace.head:  # So that the history goes on from there.
                        workspace.restore()
                        shutil.rmtree(root)
                    root.mkdir()
                    archive.unpack(root)
                except BadArchiveError as error:
                    refused.append(f"{project}/{manifest.stem}: {error}")
                else:
                    workspace.options = SaveOptions(max_bytes=limit, created_at=archive.created_at)
                    made.append(
                        workspace.save("manual", _IMPORTED + manifest.stem, listener).checkpoint
                    )
        return made

    def _location(self, store: StrPath | None) -> str:
        if not store:
            return self._settings._store
        check_store(os.fspath(store))
        return location_of(os.fspath(store))

    def _survey(self, store: Store) -> dict[str, tuple[int | None, tuple[Checkpoint, ...]]]:
        """The room that each project takes, and its checkpoints."""
        found: dict[str, tuple[int | None, tuple[Checkpoint, ...]]] = {}
        for name in sorted(store.folders()):
            with logged(InvalidRequestError):  # A folder whose name no project can have.
                repository = Repository(store, name)
                inventory = repository.inventory()
                if size := sum(inventory.manifests.values()) + sum(inventory.packs.values()):
                    found[name] = size, repository.listing().checkpoints
        return found

    def _change(
        self,
        project: str,
        action: str,
        work: Callable[[Store], T],
        listener: Listener,
        store: str = "",
    ) -> tuple[T, str]:
        """Write to a project that no runtime has. Also returns the durability of that."""
        location = store or self._settings._store
        with self._ledger.claim_lock(project):
            for row in self._ledger.allocations(LIVE, store=location):
                if project in row.projects and self._machines.locate(row):
                    raise RuntimeBusyError(
                        f"Project {project!r} is in use on runtime {row.name!r}.",
                        remedy("Run {} first.", "stop", runtime=row.name),
                    )
            return self._reading.change(location, action, work, listener)
