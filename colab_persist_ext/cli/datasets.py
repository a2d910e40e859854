"""The commands for datasets that are larger than a runtime's disk."""

from argparse import Namespace
from pathlib import Path

from colab_persist_ext.cli.command import Manager, command
from colab_persist_ext.cli.terminal import Answer, Terminal
from colab_persist_ext.datasets import load_manifest, plan, write_manifest
from colab_persist_ext.errors import ColabPersistError, InvalidRequestError
from colab_persist_ext.events import format_bytes, format_count
from colab_persist_ext.presentation import flags
from colab_persist_ext.presentation.flags import Flag
from colab_persist_ext.presentation.text import plan_text


@command("dataset-plan", flags.PLAN)
def dataset_plan(options: Namespace, manager: Manager, terminal: Terminal) -> Answer:
    """Size up a dataset from its manifest alone."""
    found = plan(options.manifest, options.cache_gib, options.reserve_gib)
    return Answer(found, plan_text(found))


@command(
    "dataset-manifest",
    Flag("folder", metavar="DIR", type=Path),
    Flag("-o", "--output", metavar="FILE", type=Path, help="default: NAME.json"),
    Flag("--name", help="default: the folder's"),
    Flag("--version", default="1"),
)
def dataset_manifest(options: Namespace, manager: Manager, terminal: Terminal) -> Answer:
    """Hash the files in a folder into a manifest."""
    name = options.folder.expanduser().resolve().name if options.name is None else options.name
    output = options.output or Path(f"{name}.json")
    if _holds_something_else(output.expanduser()):
        raise InvalidRequestError(f"{output} exists, and is no manifest. Name another with -o.")
    manifest = write_manifest(
        options.folder, output, name=name, version=options.version, listener=terminal.listen
    )
    count, size = len(manifest.shards), sum(shard.size for shard in manifest.shards)
    return Answer(
        {"manifest": str(output), "shard_count": count, "total_bytes": size},
        f"Wrote {output}: {format_count(count, 'shard')}, {format_bytes(size)}.",
    )


@command(
    "dataset-upload",
    Flag("manifest", metavar="MANIFEST", type=Path),
    Flag("folder", metavar="DIR", type=Path),
    Flag("--name", help="default: the manifest's"),
)
def dataset_upload(options: Namespace, manager: Manager, terminal: Terminal) -> Answer:
    """Upload a dataset's shards to your bucket, or for the drive-api store."""
    root = manager.upload_dataset(
        options.manifest, options.folder, options.name, listener=terminal.listen
    )
    return Answer({"dataset_root": root}, f'Read the shards with dataset_root="{root}".')


def _holds_something_else(path: Path) -> bool:
    try:
        load_manifest(path)
    except ColabPersistError:
        return path.is_file() and path.stat().st_size > 0
    return False
