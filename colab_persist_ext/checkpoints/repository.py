"""One project's checkpoints in a store: list, restore, verify and prune them."""

import re
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

from colab_persist_ext.checkpoints.backends.store import MissingObjectError, Store
from colab_persist_ext.checkpoints.format.layout import (
    DamageError,
    Inventory,
    ManifestName,
    pack_key,
)
from colab_persist_ext.checkpoints.format.manifest import CheckpointManifest, snapshot_id
from colab_persist_ext.checkpoints.format.pack_reader import PackReader
from colab_persist_ext.checkpoints.format.tree import FILES, STATE, Tree, from_pages
from colab_persist_ext.checkpoints.progress import Meter
from colab_persist_ext.checkpoints.records import (
    Checkpoint,
    Listing,
    Pruned,
    Restored,
    Verification,
)
from colab_persist_ext.checkpoints.restoring.extract import extract
from colab_persist_ext.checkpoints.restoring.staging import StagingFolder, require_vacant
from colab_persist_ext.checkpoints.upkeep import retention
from colab_persist_ext.checkpoints.upkeep.verification import Verifier
from colab_persist_ext.errors import CheckpointError, InvalidRequestError
from colab_persist_ext.events import Listener, ignore

R = TypeVar("R")
_PROJECT = re.compile(r"[A-Za-z0-9_-]{1,64}")
_PARALLEL_READS = 8
_SAVES_AHEAD = 3


class Repository:
    """`purge`, if given, deletes unneeded packs in place of `store.delete`."""

    def __init__(
        self, store: Store, project: str, purge: Callable[[str], None] | None = None
    ) -> None:
        if not _PROJECT.fullmatch(project):
            raise InvalidRequestError(
                f"{project!r} is not a project name. Use 1 to 64 letters, digits, _ and -."
            )
        self.store = store
        self.project = project
        self._purge = purge or store.delete
        self.damaged_packs: set[str] = set()
        """Packs that a read has shown to be damaged. Later saves store their chunks again."""

    def listing(self) -> Listing:
        """List the checkpoints. A whole one has a sound manifest, and all its packs in full."""
        whole, _, faults = self._survey(self.inventory())
        return Listing(
            checkpoints=tuple(manifest.checkpoint for manifest in whole),
            passed_over=_explain(faults),
            heads=tuple(manifest.checkpoint.snapshot for manifest in retention.heads(whole)),
        )

    def find(self, snapshot: str) -> Checkpoint:
        """The whole checkpoint that `snapshot` names. Raises as a restore of it would."""
        return self.first_usable(snapshot, self.inventory(), lambda found: found)[0].checkpoint

    def restore(self, snapshot: str, target: Path, listener: Listener = ignore) -> Restored:
        """Put the files of `snapshot` (an id, the start of one, or `latest`) into a new folder."""
        require_vacant(target)
        meter = Meter(listener, "restore")

        def attempt(manifest: CheckpointManifest) -> None:
            tree = self.tree(manifest, FILES)
            with local_errors(f"restore into {target}"), closing(StagingFolder(target)) as stage:
                stage.require_room([tree])
                meter.begin("Restoring", manifest.checkpoint.files, manifest.checkpoint.size)
                extract(tree, stage.folder, self.reader(), meter)
                meter.report()
                stage.publish()

        return self.first_usable(snapshot, self.inventory(), attempt)[0]

    def read_state(self, snapshot: str, name: str) -> bytes | None:
        """One file of a checkpoint's state tree, or None if it has no such file."""

        def attempt(manifest: CheckpointManifest) -> bytes | None:
            entry = self.tree(manifest, STATE).get(name)
            if entry is None or entry.kind != "file":
                return None
            return b"".join(self.reader().load(entry.chunks))

        return self.first_usable(snapshot, self.inventory(), attempt)[1]

    def has_state(self, snapshot: str) -> bool:
        def attempt(manifest: CheckpointManifest) -> bool:
            return any(entry.kind == "file" for entry in self.tree(manifest, STATE).values())

        return self.first_usable(snapshot, self.inventory(), attempt)[1]

    def verify(self, listener: Listener = ignore) -> Verification:
        """Read every chunk of every checkpoint back, and name what is damaged."""
        inventory = self.inventory()
        whole, _, faults = self._survey(inventory)
        verifier = Verifier(self.reader(), Meter(listener, "verify"))
        faults |= verifier.check(whole)
        self.damaged_packs.update(chunk.pack for chunk in verifier.faults)
        damaged = tuple(name.snapshot for name in sorted(faults, reverse=True))
        return Verification(len(inventory.manifests), _explain(faults), damaged)

    def prune(self, anchor: str, keep: Collection[str] = (), now: float | None = None) -> Pruned:
        """Thin the checkpoints older than `anchor`, which the caller saw whole on a fresh mount.

        On the Drive mount a delete can overtake an upload, so a newer checkpoint may not be there
        yet.
        """
        now = time.time() if now is None else now
        inventory = self.inventory()
        _, base = self.first_usable(anchor, inventory, lambda manifest: manifest)
        whole, broken, _ = self._survey(inventory)
        doomed = {m.name for m in retention.expired_checkpoints(whole, base, keep, now)}
        doomed.update(retention.abandoned_checkpoints(broken, whole, base, keep, now))
        return self._remove(doomed, {m.name: m for m in whole} | broken, inventory, now)

    def make_room(
        self, needed: int, pending: Collection[str] = (), keep: Collection[str] = ()
    ) -> Pruned:
        """Delete checkpoints to free `needed` bytes. `pending` ones may still be uploading."""
        now, inventory = time.time(), self.inventory()
        whole, broken, _ = self._survey(inventory)
        # With an unreadable manifest no pack may be deleted, so nothing would be freed.
        if not all(broken.values()):
            return Pruned(0, 0)
        sound = [manifest for manifest in whole if self.damaged_packs.isdisjoint(manifest.packs)]
        doomed = {m.name for m in retention.checkpoints_for_room(sound, needed, pending, keep, now)}
        return self._remove(doomed, {m.name: m for m in whole} | broken, inventory, now)

    def shortfall(self) -> int:
        """The bytes that the store lacks for a few more saves like the largest recent one."""
        if (free := self.store.free_space()) is None:
            return 0
        latest = self._survey(self.inventory())[0][: retention.KEEP_RECENT]
        added = (
            sum(size for pack, size in later.packs.items() if pack not in earlier.packs)
            for later, earlier in pairwise(latest)
        )
        return max(0, _SAVES_AHEAD * max(added, default=0) - free)

    # What follows is for the rest of the engine.

    def inventory(self) -> Inventory:
        return Inventory.from_listing(self.project, self.store.list(self.project))

    def reader(self) -> PackReader:
        return PackReader(self.store, self.project)

    def tree(self, manifest: CheckpointManifest, tree: str) -> Tree:
        return from_pages(self.reader().load(manifest.pages[tree]), manifest.packs)

    def usable(self, packs: dict[str, int], inventory: Inventory) -> dict[str, int]:
        """Those of `packs` that a new checkpoint may refer to."""
        intact = inventory.intact(packs)
        return {pack: size for pack, size in intact.items() if pack not in self.damaged_packs}

    def holds(self, manifest: CheckpointManifest, inventory: Inventory) -> bool:
        return manifest.name in inventory.manifests and self._try_read(manifest.name)[0] is not None

    def first_usable(
        self, snapshot: str, inventory: Inventory, attempt: Callable[[CheckpointManifest], R]
    ) -> tuple[Restored, R]:
        """Run `attempt` on the named checkpoint, or on the newest in which it finds no damage."""
        faults = {}
        for name in self._candidates(snapshot, inventory):
            try:
                manifest = self._read(name)
                inventory.require(manifest.packs)
                result = attempt(manifest)
            except DamageError as error:
                faults[name] = str(error)
            else:
                return Restored(manifest.checkpoint, _explain(faults)), result
        what = "No checkpoint" if snapshot == "latest" else f"No checkpoint {snapshot}"
        raise CheckpointError(
            f"{what} of project {self.project} is whole ({'; '.join(_explain(faults)[:5])}). "
            "Choose another checkpoint or project. If the store is on Drive, it may still be "
            "syncing, or the missing files may be in its bin."
        )

    def _remove(
        self,
        doomed: set[ManifestName],
        manifests: dict[ManifestName, CheckpointManifest | None],
        inventory: Inventory,
        now: float,
    ) -> Pruned:
        # Manifests go first, so that a kill leaves spare packs rather than torn checkpoints.
        for name in sorted(doomed):
            self.store.delete(name.key(self.project))
        freed = sum(inventory.manifests[name] for name in doomed)

        if doomed:  # Deleting takes time, in which another writer may have saved.
            arrived = self.inventory().manifests.keys() - manifests.keys()
            manifests |= {name: self._try_read(name)[0] for name in arrived}
        remaining = [manifest for name, manifest in manifests.items() if name not in doomed]
        if all(remaining):  # There is no telling which packs an unreadable manifest needs.
            removed = filter(None, (manifests[name] for name in doomed))
            for pack in retention.unused_packs(inventory, filter(None, remaining), removed, now):
                self._purge(pack_key(self.project, pack))
                freed += inventory.packs[pack]
        return Pruned(len(doomed), freed)

    def _candidates(self, snapshot: str, inventory: Inventory) -> list[ManifestName]:
        names = list(inventory.manifests)
        if not names:
            raise InvalidRequestError(
                f"Project {self.project} has no checkpoints in this store. "
                f"Check the project's name and the store."
            )
        if snapshot == "latest":
            return names
        prefix = snapshot.strip().lower()
        matches = [name for name in names if prefix and name.snapshot.startswith(prefix)]
        if len(matches) != 1:
            problem = "several checkpoints that start with" if matches else "no checkpoint"
            shown = ", ".join(name.snapshot for name in (matches or names)[:5])
            raise InvalidRequestError(
                f"Project {self.project} has {problem} {snapshot!r}. Choose one such as {shown}."
            )
        return matches

    def _read(self, name: ManifestName) -> CheckpointManifest:
        try:
            encoded = self.store.read(name.key(self.project))
        except MissingObjectError:
            raise DamageError("its manifest is missing") from None
        if snapshot_id(encoded) != name.snapshot:
            raise DamageError("its manifest is cut short or altered")
        manifest = CheckpointManifest.parse(self.project, encoded)
        if manifest.name != name:
            raise DamageError("its manifest has been renamed")
        return manifest

    def _try_read(self, name: ManifestName) -> tuple[CheckpointManifest | None, str]:
        try:
            return self._read(name), ""
        except DamageError as error:
            return None, str(error)

    def _survey(
        self, inventory: Inventory
    ) -> tuple[
        list[CheckpointManifest],
        dict[ManifestName, CheckpointManifest | None],
        dict[ManifestName, str],
    ]:
        """The whole checkpoints, newest first; the others; and what is wrong with those."""
        with ThreadPoolExecutor(_PARALLEL_READS, "checkpoint") as pool:
            results = list(pool.map(self._try_read, inventory.manifests))
        whole, broken, faults = [], {}, {}
        for name, (manifest, fault) in zip(inventory.manifests, results, strict=True):
            try:
                if manifest is None:
                    raise DamageError(fault)
                inventory.require(manifest.packs)
                whole.append(manifest)
            except DamageError as error:
                broken[name], faults[name] = manifest, str(error)
        return whole, broken, faults


@contextmanager
def local_errors(action: str) -> Iterator[None]:
    """Explain a failure of the local disk. The store explains its own."""
    try:
        yield
    except (OSError, UnicodeError) as error:
        raise CheckpointError(
            f"Cannot {action}: {error}. Check the free space and permissions, then try again."
        ) from error


def _explain(faults: dict[ManifestName, str]) -> tuple[str, ...]:
    return tuple(f"{name.snapshot}: {faults[name]}" for name in sorted(faults, reverse=True))
