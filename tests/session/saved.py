"""What a site's newest checkpoint holds, read as a new runtime would find it."""

import json
from contextlib import suppress

from colab_persist_ext import ColabPersistError
from colab_persist_ext.checkpoints import FolderStore, Repository
from tests.promises import evidence


def state(site, name, project="default"):
    """On the stand-in, Drive first takes all that it has been given."""
    if site.colab:
        site.colab.vm.mount.upload()
    repository = (
        evidence.repository(site.colab)
        if site.colab
        else Repository(FolderStore(site.home / "store"), project)
    )
    with suppress(ColabPersistError):
        return repository.read_state("latest", name)
    return None


def manifest(site):
    return json.loads(state(site, "variables/manifest.json") or "{}")


def names(site):
    return manifest(site).get("variables", {}).get("names", [])
