"""Makes a manifest from a folder of shards."""

import hashlib
import json
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from colab_persist_ext.base.drafts import write_atomically
from colab_persist_ext.datasets.batch import Advance, run_batch
from colab_persist_ext.datasets.manifest import (
    Manifest,
    Shard,
    as_document,
    check_label,
    check_path,
    check_shard_count,
)
from colab_persist_ext.errors import DatasetError, InvalidRequestError
from colab_persist_ext.events import Listener, Progress, ignore

_THREADS = 8
_BLOCK_BYTES = 1024**2
_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx"}


def write_manifest(
    directory: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    name: str | None = None,
    version: str = "1",
    listener: Listener = ignore,
) -> Manifest:
    """List every file under `directory` as a shard, in order of path, in the file `output`.

    Hidden files, file managers' leftovers and `output` itself are left out. `name` defaults to
    the folder's.
    """
    root = existing_folder(directory)
    target = Path(output).expanduser().resolve()
    name = check_label("name", root.name if name is None else name)
    check_label("version", version)
    if target.is_dir() or not os.access(target.parent, os.W_OK):
        raise InvalidRequestError(
            f"Cannot write the manifest to {target}. Name a file in a folder that you can write to."
        )
    sizes = _shard_sizes(root, skip=target)
    start = Progress("verify", f"Hashing {name}", 0, len(sizes), 0, sum(sizes.values()))
    shards = run_batch(partial(hash_shard, root), sorted(sizes), start, listener, _THREADS)
    manifest = Manifest(name, version, tuple(shards))
    _save(manifest, target)
    return manifest


def existing_folder(directory: str | os.PathLike[str]) -> Path:
    folder = Path(directory).expanduser().resolve()
    if not folder.is_dir():
        raise InvalidRequestError(f"{folder} is not a folder. Name the one that holds the shards.")
    return folder


def hash_shard(root: Path, path: str, advance: Advance) -> Shard:
    digest = hashlib.sha256()
    try:
        with (root / path).open("rb") as file:
            before = os.fstat(file.fileno())
            while block := file.read(_BLOCK_BYTES):
                digest.update(block)
                advance(len(block))
            after = os.fstat(file.fileno())
    except OSError as error:
        raise _unreadable(root / path, error) from None
    if (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
        raise DatasetError(f"{root / path} changed while it was hashed. Let its writer finish.")
    return Shard(path, after.st_size, digest.hexdigest())


def _shard_sizes(root: Path, skip: Path) -> dict[str, int]:
    sizes = {}
    try:
        for file in _files(root, ancestors=(root,)):
            if file == skip:
                continue
            path = file.relative_to(root).as_posix()
            try:
                sizes[check_path(path)] = file.stat().st_size
            except InvalidRequestError as error:
                raise InvalidRequestError(f"{path!r} cannot be a shard: {error}") from None
    except OSError as error:
        raise _unreadable(error.filename, error) from None
    if not sizes:
        raise InvalidRequestError(f"{root} holds no files. Name the folder that holds the shards.")
    check_shard_count(len(sizes))
    return sizes


def _files(folder: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    """Every file below `folder`. Links are followed, since download caches are made of them."""
    for child in folder.iterdir():
        if child.name.startswith(".") or child.name.lower() in _CLUTTER:
            continue
        if child.is_dir():
            if (real := child.resolve()) not in ancestors:
                yield from _files(child, (*ancestors, real))
        elif child.is_file() or not child.exists():  # a broken link must fail, not go missing
            yield child


def _unreadable(path: Path, error: OSError) -> InvalidRequestError:
    return InvalidRequestError(f"Cannot read {path}: {error.strerror}. Repair or remove it.")


def _save(manifest: Manifest, target: Path) -> None:
    """Write the manifest with one shard to a line, so that two versions diff well."""
    document = as_document(manifest)
    rows = ",\n".join(f"  {json.dumps(row)}" for row in document.pop("shards"))
    header = json.dumps(document).removesuffix("}")
    try:
        write_atomically(target, f'{header}, "shards": [\n{rows}\n]}}\n', mode=0o666)
    except OSError as error:
        raise DatasetError(f"Cannot write {target}: {error.strerror}. Choose another.") from None
