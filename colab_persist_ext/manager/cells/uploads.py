"""The client's half of `files.upload()`. Only the person chooses what is read."""

from pathlib import Path

from colab_persist_ext.advice import remedy
from colab_persist_ext.errors import InvalidRequestError
from colab_persist_ext.events import Listener, warning
from colab_persist_ext.manager.cells.run import Ask
from colab_persist_ext.manager.transfers import variables
from colab_persist_ext.manager.transfers.private_files import PrivateFiles
from colab_persist_ext.manager.transfers.transfer import FileTransfer

_PROMPT = "The cell asks for a file. Its path on this computer, or nothing to cancel: "
_MAX_BYTES = 1 << 30  # `files.upload()` returns the files' contents in memory.


def ask_for_upload(
    ask: Ask, transfer: FileTransfer, folder: Path, private: PrivateFiles, listener: Listener
) -> str:
    """Returns the blob that holds the files, by name."""
    while True:
        try:
            chosen = _read(ask(_PROMPT, False).strip().strip("\"'"), folder, private)
            break
        except (InvalidRequestError, OSError, ValueError) as error:
            listener(warning("upload_refused", error))
    (parcel,) = variables.pack_all({"files": chosen}, None)
    blob = variables.blob_name(transfer.project, parcel)
    variables.store(transfer, {blob: parcel}, listener)
    return blob


def _read(typed: str, folder: Path, private: PrivateFiles) -> dict[str, bytes]:
    if not typed:
        return {}
    path = folder / Path(typed).expanduser()
    paths = [path] if path.is_file() else sorted(filter(Path.is_file, path.parent.glob(path.name)))
    if not paths:
        raise InvalidRequestError(f"There is no file at {path}. Give a path, or one such as *.csv.")
    for file in paths:
        private.refuse(file)
    if sum(file.stat().st_size for file in paths) > _MAX_BYTES:
        raise InvalidRequestError("That is over 1 GiB.", remedy("Send it with {}.", "put"))
    return {file.name: file.read_bytes() for file in paths}
