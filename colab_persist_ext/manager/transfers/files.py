"""Copies files and folders between this computer and a workspace."""

import glob
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, islice, takewhile
from pathlib import Path, PurePosixPath

from colab_persist_ext.advice import remedy
from colab_persist_ext.checkpoints.restoring.file_systems import (
    FileSystem,
    describe_misfits,
    is_within,
)
from colab_persist_ext.checkpoints.saving.ignore_rules import Rules, parse_patterns
from colab_persist_ext.errors import InvalidRequestError, TransferError
from colab_persist_ext.events import (
    Listener,
    Progress,
    Receipt,
    format_bytes,
    format_count,
    format_date,
    format_names,
    warning,
)
from colab_persist_ext.manager.arguments import (
    Overwrite,
    StrPath,
    local_path,
    names_folder,
    workspace_path,
)
from colab_persist_ext.manager.results import TransferResult
from colab_persist_ext.manager.transfers.private_files import PrivateFiles
from colab_persist_ext.manager.transfers.reading import FileSource
from colab_persist_ext.manager.transfers.transfer import FileTransfer
from colab_persist_ext.protocol import calls, files
from colab_persist_ext.protocol.records import FileEntry, FileTree, Slice

_NAMED_PATHS = 100
_DELTA_BYTES = 2 << 20


def plan_put(
    local: StrPath, remote: str | None, private: PrivateFiles
) -> list[tuple[Path, str, bool]]:
    """Each path that `local` names, where it goes, and whether that is a folder to put it into."""
    places = {os.fspath(local): remote}
    if is_glob(str(local)) and not local_path(local).exists():
        matches = sorted(glob.glob(os.path.expanduser(local), recursive=True))
        places = {path: f"{remote or '.'}/{os.path.basename(path)}" for path in matches} or places
    copies = []
    for given, place in places.items():
        private.refuse(path := local_path(given))
        if not path.exists():
            raise InvalidRequestError(f"There is nothing at {path}. Give a file or a folder.")
        there = workspace_path(Path(os.path.abspath(given)).name if place is None else place)
        copies.append((path, there, names_folder(place)))
    return copies


def put(
    transfer: FileTransfer,
    local: Path,
    private: PrivateFiles,
    remote: str,
    into: bool,
    overwrite: Overwrite,
    listener: Listener,
) -> TransferResult:
    tree = files.scan(local, partial(private.includes, local))
    there = transfer.call(calls.LookUpFiles, remote, [entry.path for entry in tree.entries])
    if local.is_file() and (into or ("" in there and there[""].is_folder)):
        remote = workspace_path(f"{remote or '.'}/{local.name}")
        there = transfer.call(calls.LookUpFiles, remote, [""])
    needed = _needed(tree, there, overwrite, remote)
    upload(transfer, local, remote, needed, there, listener)
    return _conclude("Sent", tree, needed, listener)


def get(
    source: FileSource,
    remote: str,
    local: Path,
    into: bool,
    overwrite: Overwrite,
    listener: Listener,
) -> TransferResult:
    remote, tree = find(source, remote)
    is_file = any(not entry.path and not entry.is_folder for entry in tree.entries)
    goes_into = is_file and (into or os.path.isdir(local))
    disk, name = FileSystem.at(local), PurePosixPath(remote).name if goes_into else local.name
    if not disk.allows(name):
        raise TransferError(f"This disk does not allow the name {name!r}. Give another to copy to.")
    if goes_into:
        local = files.inside(local, name)
    misfits = disk.misfits(local, (entry.path for entry in tree.entries))
    tree = replace(tree, entries=tuple(e for e in tree.entries if not is_within(e.path, misfits)))
    for entry in tree.entries:
        files.inside(local, entry.path)
    here = files.look_up(local, (entry.path for entry in tree.entries))
    needed = _needed(tree, here, overwrite, str(local))

    def copy(batch: tuple[Slice, ...]) -> None:
        files.write_batch(local, batch, source.read(remote, batch))

    _in_batches("Fetching", [Slice(entry, 0, entry.size) for entry in needed], copy, listener)
    origin = source.checkpoint
    whence = (
        f" from checkpoint {origin.snapshot}, saved at {format_date(origin.created_at)},"
        if origin
        else ""
    )
    result = _conclude("Fetched", tree, needed, listener, f"{whence} to {local}")
    landed = (str(local / entry.path) for entry in tree.entries if not entry.is_folder)
    result = replace(result, paths=tuple(islice(landed, _NAMED_PATHS)))
    if misfits:
        text = f"{describe_misfits(misfits)} Get each under another name, or rename it there."
        listener(warning("misfits", text))
    return replace(result, left_out=(*result.left_out, *misfits))


def find(source: FileSource, wanted: str) -> tuple[str, FileTree]:
    """List a file, a folder or a glob's matches. Also returns the folder that they lie below."""
    root, tree = wanted, source.scan(wanted)
    if not (tree.entries or tree.left_out) and is_glob(wanted):
        root = glob_root(wanted)
        tree = matching(source.scan(root), wanted[len(root) :].lstrip("/"))
    if wanted and not (tree.entries or tree.left_out):
        holder, where = f"Project {source.project!r}", {"project": source.project}
        if saved := source.checkpoint:
            holder = f"Checkpoint {saved.snapshot} of {source.project!r}"
            where["at"] = saved.snapshot
        step = remedy("{} lists its files.", "files", **where)
        raise TransferError(f"{holder} has no {wanted!r}.", step)
    return root, tree


def total(results: Sequence[TransferResult]) -> TransferResult:
    return TransferResult(
        files=sum(result.files for result in results),
        bytes=sum(result.bytes for result in results),
        unchanged=sum(result.unchanged for result in results),
        left_out=tuple(path for result in results for path in result.left_out),
        paths=tuple(path for result in results for path in result.paths)[:100],
    )


def is_glob(path: str) -> bool:
    return any(mark in path for mark in "*?[")


def glob_root(pattern: str) -> str:
    return "/".join(takewhile(lambda part: not is_glob(part), pattern.split("/")))


def matching(tree: FileTree, pattern: str) -> FileTree:
    """The entries that match. A folder that does counts with all that it holds."""
    rules = Rules(parse_patterns([f"/{pattern}"]))

    def matches(path: str) -> bool:
        return any(
            rules.verdict(part, True) for part in accumulate(path.split("/"), "{}/{}".format)
        )

    entries = tuple(entry for entry in tree.entries if entry.path and matches(entry.path))
    return FileTree(entries, tuple(filter(matches, tree.left_out)))


def upload(
    transfer: FileTransfer,
    local: Path,
    remote: str,
    entries: Sequence[FileEntry],
    there: Mapping[str, FileEntry],
    listener: Listener,
) -> None:
    """Of a large file that is `there` in another version, only the chunks that differ are sent."""
    edited = [
        e.path
        for e in entries
        if e.path in there and min(e.size, there[e.path].size) > _DELTA_BYTES
    ]
    old = transfer.call(calls.ChunkFiles, remote, edited) if edited else {}
    slices: list[Slice] = []
    for entry in entries:
        if entry.path in old:
            slices += files.differences(entry, local, old[entry.path])
        else:
            slices.append(Slice(entry, 0, entry.size))

    def copy(batch: tuple[Slice, ...]) -> None:
        blob = transfer.upload(files.read_batch(local, batch))
        transfer.call(calls.WriteFiles, remote, batch, blob)

    _in_batches("Sending", slices, copy, listener)


def _needed(
    tree: FileTree, existing: dict[str, FileEntry], overwrite: Overwrite, root: str
) -> list[FileEntry]:
    """What must be copied. A conflict stops the whole transfer before anything is written."""
    needed, conflicts = [], []
    for entry in tree.entries:
        old = existing.get(entry.path)
        if old and old.is_folder == entry.is_folder:
            if entry.is_folder or (old.matches(entry) and overwrite != "always"):
                continue
            if overwrite == "never" or (overwrite == "older" and old.mtime_ns >= entry.mtime_ns):
                conflicts.append(entry.path or root)
        elif old:
            raise TransferError(
                f"{entry.path or root} is a file on one side and a folder on the other. Rename one."
            )
        needed.append(entry)
    if conflicts:
        what = "newer" if overwrite == "older" else "other"
        raise TransferError(
            f"Nothing was copied, since it would replace {what} versions of "
            f"{format_names(conflicts)}.",
            remedy("Choose another destination, or use {}.", overwrite="always"),
        )
    return needed


def _in_batches(
    verb: str,
    slices: Sequence[Slice],
    copy: Callable[[tuple[Slice, ...]], None],
    listener: Listener,
) -> None:
    count, size = sum(s.is_last for s in slices), sum(s.length for s in slices)
    progress = Progress("transfer", f"{verb} files", 0, count, 0, size)
    for batch in files.batches(slices):
        listener(progress)
        copy(batch)
        progress = replace(
            progress,
            files_done=progress.files_done + sum(piece.is_last for piece in batch),
            bytes_done=progress.bytes_done + sum(piece.length for piece in batch),
        )


def _conclude(
    verb: str, tree: FileTree, copied: Sequence[FileEntry], listener: Listener, where: str = ""
) -> TransferResult:
    result = TransferResult(
        files=sum(not entry.is_folder for entry in copied),
        bytes=sum(entry.size for entry in copied),
        unchanged=len(tree.entries) - len(copied),
        left_out=tree.left_out,
    )
    text = f"{verb} {format_count(result.files, 'file')} ({format_bytes(result.bytes)}){where}."
    if result.unchanged:
        text += f" {result.unchanged:,} already up to date."
    if result.left_out:
        text += (
            f" Left out, as links, or special or private files: {format_names(result.left_out)}."
        )
    listener(Receipt("transfer", text))
    return result
