"""Small datasets on disk."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from colab_persist_ext.datasets import ShardCache

SIZE = 4096


def row(path, content):
    return {"path": path, "size": len(content), "sha256": hashlib.sha256(content).hexdigest()}


def document(*rows):
    return {"schema": 1, "name": "corpus", "version": "v1", "shards": list(rows)}


def content_of(index, size=SIZE):
    return bytes([index]) * size


@dataclass
class Dataset:
    manifest: dict
    root: Path
    cache_root: Path

    @classmethod
    def create(cls, root, cache_root, count=8, size=SIZE):
        (root / "train").mkdir(parents=True)
        rows = [row(f"train/part-{i}.bin", content_of(i, size)) for i in range(count)]
        for index, entry in enumerate(rows):
            (root / entry["path"]).write_bytes(content_of(index, size))
        return cls(document(*rows), root, cache_root)

    def cache(self, room_for, **options):
        budget = room_for * self.manifest["shards"][0]["size"]
        options = {"dataset_root": self.root, "reserve_bytes": 0, **options}
        return ShardCache(self.manifest, cache_root=self.cache_root, cache_bytes=budget, **options)

    def cached(self, folder="shards"):
        """The indexes of the shards in one of the cache's folders."""
        hashes = {path.name[:64] for path in (self.cache_root / folder).iterdir()}
        return {i for i, entry in enumerate(self.manifest["shards"]) if entry["sha256"] in hashes}


def read(cache, shard):
    with cache.lease(shard) as path:
        return path.read_bytes()
