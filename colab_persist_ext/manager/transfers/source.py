"""`--source`: mirrors a local project into the workspace, and never deletes anything there."""

import hashlib
from pathlib import Path, PurePosixPath

from colab_persist_ext.advice import remedy
from colab_persist_ext.checkpoints import Exclusions
from colab_persist_ext.checkpoints.saving.ignore_rules import Rules, read_ignore_file
from colab_persist_ext.errors import InvalidRequestError
from colab_persist_ext.events import (
    Listener,
    Receipt,
    format_bytes,
    format_count,
    format_names,
    warning,
)
from colab_persist_ext.manager.connection.runtime import Runtime
from colab_persist_ext.manager.transfers.files import upload
from colab_persist_ext.manager.transfers.private_files import PrivateFiles
from colab_persist_ext.manager.transfers.transfer import FileTransfer
from colab_persist_ext.protocol import calls, files


class SourceFolder:
    """The files of `--source`, as they are when the work is asked for."""

    def __init__(self, root: Path, private: PrivateFiles, max_bytes: float) -> None:
        if not root.is_dir():
            raise InvalidRequestError(
                f"{root} is not a folder.", remedy("Give {} a project's folder.", source=None)
            )
        private.refuse(root)
        self.root = root
        self._private = private
        self._defaults = Exclusions(root)
        self._ignores: dict[str, list[tuple[int, Rules]]] = {}
        self._tree = files.scan(root, self._skips)
        self.entries = {entry.path: entry for entry in self._tree.entries if entry.path}
        if (size := sum(entry.size for entry in self._tree.entries)) > max_bytes:
            raise InvalidRequestError(
                f"{root} holds {format_bytes(size)}, more than a workspace may. List its large "
                "folders in .gitignore or .colabignore, or raise max_workspace_gib."
            )

    @property
    def state(self) -> str:
        """A checksum that changes when any of the files does."""
        return hashlib.sha256(ascii(self._tree.entries).encode()).hexdigest()[:16]

    def sync(self, runtime: Runtime, project: str, client: str, listener: Listener) -> None:
        """Upload what has changed. If nothing has since the last time, this sends nothing."""
        sent = runtime.sources.get(project, {})
        changed = [entry for path, entry in self.entries.items() if sent.get(path) != entry]
        if not changed:
            return
        needed, kept = [], []
        with FileTransfer(runtime, project, client) as transfer:
            there = transfer.call(calls.LookUpFiles, "", [entry.path for entry in changed])
            for entry in changed:
                old, ours = there.get(entry.path), sent.get(entry.path)
                if old and (entry.is_folder or old.matches(entry)):
                    continue
                if old and old.mtime_ns > entry.mtime_ns and not (ours and ours.matches(old)):
                    kept.append(entry.path)
                else:
                    needed.append(entry)
            upload(transfer, self.root, "", needed, there, listener)
        runtime.sources[project] = sent | self.entries
        size = format_bytes(sum(entry.size for entry in needed))
        text = f"Sent {format_count(len(needed), 'file')} ({size}) from {self.root.name}."
        if self._tree.left_out and not sent:
            text += f" Left out: {format_names(self._tree.left_out)}."
        listener(Receipt("transfer", text if needed else ""))
        if kept:
            text = f"Not sent, since the workspace has newer ones: {format_names(kept)}."
            listener(
                warning(
                    "kept_newer", text, remedy("{} replaces a file.", "put", overwrite="always")
                )
            )

    def _skips(self, path: str, is_folder: bool) -> bool:
        folder, _, name = path.rpartition("/")
        if name == ".git" or self._defaults.excludes(path, is_folder):
            return True
        if self._private.includes(self.root, path, is_folder):
            return True
        for start, rules in self._ignores_in(folder):
            if (verdict := rules.verdict(path[start:], is_folder)) is not None:
                return verdict
        return False

    def _ignores_in(self, folder: str) -> list[tuple[int, Rules]]:
        """The `.gitignore` files that apply, nearest first, with the length of their folder."""
        if folder not in self._ignores:
            above = self._ignores_in(folder.rpartition("/")[0]) if folder else []
            file = self.root / PurePosixPath(folder) / ".gitignore"
            if file.is_file():
                above = [(len(folder) + bool(folder), Rules(read_ignore_file(file))), *above]
            self._ignores[folder] = above
        return self._ignores[folder]
