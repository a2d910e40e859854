"""One save: read what changed, upload the packs, and write the manifest last."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import chain

from colab_persist_ext.base.logs import logged
from colab_persist_ext.checkpoints.format.layout import Inventory, pack_created_at
from colab_persist_ext.checkpoints.format.manifest import Ancestry, CheckpointManifest
from colab_persist_ext.checkpoints.format.pack_writer import PackWriter
from colab_persist_ext.checkpoints.format.tree import (
    FILES,
    STATE,
    Chunk,
    chunks_of,
    display_name,
    to_pages,
)
from colab_persist_ext.checkpoints.progress import Meter
from colab_persist_ext.checkpoints.records import Headroom, Kind, Saved
from colab_persist_ext.checkpoints.repository import Repository
from colab_persist_ext.checkpoints.saving.cache import Baseline, Cache, View
from colab_persist_ext.checkpoints.saving.draft import Draft
from colab_persist_ext.checkpoints.saving.file_reader import FileReader, GrowthWatch
from colab_persist_ext.checkpoints.saving.scan import Scan
from colab_persist_ext.checkpoints.saving.secrecy import SecretSearch
from colab_persist_ext.checkpoints.saving.uploader import Uploader
from colab_persist_ext.checkpoints.upkeep.compaction import compact
from colab_persist_ext.checkpoints.upkeep.retention import ABANDONED_SECONDS
from colab_persist_ext.errors import CheckpointError, StoreError

_MAX_NAMED = 50
_MIN_RESERVE = 256 << 20
_PAUSES = (0, 0.05, 0.15, 0.35, 0.55)
"""The pause before each try at a changing file, in units of `patience`. The sum is over 1."""


class PacksLostError(StoreError):
    """Packs that this save relies on vanished, or proved damaged, while it ran."""


@dataclass
class SaveRun:
    repository: Repository
    cache: Cache
    secrets: SecretSearch
    patience: float
    watch: GrowthWatch
    meter: Meter
    kind: Kind
    message: str
    headroom: Headroom
    created_at: float | None = None
    _old_packs: dict[str, int] = field(default_factory=dict)
    """The sizes of the intact packs that this save may refer to."""

    def run(self, scans: dict[str, Scan], *, reread: bool) -> Saved:
        inventory = self.repository.inventory()
        base = self.cache.load()
        if not base.head:
            self.cache.store(base)  # Record the writer's id now, so that it survives a failed save.
        nearest = base if base.head else self._newest(inventory) or base
        needed = nearest.head.packs if nearest.head else {}
        self._old_packs = self.repository.usable(needed, inventory)
        lost = needed.keys() - self._old_packs.keys()
        drafts = {t: Draft(found, base.views[t], lost, reread=reread) for t, found in scans.items()}
        views = {tree: draft.view for tree, draft in drafts.items()}
        uploader, kept = self._uploader(drafts)
        known = self._known_chunks(nearest, inventory)

        with closing(PackWriter(known, self.cache.folder, uploader.upload)) as packs:
            stale = self._read(drafts, packs)
            left_out = self._left_out(drafts)
            if all(views[tree].entries == nearest.views[tree].entries for tree in views):
                if nearest.head and not lost and self._head_suffices(nearest, stale, inventory):
                    if nearest is not base or views != base.views:
                        self.cache.store(replace(nearest, views=views))
                    return Saved(nearest.head.checkpoint, False, 0, 0, left_out)
                base = replace(nearest, writer=base.writer)
            else:
                trees, reader = [view.entries for view in views.values()], self.repository.reader()
                self.repository.damaged_packs |= compact(trees, self._old_packs, reader, packs)
            pages = {t: list(map(packs.add, to_pages(view.entries))) for t, view in views.items()}
            packs.flush()

        used = list(_chunks(views, pages))
        sizes = self._old_packs | uploader.packs
        sizes = {pack: sizes[pack] for pack in sorted({chunk.pack for chunk in used})}
        sequence, ancestry = _place_in_history(base, self._look_again(sizes))
        entries = views[FILES].entries.values()
        manifest = CheckpointManifest.create(
            self.repository.project,
            sequence=sequence,
            writer=base.writer,
            parent=base.parent,
            ancestry=ancestry,
            created_at=self.created_at or time.time(),
            kind=self.kind,
            message=self.secrets.redact(self.message),
            files=sum(entry.kind != "folder" for entry in entries),
            size=sum(entry.size for entry in entries),
            session_size=sum(entry.size for entry in views[STATE].entries.values()),
            stale=stale,
            left_out=left_out,
            packs=sizes,
            trees=pages,
        )
        self.meter.report()  # The last chance to cancel.
        try:
            size, objects = uploader.commit(manifest)
        except StoreError:
            # The manifest may still arrive, after any number of listings. The next must outrank it.
            last = self.cache.load()
            self.cache.store(replace(last, ancestry=last.ancestry | {base.writer: sequence}))
            raise
        self.cache.store(replace(Baseline.at(manifest, views), writer=base.writer))
        self.cache.forget_uploads()
        rewritten = min(size, _superseded_bytes(nearest, used))
        return Saved(manifest.checkpoint, True, size, objects, left_out, rewritten, kept)

    def _newest(self, inventory: Inventory) -> Baseline | None:
        """The project's newest checkpoint, whose chunks a folder's first save can reuse."""

        def load(manifest: CheckpointManifest) -> Baseline:
            views = {tree: View(self.repository.tree(manifest, tree)) for tree in manifest.pages}
            return Baseline.at(manifest, views)

        if inventory.manifests:
            with logged(CheckpointError):
                return self.repository.first_usable("latest", inventory, load)[1]
        return None

    def _uploader(self, drafts: dict[str, Draft]) -> tuple[Uploader, int]:
        """The uploader, and the bytes that it leaves free for the files of a final save.

        Files that are being rewritten now will be rewritten again, so a timed save keeps their
        size.
        """
        room = self.headroom
        if self.kind != "timed":
            return Uploader(self.repository, self.cache, 0, room.make), 0
        rewritten = sum(draft.rewritten_bytes for draft in drafts.values())
        kept = max(rewritten, min(drafts[FILES].found.size, _MIN_RESERVE))
        uploader = Uploader(self.repository, self.cache, room.reserve + kept, room.make)
        # A save that stops halfway leaves packs that only take up room.
        uploader.expect(min(room.usual, sum(draft.unread_bytes for draft in drafts.values())))
        return uploader, kept

    def _known_chunks(self, base: Baseline, inventory: Inventory) -> dict[str, Chunk]:
        """The chunks that are already stored: the last checkpoint's, and an unfinished save's."""
        unfinished = []
        for chunks in self.cache.uploads():
            pack, size = chunks[-1].pack, chunks[-1].offset + chunks[-1].length
            # Reuse only packs that are much too young for a prune to take them for abandoned.
            if time.time() - pack_created_at(pack) < ABANDONED_SECONDS / 2:
                self._old_packs |= self.repository.usable({pack: size}, inventory)
                unfinished += chunks
        held = chain(unfinished, _chunks(base.views, base.head.pages if base.head else {}))
        return {chunk.digest: chunk for chunk in held if chunk.pack in self._old_packs}

    def _read(self, drafts: dict[str, Draft], packs: PackWriter) -> tuple[str, ...]:
        """Bring the drafts up to date, and name the files that stay stale."""
        files = sum(len(draft.unread) for draft in drafts.values())
        self.meter.begin("Saving", files, sum(draft.unread_bytes for draft in drafts.values()))
        reader = FileReader(packs, self.secrets, self.patience, self.watch, self.meter)
        for pause in _PAUSES:
            if any(draft.unread for draft in drafts.values()):
                time.sleep(pause * self.patience)
                for draft in drafts.values():
                    draft.read(reader, self.meter, last_try=pause == _PAUSES[-1])
                self.meter.report()
        return self._name({tree: draft.give_up() for tree, draft in drafts.items()})

    def _left_out(self, drafts: dict[str, Draft]) -> tuple[str, ...]:
        """The paths that the save omits. Files with secrets come first, as the least expected."""
        withheld = self._name({tree: draft.withheld for tree, draft in drafts.items()})
        excluded = self._name({tree: draft.found.left_out for tree, draft in drafts.items()})
        return (withheld + excluded)[:_MAX_NAMED]

    def _name(self, paths: dict[str, list[str]]) -> tuple[str, ...]:
        names = [display_name(self.secrets.redact(path), t) for t in paths for path in paths[t]]
        names.sort(key=lambda name: (name.count("/", 0, -1), name))
        return tuple(names[:_MAX_NAMED])

    def _head_suffices(self, base: Baseline, stale: tuple[str, ...], inventory: Inventory) -> bool:
        """Whether the head, which has the right files, can stand in for this save."""
        assert base.head
        head, message = base.head.checkpoint, self.secrets.redact(self.message)
        return (
            not base.rolled_back
            and base.ancestry.get(base.writer, 0) <= head.sequence  # No later one may yet arrive.
            and head.stale == stale
            and (self.kind != "manual" or (head.kind, head.message) == ("manual", message))
            and self.repository.holds(base.head, inventory)
        )

    def _look_again(self, used: dict[str, int]) -> Inventory:
        """List the store again, and raise if another writer has pruned an old pack that we use.

        Our own new packs are not checked, since they may be slow to show in a listing.
        """
        inventory = self.repository.inventory()
        relied_on = {pack: size for pack, size in used.items() if pack in self._old_packs}
        if self.repository.usable(relied_on, inventory) != relied_on:
            raise PacksLostError("Packs vanished from the store during the save. Save again.")
        return inventory


def _chunks(views: dict[str, View], pages: Mapping[str, Iterable[Chunk]]) -> Iterator[Chunk]:
    return chain(*pages.values(), chunks_of(view.entries for view in views.values()))


def _superseded_bytes(base: Baseline, used: Iterable[Chunk]) -> int:
    """The bytes that `base` refers to and the new checkpoint does not, compared by content."""
    if not base.head:
        return 0
    kept = {chunk.digest for chunk in used}
    gone = {
        c.digest: c.length for c in _chunks(base.views, base.head.pages) if c.digest not in kept
    }
    return sum(gone.values()) + len(base.head.encoded)


def _place_in_history(base: Baseline, inventory: Inventory) -> tuple[int, Ancestry]:
    """The sequence number and the ancestry of the new checkpoint."""
    sequence = max(inventory.next_sequence, 1 + max(base.ancestry.values(), default=0))
    present = {name.writer for name in inventory.manifests}
    ancestry = {writer: last for writer, last in base.ancestry.items() if writer in present}
    # Claim all of this writer's earlier checkpoints, even one that a kill kept out of the cache.
    return sequence, ancestry | {base.writer: sequence - 1}
