"""Turns the two roots of a cache, as given or from the environment, into a source and a folder."""

import os
from pathlib import Path
from typing import TypeAlias

from colab_persist_ext.advice import remedy
from colab_persist_ext.datasets.manifest import Manifest, check_label
from colab_persist_ext.datasets.sources import FolderSource, ShardSource
from colab_persist_ext.errors import InvalidRequestError

Root: TypeAlias = str | os.PathLike[str]

DRIVE_API_PREFIX = "drive-api:"


def open_roots(
    manifest: Manifest, dataset_root: Root | None, cache_root: Root | None
) -> tuple[ShardSource, Path]:
    dataset = _given("dataset_root", dataset_root, "COLAB_DATASET_ROOT")
    cache = _folder(_given("cache_root", cache_root, "COLAB_DATASET_CACHE"))
    if dataset.startswith(DRIVE_API_PREFIX):
        # Imported here so that only those who use the API pay for importing requests.
        from colab_persist_ext.datasets.drive import DriveSource

        name = check_label("name", dataset.removeprefix(DRIVE_API_PREFIX) or manifest.name)
        access_file = os.environ.get("COLAB_DRIVE_ACCESS")
        if not access_file:
            raise InvalidRequestError(
                f"The dataset root {dataset} needs COLAB_DRIVE_ACCESS, which is not set. "
                "Run this on a runtime whose store is drive-api."
            )
        return DriveSource(name, Path(access_file)), cache
    if "://" in dataset:
        raise InvalidRequestError(
            f"The dataset root {dataset} is an address.",
            remedy("Give a folder, or drive-api:NAME for shards sent with {}.", "upload_dataset"),
        )
    source = _folder(dataset)
    if cache.is_relative_to(source) or source.is_relative_to(cache):
        raise InvalidRequestError(
            f"The cache {cache} and the dataset root {source} overlap. "
            "Give a cache_root outside the dataset root."
        )
    return FolderSource(source), cache


def _given(parameter: str, value: Root | None, variable: str) -> str:
    root = os.fspath(os.environ.get(variable, "") if value is None else value)
    if not root:
        raise InvalidRequestError(
            f"There is no {parameter}. Pass one, or run this on a runtime, which sets {variable}."
        )
    return root


def _folder(root: str) -> Path:
    # Unlike Path.resolve, this never fails on a mount that is coming or going.
    return Path(os.path.realpath(os.path.expanduser(root)))
