"""The stored form of a namespace: `manifest.json`, and a file in `records/` for each record.

Records are named by their SHA-256, so an unchanged one is not written again. The manifest is
replaced last and in one step, so the folder always holds one whole save.
"""

import json
import os
from collections.abc import Collection, Iterable
from io import BufferedReader
from pathlib import Path
from typing import TypedDict

from colab_persist_ext.drafts import replacing
from colab_persist_ext.errors import CheckpointError, NewerFormatError
from colab_persist_ext.logs import logged
from colab_persist_ext.vm.values.records import Record, RecordLayout, record_size
from colab_persist_ext.vm.values.reduction import UnfitError

VERSION = 1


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
            if missing := VariablesManifest.__required_keys__ - manifest.keys():
                raise KeyError(*sorted(missing))
        except FileNotFoundError:
            return None
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise CheckpointError(
                f"{self._manifest} cannot be read ({error}). Restore an earlier checkpoint."
            ) from error
        return manifest

    def open_record(self, record: StoredRecord) -> BufferedReader:
        if not self._holds(record):
            raise UnfitError("its data is missing or cut short")
        return (self._records / record["file"]).open("rb")

    def add_record(self, record: Record) -> StoredRecord:
        stored = StoredRecord(file=record.digest(), **record.layout())
        if not self._holds(stored):
            self._write(self._records / stored["file"], record.parts())
        return stored

    def commit(self, manifest: VariablesManifest) -> None:
        self._write(self._manifest, [json.dumps(manifest, indent=1).encode()])

    def sweep(self) -> None:
        """Delete what the manifest does not name: the last save's, or a failed one's."""
        with logged(OSError, CheckpointError):
            manifest = self.read_manifest()
            sections = (manifest["variables"], manifest["generators"]) if manifest else ()
            kept = {record["file"] for section in sections for record in section["records"]}
            for path in list(self._records.iterdir()):
                if path.name not in kept:
                    path.unlink()

    def _holds(self, record: StoredRecord) -> bool:
        path = self._records / record["file"]
        return path.is_file() and path.stat().st_size == record_size(record)

    def _write(self, path: Path, parts: Iterable[memoryview | bytes]) -> None:
        self._records.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
