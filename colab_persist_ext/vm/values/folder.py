"""The stored form of a namespace: `manifest.json`, and files in `records/`.

Each record is a file, and so is each large blob. Files are named by their content, so an unchanged
one is not written again. The manifest is replaced last, so the folder always holds one whole save.
"""

import json
import mmap
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Sequence
from io import BufferedReader
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import psutil

from colab_persist_ext.drafts import write_atomically
from colab_persist_ext.errors import CheckpointError, NewerFormatError
from colab_persist_ext.protocol import wire
from colab_persist_ext.vm.values.hub import HubCache, HubReader
from colab_persist_ext.vm.values.records import (
    APART_BYTES,
    Record,
    RecordLayout,
    name_of,
    read_blob,
    record_size,
)
from colab_persist_ext.vm.values.reduction import UnfitError
from colab_persist_ext.vm.values.sharing import Loader

VERSION = 2
_SPARE_MEMORY_BYTES = 1 << 30


class StoredRecord(RecordLayout):
    file: str


class Section(TypedDict):
    names: list[str]  # One for each of the first records, in the order of loading.
    records: list[StoredRecord]


class VariablesManifest(TypedDict):
    version: int
    saved_at: float
    variables: Section
    generators: Section
    skipped: dict[str, str]
    submodules: list[str]
    arrivals: dict[str, str]
    session: NotRequired[Section]  # These two came with version 2.
    during_cell: NotRequired[bool]


def records_of(manifest: VariablesManifest) -> Iterator[StoredRecord]:
    for part in manifest.values():
        if isinstance(part, dict) and isinstance(part.get("records"), list):
            yield from part["records"]


def places_of(records: Iterable[StoredRecord]) -> Iterator[tuple[dict[str, Any], int]]:
    """Where each file or tensor of the Hub is that these records need, and its size."""
    for record in records:
        yield {"file": record["file"]}, record_size(record)
        for position, place in record.get("apart", {}).items():
            yield place, record["blobs"][int(position)]


def with_variables_of(earlier: Section, names: Collection[str], section: Section) -> Section:
    """`section`, and these variables of an earlier one with all the records that they need."""
    named = [number for number, name in enumerate(earlier["names"]) if name in names]
    shared: set[int] = set()
    pending = list(named)
    while pending:
        needs = set(earlier["records"][pending.pop()]["needs"]) - shared
        shared |= needs
        pending += needs
    count, sources = len(section["names"]), (section["records"], earlier["records"])
    order = [
        *((0, number) for number in range(count)),
        *((1, number) for number in named),
        *((0, number) for number in range(count, len(section["records"]))),
        *((1, number) for number in sorted(shared)),
    ]
    places = {origin: place for place, origin in enumerate(order)}
    records = [sources[source][number].copy() for source, number in order]
    for (source, _), record in zip(order, records, strict=True):
        record["needs"] = [places[source, need] for need in record["needs"]]
    return Section(names=section["names"] + [earlier["names"][n] for n in named], records=records)


class VariablesFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._manifest = path / "manifest.json"
        self._records = path / "records"

    def read_manifest(self) -> VariablesManifest | None:
        try:
            manifest: VariablesManifest = json.loads(self._manifest.read_bytes())
            if manifest["version"] > VERSION:
                raise NewerFormatError(
                    f"The variables in {self._manifest.parent} are in format "
                    f"{manifest['version']}, and this release reads up to {VERSION}. "
                    "Upgrade colab-persist-ext."
                )
            manifest = wire.decode(VariablesManifest, manifest)
            for record in records_of(manifest):
                if not all(
                    int(at) in range(len(record["blobs"])) for at in record.get("apart", ())
                ):
                    raise ValueError("it places a blob that does not exist")
        except FileNotFoundError:
            return None
        except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
            raise CheckpointError(
                f"{self._manifest} cannot be read ({error}). Restore an earlier checkpoint."
            ) from error
        return manifest

    def loader(self, section: Section, namespace: dict[str, Any], on_trial: bool = False) -> Loader:
        """`on_trial` reads no large blob before it is used, and has zeros for the Hub's."""
        records, hub = section["records"], HubReader()

        def open_record(number: int) -> BufferedReader:
            return self._open(records[number]["file"], record_size(records[number]))

        def read_apart(place: dict[str, Any], size: int) -> Any:
            if "repository" in place:
                return mmap.mmap(-1, size) if on_trial else hub.read(place)
            with self._open(place["file"], size) as file:
                if on_trial:
                    return mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY)
                return read_blob(file, size)

        return Loader(records, open_record, namespace, read_apart)

    def holds(self, name: str, size: int) -> bool:
        path = self._records / name
        return path.is_file() and path.stat().st_size == size

    def commit(self, manifest: VariablesManifest, new_files: Iterable[Path]) -> None:
        self._records.mkdir(parents=True, exist_ok=True)
        for file in new_files:
            file.replace(self._records / file.name)
        write_atomically(self._manifest, json.dumps(manifest))
        kept = {place["file"] for place, _ in places_of(records_of(manifest))}
        for name in set(os.listdir(self._records)) - kept:
            (self._records / name).unlink()

    def _open(self, name: str, size: int) -> BufferedReader:
        if not self.holds(name, size):
            raise UnfitError("its data is missing or cut short")
        return (self._records / name).open("rb")


class Deposit:
    """What a folder lacks for a new save. It waits in `staging`, on the same disk, until `commit`.

    With `in_memory`, it is copied to memory as far as there is room, and `write` comes later.
    """

    def __init__(
        self, folder: VariablesFolder, staging: Path, hub: HubCache | None, in_memory: bool
    ) -> None:
        self._folder, self._staging, self._hub = folder, staging, hub
        self._room = psutil.virtual_memory().available - _SPARE_MEMORY_BYTES if in_memory else 0
        self._copies: dict[str, list[memoryview | bytes]] = {}
        self._names: set[str] = set()

    def add(self, record: Record) -> StoredRecord:
        inline, apart = [], {}
        for position, blob in enumerate(record.blobs):
            memory = blob.read()
            if blob.size < APART_BYTES:
                inline.append(memory)
                continue
            name = name_of([memory])
            place = self._hub and self._hub.place_of(blob, name)
            apart[str(position)] = place or {"file": self._keep(name, [memory], blob.is_copy)}
        parts = [*inline, *record.chunks]
        stored = StoredRecord(file=self._keep(name_of(parts), parts, False), **record.layout())
        if apart:
            stored["apart"] = apart
        return stored

    def write(self) -> None:
        while self._copies:
            self._stage(*self._copies.popitem())

    def commit(self, manifest: VariablesManifest) -> None:
        self._folder.commit(manifest, (self._staging / name for name in self._names))

    def discard(self) -> None:
        shutil.rmtree(self._staging, ignore_errors=True)

    def _keep(self, name: str, parts: Sequence[memoryview], are_copies: bool) -> str:
        size = sum(map(len, parts))
        if name not in self._names and not self._folder.holds(name, size):
            self._names.add(name)
            if size <= self._room:
                self._room -= size
                self._copies[name] = [part if are_copies else bytes(part) for part in parts]
            else:
                self._stage(name, parts)
        return name

    def _stage(self, name: str, parts: Iterable[memoryview | bytes]) -> None:
        self._staging.mkdir(parents=True, exist_ok=True)
        with (self._staging / name).open("wb") as file:
            file.writelines(parts)
