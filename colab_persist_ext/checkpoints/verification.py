"""Reads back everything that a set of checkpoints refers to, each chunk once."""

from collections.abc import Collection

from .layout import DamageError, ManifestName
from .manifest import Manifest
from .pack_reader import PackReader
from .progress import Meter
from .tree import FILES, Chunk, Tree, chunks_of, from_pages, printable

_MAX_NAMED = 5


class Verifier:
    def __init__(self, reader: PackReader, meter: Meter) -> None:
        self._reader = reader
        self._meter = meter
        self._pages: dict[Chunk, bytes] = {}
        self.faults: dict[Chunk, str] = {}

    def check(self, manifests: Collection[Manifest]) -> dict[ManifestName, str]:
        """What is wrong with each checkpoint that is damaged."""
        damage = {}
        chunks: set[Chunk] = set()
        self._meter.begin("Reading file lists")
        for manifest in manifests:
            try:
                chunks.update(chunks_of(self._trees(manifest).values()))
            except DamageError as error:
                damage[manifest.name] = str(error)
            self._meter.advance()

        packs = {chunk.pack for chunk in chunks}
        self._meter.begin("Verifying", len(packs), sum(chunk.length for chunk in chunks))
        for chunk, _ in self._reader.map(self._inspect, chunks):
            self._meter.advance(int(chunk.pack in packs), chunk.length)
            packs.discard(chunk.pack)
        self._meter.report()

        bad_packs = {chunk.pack for chunk in self.faults}
        for manifest in manifests:
            suspect = manifest.name not in damage and bad_packs.intersection(manifest.packs)
            if suspect and (why := self._describe(manifest)):
                damage[manifest.name] = why
        return damage

    def _inspect(self, chunk: Chunk, blob: memoryview, keep: bool = False) -> tuple[Chunk, bytes]:
        try:
            data = self._reader.decode(chunk, blob)
        except DamageError as error:
            self.faults[chunk] = str(error)
            return chunk, b""
        return chunk, bytes(data) if keep else b""

    def _trees(self, manifest: Manifest) -> dict[str, Tree]:
        # Neighbouring checkpoints share most pages, so those of the last one are kept.
        wanted = [page for pages in manifest.pages.values() for page in pages]
        self._pages = {page: self._pages[page] for page in wanted if page in self._pages}
        missing = [page for page in wanted if page not in self._pages]
        self._pages.update(self._reader.map(lambda c, b: self._inspect(c, b, keep=True), missing))
        if bad := next((page for page in wanted if page in self.faults), None):
            raise DamageError(f"{self.faults[bad]}, which holds its file list")
        return {
            tree: from_pages((self._pages[page] for page in pages), manifest.packs)
            for tree, pages in manifest.pages.items()
        }

    def _describe(self, manifest: Manifest) -> str | None:
        hit = {
            path if tree == FILES else f"({tree}) {path}": self.faults[chunk]
            for tree, entries in self._trees(manifest).items()
            for path, entry in entries.items()
            for chunk in entry.chunks
            if chunk in self.faults
        }
        if not hit:
            return None
        names = ", ".join(map(printable, list(hit)[:_MAX_NAMED]))
        more = f" and {len(hit) - _MAX_NAMED:,} more" if len(hit) > _MAX_NAMED else ""
        return f"{next(iter(hit.values()))}; damaged: {names}{more}"
