"""The small object, written last, that makes a checkpoint exist."""

import hashlib
from dataclasses import dataclass
from typing import Any, get_args

from colab_persist_ext.checkpoints.format.layout import (
    FORMAT,
    PACK_NAME,
    DamageError,
    ManifestName,
    refuse_newer_format,
)
from colab_persist_ext.checkpoints.format.tree import (
    FILES,
    STATE,
    Chunk,
    parse_chunk,
    parse_json,
    to_json,
)
from colab_persist_ext.checkpoints.records import Checkpoint, Kind

Ancestry = dict[str, int]
"""For each writer, the highest sequence that a checkpoint continues.

Parent links alone would break whenever retention removes a checkpoint from the middle.
"""

_FIELD_TYPES: dict[str, type | tuple[type, ...]] = {
    "format": int,
    "parent": (str, type(None)),
    "sequence": int,
    "created_at": (int, float),
    "kind": str,
    "message": str,
    "writer": str,
    "files": int,
    "size": int,
    "stale": list,
    "left_out": list,
    "ancestry": dict,
    "packs": dict,
    "trees": dict,
}


@dataclass(frozen=True)
class CheckpointManifest:
    checkpoint: Checkpoint
    ancestry: Ancestry
    packs: dict[str, int]
    """The size of every pack that a restore needs."""
    pages: dict[str, tuple[Chunk, ...]]
    """The chunks that list each tree."""
    encoded: bytes

    @property
    def name(self) -> ManifestName:
        checkpoint = self.checkpoint
        return ManifestName(checkpoint.sequence, checkpoint.writer, checkpoint.snapshot)

    @property
    def lineage(self) -> Ancestry:
        """The ancestry of a checkpoint that continues this one."""
        return merge(self.ancestry, {self.checkpoint.writer: self.checkpoint.sequence})

    @classmethod
    def create(cls, project: str, **fields: object) -> "CheckpointManifest":
        return cls.parse(project, to_json({"format": FORMAT, **fields}).encode() + b"\n")

    @classmethod
    def parse(cls, project: str, encoded: bytes) -> "CheckpointManifest":
        body = parse_json(encoded)
        if isinstance(body, dict) and isinstance(body.get("format"), int):
            refuse_newer_format(project, body["format"])
        if not _well_formed(body):
            raise DamageError("its manifest is malformed")
        checkpoint = Checkpoint(
            snapshot=snapshot_id(encoded),
            project=project,
            parent=body["parent"],
            sequence=body["sequence"],
            created_at=body["created_at"],
            kind=body["kind"],
            message=body["message"],
            writer=body["writer"],
            files=body["files"],
            size=body["size"],
            stale=tuple(body["stale"]),
            left_out=tuple(body["left_out"]),
            session_size=body.get("session_size", 0),
        )
        pages = {tree: tuple(map(parse_chunk, body["trees"][tree])) for tree in (FILES, STATE)}
        if any(page.pack not in body["packs"] for page in pages[FILES] + pages[STATE]):
            raise DamageError("its file list lies in a pack that its manifest does not name")
        return cls(checkpoint, body["ancestry"], body["packs"], pages, encoded)


def snapshot_id(encoded: bytes) -> str:
    return hashlib.sha256(encoded).hexdigest()[:16]


def merge(*ancestries: Ancestry) -> Ancestry:
    merged: Ancestry = {}
    for ancestry in ancestries:
        for writer, sequence in ancestry.items():
            merged[writer] = max(sequence, merged.get(writer, 0))
    return merged


def covers(ancestry: Ancestry, name: ManifestName) -> bool:
    """Whether a checkpoint with this ancestry descends from the checkpoint `name`."""
    return name.sequence <= ancestry.get(name.writer, 0)


def _well_formed(body: Any) -> bool:
    return (
        isinstance(body, dict)
        and all(isinstance(body.get(key, ...), types) for key, types in _FIELD_TYPES.items())
        and body["format"] == FORMAT
        and isinstance(body.get("session_size", 0), int)
        and body["kind"] in get_args(Kind)
        and 0 <= body["created_at"] < 1e11
        and all(isinstance(path, str) for path in body["stale"] + body["left_out"])
        and all(isinstance(n, int) and n < body["sequence"] for n in body["ancestry"].values())
        and all(PACK_NAME.fullmatch(pack) for pack in body["packs"])
        and all(isinstance(size, int) for size in body["packs"].values())
        and all(isinstance(body["trees"].get(tree), list) for tree in (FILES, STATE))
    )
