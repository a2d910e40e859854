"""One save: read what changed, upload the packs, and write the manifest last."""

import io
import time
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import chain

from ..errors import StoreError
from ..events import format_bytes
from .cache import Baseline, Cache
from .capture import FileCapture
from .compaction import compact
from .draft import Draft
from .layout import Inventory, pack_created_at, pack_key
from .manifest import Manifest, merge
from .pack_writer import Pack, PackWriter
from .progress import Meter
from .records import Kind, Saved, SaveOptions
from .repository import Repository
from .retention import ABANDONED_SECONDS
from .scan import Scan
from .stability import GrowthWatch
from .tree import FILES, Chunk, chunks_of, printable, to_pages

MAX_NAMED = 50
_PAUSES = (0.05, 0.25, 0.75)
"""Before each retry, as shares of the patience. Together they exceed it."""
_MIN_RESERVE = 256 << 20


class PacksLostError(StoreError):
    """Packs that this save relies on vanished, or proved damaged, while it ran."""


@dataclass
class Save:
    repository: Repository
    cache: Cache
    options: SaveOptions
    watch: GrowthWatch
    meter: Meter
    kind: Kind
    message: str
    _old_packs: dict[str, int] = field(default_factory=dict)
    """The intact packs that this save may refer to."""
    _new_packs: dict[str, int] = field(default_factory=dict)
    _reserve: int = 0

    def run(self, base: Baseline, scans: dict[str, Scan], *, reread: bool) -> Saved:
        inventory = self.repository.inventory()
        needed = base.head.packs if base.head else {}
        self._old_packs = self.repository.usable(needed, inventory)
        lost = needed.keys() - self._old_packs.keys()
        drafts = {
            tree: Draft(found, base.views[tree], lost, reread=reread)
            for tree, found in scans.items()
        }
        if self.kind == "timed":
            rewritten = sum(draft.rewritten_bytes for draft in drafts.values())
            self._reserve = max(rewritten, min(scans[FILES].size, _MIN_RESERVE))

        self.cache.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        known = self._known_chunks(base, inventory)
        with closing(PackWriter(known, self.cache.folder, self._upload)) as packs:
            stale = self._read(drafts, packs)
            views = {tree: draft.view for tree, draft in drafts.items()}
            left_out = self._left_out(drafts)
            same = all(views[tree].entries == base.views[tree].entries for tree in views)
            if base.head and same and not lost and self._head_will_do(base, stale, inventory):
                if views != base.views:
                    self.cache.store(replace(base, views=views))
                return Saved(base.head.checkpoint, False, 0, 0, left_out)
            trees = [view.entries for view in views.values()]
            if not same:
                reader = self.repository.reader()
                self.repository.damaged_packs |= compact(trees, self._old_packs, reader, packs)
            pages = {
                tree: [packs.add(page) for page in to_pages(view.entries)]
                for tree, view in views.items()
            }
            packs.flush()

        used = {chunk.pack for chunk in chain(chunks_of(trees), *pages.values())}
        inventory = self._confirm(used)
        sizes = self._old_packs | self._new_packs
        sequence = max(inventory.next_sequence, 1 + max(base.ancestry.values(), default=0))
        writers = {name.writer for name in inventory.manifests}
        # Claiming all our earlier sequences covers a manifest that a kill kept out of the cache.
        ancestry = merge(base.ancestry, {base.writer: sequence - 1})
        entries = views[FILES].entries.values()
        manifest = Manifest.create(
            self.repository.project,
            sequence=sequence,
            writer=base.writer,
            parent=base.parent,
            ancestry={writer: n for writer, n in ancestry.items() if writer in writers},
            created_at=time.time(),
            kind=self.kind,
            message=self.message,
            files=sum(entry.kind != "folder" for entry in entries),
            size=sum(entry.size for entry in entries),
            stale=stale,
            left_out=left_out,
            packs={pack: sizes[pack] for pack in sorted(used)},
            trees=pages,
        )
        self.meter.report()  # The last chance to cancel.
        key = manifest.name.key(self.repository.project)
        self.repository.store.write(key, io.BytesIO(manifest.encoded))
        snapshot = manifest.checkpoint.snapshot
        self.cache.store(Baseline(manifest, views, base.writer, snapshot, manifest.lineage))
        self.cache.forget_uploads()
        written = sum(self._new_packs.values()) + len(manifest.encoded)
        return Saved(manifest.checkpoint, True, written, len(self._new_packs) + 1, left_out)

    def _known_chunks(self, base: Baseline, inventory: Inventory) -> dict[str, Chunk]:
        """What need not be stored again: the head's chunks, and those of an unfinished save."""
        unfinished = []
        for chunks in self.cache.uploads():
            pack, size = chunks[-1].pack, chunks[-1].offset + chunks[-1].length
            # Well before a prune may take them for abandoned.
            if time.time() - pack_created_at(pack) < ABANDONED_SECONDS / 2:
                self._old_packs |= self.repository.usable({pack: size}, inventory)
                unfinished += chunks
        pages = base.head.pages.values() if base.head else ()
        held = chain(unfinished, *pages, chunks_of(view.entries for view in base.views.values()))
        return {chunk.digest: chunk for chunk in held if chunk.pack in self._old_packs}

    def _read(self, drafts: dict[str, Draft], packs: PackWriter) -> tuple[str, ...]:
        """Bring the drafts up to date, and name the files that stay stale."""
        files = sum(len(draft.unread) for draft in drafts.values())
        self.meter.begin("Saving", files, sum(draft.unread_bytes for draft in drafts.values()))
        if files:
            capture = FileCapture(packs, self.options, self.watch, self.meter)
            for pause in (0, *_PAUSES):
                if any(draft.unread for draft in drafts.values()):
                    time.sleep(pause * self.options.patience)
                    for draft in drafts.values():
                        draft.read(capture, self.meter)
                    self.meter.report()
        return self._name({tree: draft.give_up() for tree, draft in drafts.items()})

    def _left_out(self, drafts: dict[str, Draft]) -> tuple[str, ...]:
        """Files with secrets come first: nobody would guess that they are missing."""
        withheld = self._name({tree: draft.withheld for tree, draft in drafts.items()})
        excluded = self._name({tree: draft.found.left_out for tree, draft in drafts.items()})
        return (withheld + excluded)[:MAX_NAMED]

    def _name(self, paths: dict[str, list[str]]) -> tuple[str, ...]:
        names = [
            path if tree == FILES else f"({tree}) {path}" for tree in paths for path in paths[tree]
        ]
        names.sort(key=lambda name: (name.count("/", 0, -1), name))
        return tuple(printable(redact(name, self.options)) for name in names[:MAX_NAMED])

    def _head_will_do(self, base: Baseline, stale: tuple[str, ...], inventory: Inventory) -> bool:
        assert base.head
        head = base.head.checkpoint
        return (
            not base.rolled_back
            and head.stale == stale
            and (self.kind != "manual" or (head.kind, head.message) == ("manual", self.message))
            and self.repository.holds(base.head, inventory)
        )

    def _confirm(self, used: set[str]) -> Inventory:
        """Look again at the older packs, since another writer may have pruned meanwhile."""
        inventory = self.repository.inventory()
        relied_on = {pack: size for pack, size in self._old_packs.items() if pack in used}
        if self.repository.usable(relied_on, inventory) != relied_on:
            raise PacksLostError("Packs vanished from the store during the save. Save again.")
        return inventory

    def _upload(self, pack: Pack) -> None:
        store = self.repository.store
        free = store.free_space() if self.kind == "timed" else None
        if free is not None and free - pack.size < self._reserve:
            raise StoreError(
                f"The timed save stopped to leave room for a last one: the store has "
                f"{format_bytes(free)} free, and {format_bytes(self._reserve)} is kept for that. "
                f"Prune old checkpoints or free some space (on Drive, empty the bin too)."
            )
        store.write(pack_key(self.repository.project, pack.name), pack.file)
        self._new_packs[pack.name] = pack.size
        self.cache.note_upload(pack.chunks)


def redact(text: str, options: SaveOptions) -> str:
    for secret in sorted(filter(None, options.secrets), key=len, reverse=True):
        text = text.replace(secret.decode(errors="surrogateescape"), "[secret]")
    return text
