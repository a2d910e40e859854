"""Brings a run's files to this computer: its downloads, its notebook, and what was asked for."""

import shutil
import tempfile
from pathlib import Path

from colab_persist_ext.errors import TransferError
from colab_persist_ext.events import Event, Listener, Receipt, warning
from colab_persist_ext.manager.ledger.rows import Delivery
from colab_persist_ext.manager.transfers import files
from colab_persist_ext.manager.transfers.reading import FileSource
from colab_persist_ext.protocol.files import claim_name
from colab_persist_ext.protocol.layout import DOWNLOADS


def deliver(
    source: FileSource, run: str, delivery: Delivery, began_at: float, listener: Listener
) -> tuple[str, ...]:
    """Returns where each file landed. The runtime may name files, but only inside the folder."""

    def progress_only(event: Event) -> None:
        if not isinstance(event, Receipt):
            listener(event)

    folder, landed = Path(delivery.folder), list[str]()
    if source.scan(f"{DOWNLOADS}/{run}").entries:
        try:
            with tempfile.TemporaryDirectory(prefix=".colab-persist-", dir=folder) as arrival:
                files.get(source, f"{DOWNLOADS}/{run}", Path(arrival), True, "never", progress_only)
                for file in sorted(filter(Path.is_file, Path(arrival).iterdir())):
                    file.chmod(file.stat().st_mode & 0o666 | 0o600)
                    landed.append(str(shutil.move(file, _place_for(file.name, delivery, began_at))))
        except OSError as error:
            raise TransferError(f"Cannot write to {folder}: {error.strerror}.") from None
    for pattern in delivery.patterns:
        local = folder / files.glob_root(pattern)
        try:
            landed += files.get(source, pattern, local, False, "older", progress_only).paths
        except TransferError as error:
            listener(warning("not_fetched", f"{pattern} was not fetched.", error))
    listener(Receipt("transfer", "\n".join(f"Fetched {path}" for path in landed)))
    return tuple(landed)


def _place_for(name: str, delivery: Delivery, began_at: float) -> Path:
    if not (delivery.output and name == delivery.notebook):
        return claim_name(Path(delivery.folder), name)
    output = Path(delivery.output)
    was_written_since = output.exists() and output.stat().st_mtime > began_at
    return claim_name(output.parent, output.name) if was_written_since else output
