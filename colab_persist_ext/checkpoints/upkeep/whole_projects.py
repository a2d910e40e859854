"""Copies and removes whole projects. Each has objects of its own, so neither can harm another."""

import io
import json
import time
from collections.abc import Callable

from colab_persist_ext.advice import remedy
from colab_persist_ext.checkpoints.backends.store import Store
from colab_persist_ext.checkpoints.format.layout import new_writer, pack_key
from colab_persist_ext.checkpoints.format.manifest import CheckpointManifest
from colab_persist_ext.checkpoints.records import Checkpoint, Pruned
from colab_persist_ext.checkpoints.repository import Repository
from colab_persist_ext.errors import CheckpointError, InvalidRequestError
from colab_persist_ext.events import Listener, Progress


def copy_object(store: Store, source: str, target: str, into: Store | None = None) -> None:
    (into or store).write(target, io.BytesIO(store.read(source)))


def copy_project(
    source: Repository,
    snapshot: str,
    target: Repository,
    copy: Callable[[str, str], None],
    listener: Listener,
) -> Checkpoint:
    """Start `target` from a checkpoint. A retry keeps the packs that were already copied."""
    store, name = target.store, target.project
    there = target.inventory()
    if there.manifests:
        raise InvalidRequestError(
            f"Project {name!r} exists. Choose another name, or remove it first."
        )
    _, original = source.first_usable(snapshot, source.inventory(), lambda found: found)
    missing = {pack: size for pack, size in original.packs.items() if there.packs.get(pack) != size}
    total, done = sum(missing.values()), 0
    for pack, size in missing.items():
        listener(Progress("checkpoint", "Copying", 0, 0, done, total))
        if pack in there.packs:
            store.delete(pack_key(name, pack))
        copy(pack_key(source.project, pack), pack_key(name, pack))
        done += size
    if target.inventory().intact(original.packs) != original.packs:
        raise CheckpointError(
            f"The store does not list all that was copied to {name!r}. Copy again."
        )
    fields = json.loads(original.encoded) | {
        "sequence": 1,
        "writer": new_writer(),
        "parent": None,
        "ancestry": {},
        "created_at": time.time(),
        "kind": "manual",
        "message": f"copied from {source.project} {original.checkpoint.snapshot}",
    }
    manifest = CheckpointManifest.create(name, **fields)
    store.write(manifest.name.key(name), io.BytesIO(manifest.encoded))
    return manifest.checkpoint


def remove_project(repository: Repository, listener: Listener) -> Pruned:
    """Delete a project. Manifests go first, so an interruption leaves no broken checkpoint."""
    inventory, project = repository.inventory(), repository.project
    doomed = {name.key(project): inventory.manifests[name] for name in sorted(inventory.manifests)}
    doomed |= {pack_key(project, pack): size for pack, size in inventory.packs.items()}
    if not doomed:
        raise InvalidRequestError(
            f"The store has no project {project!r}.", remedy("{} lists them.", "projects")
        )
    for done, key in enumerate(doomed):
        listener(Progress("cleanup", "Removing", done, len(doomed)))
        repository.store.delete(key)
    return Pruned(len(inventory.manifests), sum(doomed.values()))
