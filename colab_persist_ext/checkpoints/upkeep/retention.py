"""Decides which checkpoints and packs may go. It touches no store."""

from collections import Counter
from collections.abc import Collection, Iterable

from colab_persist_ext.checkpoints.format.layout import Inventory, ManifestName, pack_created_at
from colab_persist_ext.checkpoints.format.manifest import (
    Ancestry,
    CheckpointManifest,
    covers,
    merge,
)

KEEP_RECENT, KEEP_HOURLY, KEEP_DAILY = 10, 12, 7
KEEP_UNDER_PRESSURE = 2
GRACE_SECONDS = 3600
"""A checkpoint stays this long after the next one was made. Uploads have taken half as long."""
ABANDONED_SECONDS = 24 * 3600
"""A save that is still not whole after this long will never be."""
_UPLOAD_BYTES_PER_SECOND = 3e9 / 1800
"""The slowest that the mount is reported to have uploaded."""


def heads(whole: Collection[CheckpointManifest]) -> list[CheckpointManifest]:
    continued = merge(*(manifest.ancestry for manifest in whole))
    return [manifest for manifest in whole if not covers(continued, manifest.name)]


def expired_checkpoints(
    whole: list[CheckpointManifest], anchor: CheckpointManifest, keep: Collection[str], now: float
) -> list[CheckpointManifest]:
    """`whole` is newest first. Only ancestors of `anchor` can expire, so every head stays."""
    line = _line(whole, anchor)
    superseded = _superseded(line, now - GRACE_SECONDS)
    return _dispensable(line, superseded, {*keep, *_kept_for_their_age(whole)})


def checkpoints_for_room(
    whole: list[CheckpointManifest],
    needed: int,
    pending: Collection[str],
    keep: Collection[str],
    now: float,
) -> list[CheckpointManifest]:
    """Those that their age does not keep, and then the oldest until `needed` bytes come free.

    `pending` ones may not have reached the store, and a delete can overtake them. So one goes only
    once a successor has had the time to arrive. In case even that has not, the newest confirmed
    one stays, or else the oldest.
    """
    confirmed = [manifest for manifest in whole if manifest.checkpoint.snapshot not in pending]
    superseded = merge(*(manifest.ancestry for manifest in confirmed + _uploaded(whole, now)))
    fixed = whole[:KEEP_UNDER_PRESSURE] + (confirmed[:1] or whole[-1:])
    spare = _dispensable(whole, superseded, {*keep, *(m.checkpoint.snapshot for m in fixed)})
    valued = _kept_for_their_age(whole)
    users = Counter(pack for manifest in whole for pack in manifest.packs)
    chosen = []
    for manifest in sorted(spare, key=lambda m: (m.checkpoint.snapshot in valued, m.name)):
        if needed <= 0 and manifest.checkpoint.snapshot in valued:
            break
        chosen.append(manifest)
        users.subtract(manifest.packs.keys())
        needed -= sum(size for pack, size in manifest.packs.items() if not users[pack])
    return chosen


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


def _kept_for_their_age(whole: list[CheckpointManifest]) -> set[str]:
    checkpoints = [manifest.checkpoint for manifest in whole]
    kept = {checkpoint.snapshot for checkpoint in checkpoints[:KEEP_RECENT]}
    for seconds, count in ((3600, KEEP_HOURLY), (86400, KEEP_DAILY)):
        newest: dict[float, str] = {}
        for checkpoint in checkpoints:
            newest.setdefault(checkpoint.created_at // seconds, checkpoint.snapshot)
        kept.update(list(newest.values())[:count])
    return kept


def _dispensable(
    manifests: list[CheckpointManifest], superseded: Ancestry, keep: Collection[str]
) -> list[CheckpointManifest]:
    return [
        manifest
        for manifest in manifests
        if covers(superseded, manifest.name)
        and manifest.checkpoint.kind != "manual"
        and manifest.checkpoint.snapshot not in keep
    ]


def _uploaded(whole: list[CheckpointManifest], now: float) -> list[CheckpointManifest]:
    """Those that are past their grace, and whose packs even a slow upload has got through."""
    sizes = {pack: size for manifest in whole for pack, size in manifest.packs.items()}
    arrivals, busy_until = {}, 0.0
    for pack in sorted(sizes, key=pack_created_at):
        busy_until = max(busy_until, pack_created_at(pack)) + sizes[pack] / _UPLOAD_BYTES_PER_SECOND
        arrivals[pack] = busy_until
    return [
        manifest
        for manifest in whole
        if manifest.checkpoint.created_at <= now - GRACE_SECONDS
        and all(arrivals[pack] <= now for pack in manifest.packs)
    ]


def _line(whole: list[CheckpointManifest], anchor: CheckpointManifest) -> list[CheckpointManifest]:
    lineage = anchor.lineage
    return [manifest for manifest in whole if covers(lineage, manifest.name)]


def _superseded(line: list[CheckpointManifest], before: float) -> Ancestry:
    return merge(*(m.ancestry for m in line if m.checkpoint.created_at <= before))
