"""What the command line does with Drive, apart from any cell or job."""

from pathlib import Path

from colab_persist_ext import datasets
from colab_persist_ext.events import Listener
from colab_persist_ext.manager.connection.runtime import Runtime
from colab_persist_ext.manager.lifecycle.runtimes import Target
from colab_persist_ext.manager.session import SessionManager
from colab_persist_ext.manager.settings import check_name
from colab_persist_ext.manager.transfers.private_files import PrivateFiles


def mount(manager: SessionManager, runtime: str, listener: Listener) -> str | None:
    """Make a running runtime's store ready, with consent if need be. Returns that store."""
    parts = manager._for_rescue(listener)

    def ready(running: Runtime) -> str | None:
        running.control.call("check_ready", client=parts.context.client)
        return running.allocation.store

    return parts.runtimes.with_runtime(Target(check_name("runtime", runtime)), ready, listener)


def upload_dataset(
    manager: SessionManager, manifest: Path, folder: Path, name: str | None, listener: Listener
) -> str:
    """Upload shards under the manager's sign-in. Returns the `dataset_root` that reads them."""
    access, private = manager._for_work(listener).stores.drive_access, PrivateFiles(manager)
    loaded = datasets.load_manifest(manifest)
    for shard in loaded.shards:
        private.refuse(folder.expanduser() / shard.path)
    return datasets.upload_dataset(loaded, folder, access, name, listener)
