"""What a workspace's saves remember on the local disk. Losing it costs time, and never data."""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from sys import intern
from typing import Any

from colab_persist_ext.base.drafts import replacing
from colab_persist_ext.base.logs import logged
from colab_persist_ext.checkpoints.format.layout import DamageError, new_writer
from colab_persist_ext.checkpoints.format.manifest import Ancestry, CheckpointManifest
from colab_persist_ext.checkpoints.format.tree import FILES, STATE, Chunk, Entry, Tree, to_json
from colab_persist_ext.checkpoints.saving.scan import Stamp, stamp_of

_VERSION = 1
_ROWS_PER_LINE = 1000


@dataclass
class View:
    """One tree of the last checkpoint, and the stamps of the files on disk that match it."""

    entries: Tree = field(default_factory=dict)
    stamps: dict[str, Stamp] = field(default_factory=dict)
    """A file with a stamp and no entry was withheld because it holds a secret."""


@dataclass
class Baseline:
    """The checkpoint that the workspace was last equal to, and what the next one continues."""

    head: CheckpointManifest | None = None
    views: dict[str, View] = field(default_factory=lambda: {FILES: View(), STATE: View()})
    writer: str = field(default_factory=new_writer)
    parent: str | None = None
    ancestry: Ancestry = field(default_factory=dict)

    @classmethod
    def at(cls, head: CheckpointManifest, views: dict[str, View]) -> "Baseline":
        """The baseline of a new writer that continues from `head`."""
        return cls(head, views, parent=head.checkpoint.snapshot, ancestry=head.lineage)

    @property
    def rolled_back(self) -> bool:
        """Whether an older checkpoint was restored, and no save has recorded that yet."""
        return self.head is not None and self.parent != self.head.checkpoint.snapshot


class Cache:
    def __init__(self, folder: Path, project: str) -> None:
        self.folder = folder
        self._project = project
        self._baseline_file = folder / f"{project}.baseline"
        self._journal_file = folder / f"{project}.journal"
        self._journal_lock = threading.Lock()
        self._loaded: tuple[Stamp | None, Baseline] = None, Baseline()

    def load(self) -> Baseline:
        try:
            with self._baseline_file.open("rb") as file:
                stamp = stamp_of(os.fstat(file.fileno()))
                if stamp != self._loaded[0]:
                    self._loaded = stamp, self._parse(map(json.loads, file))
        except (OSError, ValueError, LookupError, TypeError, StopIteration, DamageError):
            pass  # Carry on from what is in memory, which at first is nothing.
        return self._loaded[1]

    def store(self, baseline: Baseline) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(self._baseline_file) as file:
            file.writelines(f"{to_json(line)}\n".encode("ascii") for line in _lines(baseline))
        self._loaded = stamp_of(self._baseline_file.stat()), baseline

    def forget_uploads(self) -> None:
        self._journal_file.unlink(missing_ok=True)

    def note_upload(self, chunks: list[Chunk]) -> None:
        """Let the next save use this pack, should this one never reach its manifest."""
        with self._journal_lock, self._journal_file.open("a", encoding="ascii") as file:
            file.write("\n" + to_json(chunks))

    def uploads(self) -> list[list[Chunk]]:
        """The chunks of each pack that was uploaded since the baseline."""
        packs = []
        with suppress(FileNotFoundError), self._journal_file.open("rb") as file:
            for line in file:
                with logged(ValueError, TypeError):  # A line that a kill cut off.
                    packs.append([Chunk(*row) for row in json.loads(line)])
        return packs

    def _parse(self, lines: Iterator[Any]) -> Baseline:
        version, head, writer, parent, ancestry, count = next(lines)
        if version != _VERSION:
            raise ValueError("written by another release")
        manifest = CheckpointManifest.parse(self._project, head.encode()) if head else None
        baseline = Baseline(manifest, writer=writer, parent=parent, ancestry=ancestry)
        for tree, rows in lines:
            view = baseline.views[tree]
            count -= len(rows)
            for path, entry, stamp in rows:
                if entry:
                    kind, mode, mtime_ns, chunks, target = entry
                    chunks = tuple([Chunk(d, s, intern(p), o, n) for d, s, p, o, n in chunks])
                    view.entries[path] = Entry(kind, mode, mtime_ns, chunks, target)
                if stamp:
                    view.stamps[path] = tuple(stamp)
        if count:
            raise ValueError("cut short")
        return baseline


def _lines(baseline: Baseline) -> Iterator[object]:
    paths = {tree: list(view.entries | view.stamps) for tree, view in baseline.views.items()}
    head = baseline.head and baseline.head.encoded.decode()
    count = sum(map(len, paths.values()))
    yield _VERSION, head, baseline.writer, baseline.parent, baseline.ancestry, count
    for tree, view in baseline.views.items():
        for start in range(0, len(paths[tree]), _ROWS_PER_LINE):
            batch = paths[tree][start : start + _ROWS_PER_LINE]
            yield tree, [(path, view.entries.get(path), view.stamps.get(path)) for path in batch]
