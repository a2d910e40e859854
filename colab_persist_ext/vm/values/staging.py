"""Stages the files that a new save adds to a folder, with little memory and in a short pause."""

import shutil
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from colab_persist_ext.vm.reduction import RawBytes
from colab_persist_ext.vm.values.folder import StoredRecord, VariablesFolder, VariablesManifest
from colab_persist_ext.vm.values.hub import Candidate, HubCache, reference_to
from colab_persist_ext.vm.values.records import APART_BYTES, Record, name_of

_MOST_MEMORY_BYTES = 512 << 20
_SPARE_MEMORY_BYTES = 1 << 30
_PIECE_BYTES = 16 << 20

# For each of the last few saves, the file name that belongs to each blob's stamp. A blob with a
# known stamp need not be read, so a frozen model is not copied off the GPU again.
_names_by_stamp: deque[dict[Hashable, str]] = deque(maxlen=8)


class NotOnHubError(Exception):
    """A tensor that was assumed to be on the Hub is not. The next snapshot will store it."""


class StagedSave:
    """New files wait in `staging`, on the folder's disk, until `commit`.

    With `is_brief`, data is copied to memory where it fits, and written later by `write`. With
    `trusts_hub`, comparing tensors with the Hub's files is also left to `write`, which may then
    raise `NotOnHubError`.
    """

    def __init__(
        self,
        folder: VariablesFolder,
        staging: Path,
        hub: HubCache | None,
        is_brief: bool,
        trusts_hub: bool,
    ) -> None:
        self._folder, self._staging, self._hub = folder, staging, hub
        spare = psutil.virtual_memory().available - _SPARE_MEMORY_BYTES
        self._room = min(spare // 2, _MOST_MEMORY_BYTES) if is_brief else 0
        self._trusts_hub = trusts_hub
        self._copies: dict[str, list[memoryview | bytes]] = {}
        self._names: set[str] = set()
        self._unproven: list[tuple[dict[str, Any], list[Candidate]]] = []
        self._stamps: dict[Hashable, str] = {}
        self._earlier_stamps = list(_names_by_stamp)
        _names_by_stamp.append(self._stamps)

    def add(self, record: Record) -> StoredRecord:
        parts = _held_parts(record)
        stored = StoredRecord(file=self._keep(name_of(parts), parts, False), **record.layout())
        if apart := {str(position): self._place(blob) for position, blob in _large_blobs(record)}:
            stored["apart"] = apart
        return stored

    def is_unchanged(self, record: Record, stored: StoredRecord) -> bool:
        """Whether `record`, a later pickling, equals what `add` stored as `stored`."""
        taken = [place.get("hash", place["file"]) for place in stored.get("apart", {}).values()]
        now = (self._known(b.stamp()) or name_of([b.read()]) for _, b in _large_blobs(record))
        return name_of(_held_parts(record)) == stored["file"] and list(now) == taken

    def write(self) -> None:
        while self._copies:
            self._stage(self._copies.popitem()[1])
        are_proven = [self._prove(*claim) for claim in self._unproven]
        self._unproven.clear()
        if not all(are_proven):
            raise NotOnHubError

    def commit(self, manifest: VariablesManifest) -> None:
        self._folder.commit(manifest, (self._staging / name for name in self._names))

    def discard(self) -> None:
        self._copies.clear()
        shutil.rmtree(self._staging, ignore_errors=True)

    def _place(self, blob: RawBytes) -> dict[str, Any]:
        memory, stamp = None, blob.stamp()
        name = self._known(stamp) or name_of([memory := blob.read()])
        place = self._on_hub(blob, name)
        if place is None and not self._has(name, blob.size):
            name = self._keep(name, [blob.read() if memory is None else memory], blob.is_copy)
        # Another thread may have changed it between the stamp and the reading.
        if stamp is not None and (memory is None or stamp == blob.stamp()):
            self._stamps[stamp] = name
        return place or {"file": name}

    def _known(self, stamp: Hashable) -> str | None:
        tables = (self._stamps, *self._earlier_stamps)
        return next((table[stamp] for table in tables if stamp in table), None)

    def _on_hub(self, blob: RawBytes, name: str) -> dict[str, Any] | None:
        if not self._hub:
            return None
        if place := self._hub.place_of(name):
            return place
        candidates = self._hub.unread_candidates(blob)
        if not (candidates and self._trusts_hub):
            return self._hub.place_of(name, candidates)
        self._unproven.append((place := reference_to(candidates[0][1], name), candidates))
        return place

    def _prove(self, place: dict[str, Any], candidates: list[Candidate]) -> bool:
        proven = self._hub and self._hub.place_of(place["hash"], candidates)
        place.update(proven or {})
        return bool(proven)

    def _has(self, name: str, size: int) -> bool:
        return name in self._names or self._folder.holds(name, size)

    def _keep(self, name: str, parts: Sequence[memoryview], are_copies: bool) -> str:
        """Keep the data, and return its name, which is not `name` if a thread has changed it."""
        size = sum(map(len, parts))
        if self._has(name, size):
            return name
        if size <= self._room:
            self._room -= size
            copies: list[memoryview | bytes] = [p if are_copies else bytes(p) for p in parts]
            self._copies[name := name if are_copies else name_of(copies)] = copies
        else:
            name = self._stage(parts)
        self._names.add(name)
        return name

    def _stage(self, parts: Iterable[memoryview | bytes]) -> str:
        def write() -> Iterator[bytes]:
            for part in parts:
                for start in range(0, len(part), _PIECE_BYTES):
                    file.write(piece := bytes(part[start : start + _PIECE_BYTES]))
                    yield piece

        self._staging.mkdir(parents=True, exist_ok=True)
        with (draft := self._staging / "draft").open("wb") as file:
            name = name_of(write())
        draft.replace(self._staging / name)
        return name


def _held_parts(record: Record) -> list[memoryview]:
    return [*(blob.read() for blob in record.blobs if blob.size < APART_BYTES), *record.chunks]


def _large_blobs(record: Record) -> Iterator[tuple[int, RawBytes]]:
    return ((position, b) for position, b in enumerate(record.blobs) if b.size >= APART_BYTES)
