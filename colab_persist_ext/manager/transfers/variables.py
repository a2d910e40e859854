"""The client's half of `-i` and `-o`."""

import hashlib
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from colab_persist_ext.events import Listener, Progress, Receipt
from colab_persist_ext.manager.connection.runtime import Runtime
from colab_persist_ext.manager.transfers.transfer import FileTransfer
from colab_persist_ext.protocol import calls
from colab_persist_ext.protocol.records import Blob, CellOutcome

if TYPE_CHECKING:
    from colab_persist_ext.vm.values import Parcel

_PART_BYTES = 4 << 20
_PARALLEL_PARTS = 3


def pack_all(values: Mapping[str, object], python: tuple[int, ...] | None) -> list["Parcel"]:
    from colab_persist_ext.vm.values import pack

    return [
        pack(name, value, (python[0], python[1]) if python else None)
        for name, value in values.items()
    ]


def send(transfer: FileTransfer, parcels: list["Parcel"], listener: Listener) -> dict[str, str]:
    """Upload those that the runtime does not already hold. Returns each variable's blob."""
    with ThreadPoolExecutor(_PARALLEL_PARTS) as pool:
        parts = {parcel.name: list(_split(parcel)) for parcel in parcels}
        hashes = {name: list(pool.map(_sha256, pieces)) for name, pieces in parts.items()}
        blobs = {
            name: _blob_name(transfer.project, name, digests) for name, digests in hashes.items()
        }
        missing = transfer.call(calls.MissingBlobs, list(blobs.values()))
        for parcel in (parcel for parcel in parcels if blobs[parcel.name] in missing):
            sent: list[Blob] = []
            for blob in pool.map(transfer.upload, parts[parcel.name], hashes[parcel.name]):
                sent.append(blob)
                done = sum(part.size for part in sent)
                listener(Progress("transfer", f"Sending {parcel.name}", 0, 0, done, parcel.size))
            transfer.call(calls.JoinBlobs, blobs[parcel.name], tuple(sent))
    listener(Receipt("transfer", ""))
    return blobs


def receive(runtime: Runtime, outcome: CellOutcome, namespace: dict[str, Any]) -> dict[str, Any]:
    """Functions and classes among them get `namespace` as their globals."""
    from colab_persist_ext.vm.values import unpack

    values = {}
    with (
        FileTransfer(runtime, "", "", outcome.lease) as transfer,
        tempfile.TemporaryDirectory(prefix="colab-persist-") as folder,
    ):
        try:
            for number, (name, blob) in enumerate(outcome.outputs.items()):
                transfer.fetch_to_file(blob, Path(folder, str(number)))
                values[name] = unpack(Path(folder, str(number)), name, namespace)
        finally:
            if outcome.lease is None:  # Else they go with it.
                runtime.control.call(
                    calls.DropBlobs(tuple(b.name for b in outcome.outputs.values()))
                )
    return values


def _split(parcel: "Parcel") -> Iterator[bytes | memoryview]:
    """Parts of about one size: large buffers as views, and small ones gathered."""
    gathered = bytearray()
    for part in parcel.parts:
        view = memoryview(part).cast("B")
        if gathered and len(gathered) + len(view) > _PART_BYTES:
            yield bytes(gathered)
            gathered.clear()
        while len(view) >= _PART_BYTES:
            yield view[:_PART_BYTES]
            view = view[_PART_BYTES:]
        gathered += view
    if gathered:
        yield bytes(gathered)


def _blob_name(project: str, variable: str, digests: list[str]) -> str:
    """The runtime keeps one blob for each name up to the last dash."""
    return f"in-{_sha256(f'{project}/{variable}'.encode())}-{_sha256(''.join(digests).encode())}"


def _sha256(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()
