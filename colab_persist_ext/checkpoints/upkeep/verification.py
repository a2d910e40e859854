"""Reads back everything that some checkpoints refer to. What they share is read once."""

from collections.abc import Collection, Iterable, Iterator

from colab_persist_ext.checkpoints.format.layout import DamageError, ManifestName
from colab_persist_ext.checkpoints.format.manifest import CheckpointManifest
from colab_persist_ext.checkpoints.format.pack_reader import PackReader
from colab_persist_ext.checkpoints.format.tree import Chunk, Row, display_name, parse_page
from colab_persist_ext.checkpoints.progress import Meter

_MAX_NAMED = 5


class Verifier:
    def __init__(self, reader: PackReader, meter: Meter) -> None:
        self._reader = reader
        self._meter = meter
        self.faults: dict[Chunk, str] = {}

    def check(self, manifests: Collection[CheckpointManifest]) -> dict[ManifestName, str]:
        """What is wrong with each checkpoint that is damaged."""
        pages = {page for m in manifests for pages in m.pages.values() for page in pages}
        self._meter.begin("Reading file lists", size=sum(page.length for page in pages))
        chunks: set[Chunk] = set()
        for page, rows in self._read_pages(pages):
            chunks.update(chunk for _, _, listed in rows for chunk in listed)
            self._meter.advance(size=page.length)

        packs = {chunk.pack for chunk in chunks}
        self._meter.begin("Verifying packs", len(packs), sum(chunk.length for chunk in chunks))
        for chunk in self._reader.map(self._inspect, chunks):
            self._meter.advance(int(chunk.pack in packs), chunk.length)
            packs.discard(chunk.pack)
        self._meter.report()
        if not self.faults:
            return {}

        hits = {
            page: {path: self.faults[c] for path, _, cs in rows for c in cs if c in self.faults}
            for page, rows in self._read_pages(pages)
        }
        return {m.name: why for m in manifests if (why := self._describe(m, hits))}

    def _read_pages(self, pages: Iterable[Chunk]) -> Iterator[tuple[Chunk, list[Row]]]:
        # One page at a time, since a small page can expand into a great many objects.
        for page, blob in self._reader.map(lambda page, blob: (page, blob), pages):
            try:
                yield page, parse_page(bytes(self._reader.decode(page, blob)))
            except DamageError as error:
                self.faults[page] = str(error)

    def _inspect(self, chunk: Chunk, blob: memoryview) -> Chunk:
        try:
            self._reader.decode(chunk, blob)
        except DamageError as error:
            self.faults[chunk] = str(error)
        return chunk

    def _describe(
        self, manifest: CheckpointManifest, hits: dict[Chunk, dict[str, str]]
    ) -> str | None:
        damaged = {}
        for tree, pages in manifest.pages.items():
            for page in pages:
                if page in self.faults:
                    return f"{self.faults[page]}; damaged: the file list"
                damaged.update({display_name(path, tree): why for path, why in hits[page].items()})
        if not damaged:
            return None
        names = ", ".join(list(damaged)[:_MAX_NAMED])
        more = f" and {len(damaged) - _MAX_NAMED:,} more" if len(damaged) > _MAX_NAMED else ""
        return f"{next(iter(damaged.values()))}; damaged: {names}{more}"
