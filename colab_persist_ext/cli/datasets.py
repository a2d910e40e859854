"""The commands for datasets that are larger than a runtime's disk."""

from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from colab_persist_ext.cli.terminal import Answer, Terminal
from colab_persist_ext.datasets import load_manifest, plan, write_manifest
from colab_persist_ext.errors import ColabPersistError, InvalidRequestError
from colab_persist_ext.events import format_bytes, format_count
from colab_persist_ext.manager import drive_errands
from colab_persist_ext.manager.session import SessionManager


def dataset_plan(options: Namespace, manager: SessionManager, terminal: Terminal) -> Answer:
    """Size up a dataset from its manifest alone."""
    found = plan(options.manifest, options.cache_gib, options.reserve_gib)
    lines = [
        f"Dataset {found.name!r}, version {found.version}: "
        f"{format_count(found.shard_count, 'shard')}, {format_bytes(found.total_bytes)} "
        f"({format_bytes(found.unique_bytes)} unique).",
        f"The largest shard, of {format_bytes(found.largest_shard_bytes)}, fits the cache of "
        f"{format_bytes(found.cache_bytes)}. Disk to leave free: "
        f"{format_bytes(found.reserve_bytes)}.",
        f"Manifest SHA-256: {found.manifest_sha256}",
        f"Not checked: {'; '.join(found.not_checked)}.",
    ]
    return Answer(found, "\n".join(lines))


def dataset_manifest(options: Namespace, manager: SessionManager, terminal: Terminal) -> Answer:
    """Hash the files in a folder into a manifest."""
    name = options.folder.expanduser().resolve().name if options.name is None else options.name
    output = options.output or Path(f"{name}.json")
    if not options.output and output.exists() and not _is_manifest(output):
        raise InvalidRequestError(f"{output} exists, and is no manifest. Name a file with -o.")
    manifest = write_manifest(
        options.folder, output, name=name, version=options.version, listener=terminal.hear
    )
    count, size = len(manifest.shards), sum(shard.size for shard in manifest.shards)
    return Answer(
        {"manifest": str(output), "shard_count": count, "total_bytes": size},
        f"Wrote {output}: {format_count(count, 'shard')}, {format_bytes(size)}.",
    )


def dataset_upload(options: Namespace, manager: SessionManager, terminal: Terminal) -> Answer:
    """Upload a dataset's shards to Drive, for the drive-api store."""
    root = drive_errands.upload_dataset(
        manager, options.manifest, options.folder, options.name, terminal.hear
    )
    return Answer({"dataset_root": root}, f'Read the shards with dataset_root="{root}".')


def _is_manifest(path: Path) -> bool:
    with suppress(ColabPersistError):
        return bool(load_manifest(path))
    return False
