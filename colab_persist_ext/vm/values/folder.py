"""The stored form of a namespace: `manifest.json`, and files in `records/`.

Each record is a file, and so is each large blob. Files are named by their content, so an unchanged
one is not written again. The manifest is replaced last, so the folder always holds one whole save.
"""

import json
import mmap
import os
from collections.abc import Collection, Iterable, Iterator
from io import BufferedReader
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from colab_persist_ext.base.drafts import write_atomically
from colab_persist_ext.errors import CheckpointError, NewerFormatError
from colab_persist_ext.protocol import wire
from colab_persist_ext.vm.reduction import Receiver, UnfitError
from colab_persist_ext.vm.values.hub import HubReader
from colab_persist_ext.vm.values.records import RecordLayout, read_blob, record_size
from colab_persist_ext.vm.values.sharing import Loader

VERSION = 3


class StoredRecord(RecordLayout):
    file: str


class Section(TypedDict):
    names: list[str]  # Name n is stored in record n. They are in the order of loading.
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
    missing_parts: NotRequired[dict[str, str]]  # And these two with version 3.
    caveats: NotRequired[dict[str, str]]


def records_of(manifest: VariablesManifest) -> Iterator[StoredRecord]:
    for part in manifest.values():
        if isinstance(part, dict) and isinstance(part.get("records"), list):
            yield from part["records"]


def places_of(records: Iterable[StoredRecord]) -> Iterator[tuple[dict[str, Any], int]]:
    """The place and size of each file, and of each tensor on the Hub, that these records need."""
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

    def loader(self, section: Section, receiver: Receiver) -> Loader:
        """A loader for `section`. In a trial load, blobs are mapped and Hub tensors are zeros."""
        records, hub, on_trial = section["records"], HubReader(), receiver.on_trial

        def open_record(number: int) -> BufferedReader:
            return self._open(records[number]["file"], record_size(records[number]))

        def read_apart(place: dict[str, Any], size: int) -> Any:
            if "repository" in place:
                return mmap.mmap(-1, size) if on_trial else hub.read(place, size)
            with self._open(place["file"], size) as file:
                if on_trial:
                    return mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY)
                return read_blob(file, size)

        return Loader(records, open_record, receiver, read_apart)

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
