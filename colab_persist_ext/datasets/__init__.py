"""Datasets larger than the disk: a manifest lists the shards, and a bounded cache serves them."""

from colab_persist_ext.datasets.cache import ShardCache
from colab_persist_ext.datasets.hashing import write_manifest
from colab_persist_ext.datasets.manifest import Manifest, Shard, load_manifest
from colab_persist_ext.datasets.planning import Plan, plan
from colab_persist_ext.datasets.uploading import upload_dataset

__all__ = [
    "Manifest",
    "Plan",
    "Shard",
    "ShardCache",
    "load_manifest",
    "plan",
    "upload_dataset",
    "write_manifest",
]
