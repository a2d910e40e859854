"""Lists a project's files as `ls` would: one folder's, or those that a glob matches."""

from dataclasses import replace

from colab_persist_ext.checkpoints.records import Checkpoint
from colab_persist_ext.errors import NoRuntimeError
from colab_persist_ext.events import Listener
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.ledger.rows import KnownFiles
from colab_persist_ext.manager.results import FileListing, ListedFile
from colab_persist_ext.manager.transfers import files
from colab_persist_ext.manager.transfers.reading import FileSource, Reading, needs_runtime
from colab_persist_ext.protocol.records import FileTree, Slice


def list_files(
    ledger: Ledger,
    reading: Reading,
    name: str,
    project: str,
    path: str,
    at: str | None,
    listener: Listener,
) -> FileListing:
    try:
        return reading.files(name, project, at, lambda source: _list(source, path), listener)
    except NoRuntimeError:
        known = ledger.get(KnownFiles, f"{reading.store_of(name, project)}/{project}")
        if known is None or not known.checkpoint.snapshot.startswith(at or ""):
            raise
    return replace(
        _list(_LedgersFiles(known), path), last_known=True, is_partial=known.tree.is_partial
    )


def _list(source: FileSource, path: str) -> FileListing:
    root, tree = files.find(source, path)
    depth = len(path[len(root) :].strip("/").split("/")) if "**" not in path else None
    rows: dict[str, ListedFile] = {}
    for entry in tree.entries:
        if entry.path or not entry.is_folder:
            parts = entry.path.split("/")
            shown = "/".join(filter(None, [root, *parts[:depth]]))
            is_folder = entry.is_folder or parts != parts[:depth]
            old = rows.get(shown, ListedFile(shown, 0, 0, is_folder))
            rows[shown] = replace(
                old,
                size=old.size + entry.size,
                modified_at=max(old.modified_at, entry.mtime_ns / 1e9),
            )
    return FileListing(
        source.project, tuple(rows[name] for name in sorted(rows)), source.checkpoint
    )


class _LedgersFiles:
    def __init__(self, known: KnownFiles) -> None:
        self.project, self._entries = known.checkpoint.project, known.tree.entries
        self.checkpoint: Checkpoint | None = known.checkpoint

    def scan(self, path: str) -> FileTree:
        inside = (e for e in self._entries if not path or f"{e.path}/".startswith(f"{path}/"))
        return FileTree(tuple(replace(e, path=e.path[len(path) :].lstrip("/")) for e in inside))

    def read(self, path: str, slices: tuple[Slice, ...]) -> bytes:
        raise needs_runtime("read its files")
