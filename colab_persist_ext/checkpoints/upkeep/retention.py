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
"""How long a checkpoint stays after its successor was made: twice the slowest known upload."""
ABANDONED_SECONDS = 24 * 3600
"""A save that is still not whole after this long will never be."""
_UPLOAD_BYTES_PER_SECOND = 3e9 / 1800
"""The slowest upload rate that has been reported for the Drive mount."""


def heads(whole: Collection[CheckpointManifest]) -> list[CheckpointManifest]:
    """The checkpoints that no other one continues."""
    continued = merge(*(manifest.ancestry for manifest in whole))
    return [manifest for manifest in whole if not covers(continued, manifest.name)]


def expired_checkpoints(
    whole: list[CheckpointManifest], anchor: CheckpointManifest, keep: Collection[str], now: float
) -> list[CheckpointManifest]:
    """The ancestors of `anchor` that are no longer worth keeping. `whole` is newest first."""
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
    """The checkpoints to delete when the store is short of `needed` bytes.

    First come those that retention would not keep anyway, and then the oldest. A `pending`
    checkpoint may not have reached the store, so its predecessor goes only once the upload has had
    time to finish. In case it still has not, the newest confirmed checkpoint stays, or else the
    oldest.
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
    """The broken checkpoints that are older than one which has been whole for a long time."""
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
    """The packs to delete. A recent one that no manifest names stays: a save may be under way."""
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
    """The checkpoints that are old enough to have reached the store at the slowest upload rate."""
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
    """`anchor` and its ancestors."""
    lineage = anchor.lineage
    return [manifest for manifest in whole if covers(lineage, manifest.name)]


def _superseded(line: list[CheckpointManifest], before: float) -> Ancestry:
    return merge(*(m.ancestry for m in line if m.checkpoint.created_at <= before))
