"""Cuts a library's checkpoint files between their tensors, and joins them again.

The kernel's variables hold the same tensors, each as a file of its own. A store keeps equal files
once, whereas it finds few equal chunks among small tensors that lie end to end.
"""

import json
import shutil
import struct
import zipfile
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from colab_persist_ext.vm.values.records import APART_BYTES

_SUFFIX = ".pieces"
_STEP_BYTES = 16 << 20


def cut_up(folder: Path) -> None:
    for file in [path for path in folder.rglob("*") if path.is_file()]:
        spans = [(start, start + size) for start, size in _tensors_in(file) if size >= APART_BYTES]
        if not spans:
            continue
        (pieces := file.with_name(file.name + _SUFFIX)).mkdir()
        edges = sorted({0, file.stat().st_size, *(edge for span in spans for edge in span)})
        with file.open("rb") as whole:
            for start, end in pairwise(edges):
                with (pieces / f"{start:015}").open("wb") as piece:
                    for at in range(start, end, _STEP_BYTES):
                        piece.write(whole.read(min(_STEP_BYTES, end - at)))
        file.unlink()


def joined(folder: Path, spare: Path) -> Path:
    """A folder with the whole files: this one, or else a copy that is made at `spare`."""
    if not (cut := list(folder.rglob(f"*{_SUFFIX}"))):
        return folder
    shutil.copytree(folder, spare, ignore=shutil.ignore_patterns(f"*{_SUFFIX}"))
    for pieces in cut:
        with (spare / pieces.relative_to(folder)).with_suffix("").open("wb") as whole:
            for path in sorted(pieces.iterdir()):
                with path.open("rb") as piece:
                    shutil.copyfileobj(piece, whole)
    return spare


def _tensors_in(file: Path) -> Iterator[tuple[int, int]]:
    """The start and size of each, in a file of safetensors or of `torch.save`."""
    with file.open("rb") as data:
        if file.suffix == ".safetensors":
            length = int.from_bytes(data.read(8), "little")
            for entry in json.loads(data.read(length)).values():
                start, end = entry.get("data_offsets", (0, 0))
                yield 8 + length + start, end - start
        elif zipfile.is_zipfile(data):
            for member in zipfile.ZipFile(data).infolist():
                data.seek(member.header_offset + 26)  # The lengths of its name and its padding.
                start = member.header_offset + 30 + sum(struct.unpack("<HH", data.read(4)))
                yield start, member.compress_size
