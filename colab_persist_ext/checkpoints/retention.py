"""Decides which checkpoints and packs may go. It touches no store."""

from collections.abc import Collection, Iterable

from .layout import Inventory, ManifestName, pack_created_at
from .manifest import Ancestry, CheckpointManifest, covers, merge

KEEP_RECENT, KEEP_HOURLY, KEEP_DAILY = 10, 12, 7
GRACE_SECONDS = 3600
"""A checkpoint stays this long after the next one was made. Uploads have taken half as long."""
ABANDONED_SECONDS = 24 * 3600
"""A save that is still not whole after this long will never be."""


def tips(whole: Collection[CheckpointManifest]) -> list[CheckpointManifest]:
    continued = merge(*(manifest.ancestry for manifest in whole))
    return [manifest for manifest in whole if not covers(continued, manifest.name)]


def expired_checkpoints(
    whole: list[CheckpointManifest], anchor: CheckpointManifest, keep: Collection[str], now: float
) -> list[CheckpointManifest]:
    """`whole` is newest first. Only ancestors of `anchor` can expire, so every tip stays."""
    line = _line(whole, anchor)
    superseded = _superseded(line, now - GRACE_SECONDS)
    kept = {manifest.name for manifest in whole[:KEEP_RECENT]}
    for seconds, count in ((3600, KEEP_HOURLY), (86400, KEEP_DAILY)):
        newest: dict[float, ManifestName] = {}
        for manifest in whole:
            newest.setdefault(manifest.checkpoint.created_at // seconds, manifest.name)
        kept.update(list(newest.values())[:count])
    return [
        manifest
        for manifest in line
        if covers(superseded, manifest.name)
        and manifest.name not in kept
        and manifest.checkpoint.kind != "manual"
        and manifest.checkpoint.snapshot not in keep
    ]


def abandoned_checkpoints(
    broken: dict[ManifestName, CheckpointManifest | None],
    whole: list[CheckpointManifest],
    anchor: CheckpointManifest,
    keep: Collection[str],
    now: float,
) -> list[ManifestName]:
    """Those that are not whole, although a later one has been for a long time."""
    old = [m for m in _line(whole, anchor) if m.checkpoint.created_at <= now - ABANDONED_SECONDS]
    return [
        name
        for name, manifest in broken.items()
        if old
        and name.sequence < old[0].name.sequence
        and name.snapshot not in keep
        and not (manifest and manifest.checkpoint.kind == "manual")
    ]


def unused_packs(
    inventory: Inventory,
    remaining: Iterable[CheckpointManifest],
    removed: Iterable[CheckpointManifest],
    now: float,
) -> list[str]:
    """A recent pack that no manifest has ever named may belong to a save that is under way."""
    needed = {pack for manifest in remaining for pack in manifest.packs}
    released = {pack for manifest in removed for pack in manifest.packs}
    return [
        pack
        for pack in inventory.packs
        if pack not in needed
        and (pack in released or pack_created_at(pack) <= now - ABANDONED_SECONDS)
    ]


def _line(whole: list[CheckpointManifest], anchor: CheckpointManifest) -> list[CheckpointManifest]:
    lineage = anchor.lineage
    return [manifest for manifest in whole if covers(lineage, manifest.name)]


def _superseded(line: list[CheckpointManifest], before: float) -> Ancestry:
    return merge(*(m.ancestry for m in line if m.checkpoint.created_at <= before))
