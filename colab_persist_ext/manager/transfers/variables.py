"""The client's half of `-i` and `-o`."""

import hashlib
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from colab_persist_ext.events import Listener, Progress, StageEnded
from colab_persist_ext.manager.connection.runtime import Runtime
from colab_persist_ext.manager.transfers.transfer import FileTransfer
from colab_persist_ext.protocol import blobs, calls
from colab_persist_ext.protocol.records import Blob, CellOutcome

if TYPE_CHECKING:
    from colab_persist_ext.vm.values import Parcel

_PART_BYTES = 4 << 20
_PARALLEL_PARTS = 3


def pack_all(
    values: Mapping[str, object], python: tuple[int, ...] | None, is_for_older_release: bool = False
) -> list["Parcel"]:
    from colab_persist_ext.vm.values import pack

    return [
        pack(name, value, (python[0], python[1]) if python else None, is_for_older_release)
        for name, value in values.items()
    ]


def send(
    runtime: Runtime, project: str, client: str, values: Mapping[str, object], listener: Listener
) -> tuple[dict[str, str], dict[str, Blob]]:
    """Returns the blob of each variable that the runtime now holds, and the small ones, whole."""
    transfer, known = FileTransfer(runtime, project, client), runtime.inputs.setdefault(project, {})
    names, small, doubtful = {}, {}, []
    release, python = runtime.control.release, runtime.control.welcome.python
    for parcel in pack_all(values, python, release.lacks_library_support):
        if parcel.size <= release.inline_bytes:
            small[parcel.name], _ = blobs.wrap("", b"".join(parcel.parts))
            continue
        names[parcel.name] = blob = blob_name(project, parcel)
        if known.get(parcel.name) != blob:
            doubtful.append((blob, parcel))
    if doubtful:
        store(transfer, dict(doubtful), listener)
    known |= release.trusted_inputs(names)
    return names, small


def blob_name(project: str, parcel: "Parcel") -> str:
    """Named by variable, then by content. The runtime keeps only each variable's latest blob."""
    content = xxhash.xxh3_128()
    for part in parcel.parts:
        content.update(part)
    owner = hashlib.sha256(f"{project}/{parcel.name}".encode())
    return f"in-{owner.hexdigest()}-{content.hexdigest()}"


def store(transfer: FileTransfer, parcels: Mapping[str, "Parcel"], listener: Listener) -> None:
    """Upload each that the runtime does not already hold under its blob's name."""
    with transfer:
        for blob in transfer.call(calls.MissingBlobs, list(parcels)):
            transfer.call(calls.JoinBlobs, blob, _upload(transfer, parcels[blob], listener))
    listener(StageEnded("transfer"))


def receive(runtime: Runtime, outcome: CellOutcome, namespace: dict[str, Any]) -> dict[str, Any]:
    """Functions and classes among them get `namespace` as their globals."""
    from colab_persist_ext.vm.values import unpack

    values = {}
    stored = tuple(blob.name for blob in outcome.outputs.values() if blob.inline is None)
    with ExitStack() as stack:
        if stored:
            transfer = stack.enter_context(FileTransfer(runtime, "", "", outcome.lease))
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="colab-persist-"))
            if outcome.lease is None:  # With a lease, they are dropped when it ends.
                stack.callback(runtime.control.call, calls.DropBlobs(stored))
        for number, (name, blob) in enumerate(outcome.outputs.items()):
            if blob.inline is None:
                transfer.fetch_to_file(blob, path := Path(folder, str(number)))
                values[name] = unpack(path, name, namespace)
            else:
                values[name] = unpack(blobs.inline_data(blob), name, namespace)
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


def _upload(transfer: FileTransfer, parcel: "Parcel", listener: Listener) -> tuple[Blob, ...]:
    sent, done = [], 0
    with ThreadPoolExecutor(_PARALLEL_PARTS) as pool:
        for blob in pool.map(transfer.upload, _split(parcel)):
            sent.append(blob)
            done += blob.plain_size or blob.size
            listener(Progress("transfer", f"Sending {parcel.name}", 0, 0, done, parcel.size))
    return tuple(sent)
