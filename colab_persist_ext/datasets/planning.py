"""What a manifest alone says about whether a dataset suits a cache."""

from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

from colab_persist_ext.datasets.manifest import Manifest, ManifestLike, fingerprint, load_manifest
from colab_persist_ext.errors import InvalidRequestError
from colab_persist_ext.events import format_bytes

GIB = 1024**3
CACHE_GIB = 40
RESERVE_GIB = 20
_MAX_GIB = 1_000_000  # no disk is this large, so a larger number was meant as bytes
_NOT_CHECKED = (
    "that the shards exist, and match their sizes and hashes",
    "the runtime's free disk",
    "Drive's free space and quotas",
    "transfer speed",
)


@dataclass(frozen=True)
class Plan:
    """A dataset's sizes. `unique_bytes` counts equal shards once. Fields can be read by key."""

    name: str
    version: str
    shard_count: int
    total_bytes: int
    unique_bytes: int
    largest_shard_bytes: int
    cache_bytes: int
    reserve_bytes: int
    manifest_sha256: str
    not_checked: tuple[str, ...]

    def keys(self) -> list[str]:
        return [field.name for field in fields(self)]

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]


def plan(
    manifest: ManifestLike,
    cache_gib: float = CACHE_GIB,
    reserve_gib: float = RESERVE_GIB,
    *,
    cache_bytes: int | None = None,
    reserve_bytes: int | None = None,
) -> Plan:
    """Size up a dataset from its manifest alone. A budget given in bytes replaces that in GiB."""
    if cache_bytes is None:
        cache_bytes = _gib_to_bytes("cache", cache_gib)
    if reserve_bytes is None:
        reserve_bytes = _gib_to_bytes("reserve", reserve_gib)
    cache_bytes = int(check_amount("cache_bytes", cache_bytes))
    reserve_bytes = int(check_amount("reserve_bytes", reserve_bytes))
    manifest = load_manifest(manifest)
    check_shards_fit(manifest, cache_bytes)
    sizes = [shard.size for shard in manifest.shards]
    return Plan(
        name=manifest.name,
        version=manifest.version,
        shard_count=len(sizes),
        total_bytes=sum(sizes),
        unique_bytes=sum({shard.sha256: shard.size for shard in manifest.shards}.values()),
        largest_shard_bytes=max(sizes),
        cache_bytes=cache_bytes,
        reserve_bytes=reserve_bytes,
        manifest_sha256=fingerprint(manifest),
        not_checked=_NOT_CHECKED,
    )


def check_amount(name: str, value: float) -> float:
    given: object = value
    if isinstance(given, bool) or not isinstance(given, Real) or not 0 <= value < 2**63:
        raise InvalidRequestError(f"{name} is {value!r}. Give a finite number, zero or more.")
    return value


def check_shards_fit(manifest: Manifest, cache_bytes: int) -> None:
    if cache_bytes == 0:
        raise InvalidRequestError("The cache has a budget of 0 bytes. Give it a larger one.")
    largest = max(manifest.shards, key=lambda shard: shard.size)
    if largest.size > cache_bytes:
        raise InvalidRequestError(
            f"Shard {largest.path!r} ({format_bytes(largest.size)}) is larger than the cache "
            f"({format_bytes(cache_bytes)}). Split it, or raise the cache's budget to at least "
            f"{largest.size:,} bytes."
        )


def _gib_to_bytes(budget: str, gib: float) -> int:
    if check_amount(f"{budget}_gib", gib) > _MAX_GIB:
        raise InvalidRequestError(
            f"{budget}_gib is {gib:,}, which looks like bytes. Give GiB, or use {budget}_bytes=."
        )
    return int(gib * GIB)
