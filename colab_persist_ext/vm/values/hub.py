"""Weights that equal a tensor in a Hugging Face repository are saved as a reference to it.

A tensor's size and first bytes name the candidates in the download cache. Only equal hashes count.
"""

import functools
import importlib
import itertools
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from colab_persist_ext.base.logs import logged, without_addresses
from colab_persist_ext.vm.reduction import RawBytes, UnfitError, explain
from colab_persist_ext.vm.values.records import APART_BYTES, name_of, read_blob

_START_BYTES = 32
_PIECE_BYTES = 16 << 20
_FLOATS = {"F32": ("float32", 4), "F16": ("float16", 2), "BF16": ("bfloat16", 2)}
_SNAPSHOT = re.compile(r"models--([^/]+)/snapshots/([0-9a-f]{40})/(.+)")


@dataclass(frozen=True)
class HubTensor:
    """A tensor in a Hub file. A loader may have cast it to `via`, and then to `dtype`."""

    repository: str
    revision: str
    file: str
    tensor: str
    dtype: str
    via: str = ""


Candidate = tuple[Path, HubTensor]
_read_already: set[HubTensor] = set()
_by_digest: dict[str, HubTensor] = {}


class HubCache:
    """The tensors that this machine has downloaded."""

    def __init__(self) -> None:
        self._index: dict[tuple[int, bytes], list[Candidate]] = {}
        constants = sys.modules.get("huggingface_hub.constants")
        if constants and "torch" in sys.modules:
            for path in sorted(Path(constants.HF_HUB_CACHE).glob("*/snapshots/**/*.safetensors")):
                with logged(Exception):  # Whatever is wrong with it, its tensors can be stored.
                    for key, tensor in _tensors_in(path):
                        self._index.setdefault(key, []).append((path, tensor))
        self._sizes = {size for size, _ in self._index}

    def may_hold(self, blob: RawBytes) -> bool:
        return bool(self._candidates(blob))

    def unread_candidates(self, blob: RawBytes) -> list[Candidate]:
        return [found for found in self._candidates(blob) if found[1] not in _read_already]

    def place_of(self, digest: str, candidates: Iterable[Candidate] = ()) -> dict[str, Any] | None:
        """The tensor with this digest, among `candidates` and those that have been read before."""
        for path, tensor in candidates:
            if digest not in _by_digest and tensor not in _read_already:
                _read_already.add(tensor)
                with logged(OSError, UnfitError):
                    _by_digest.setdefault(name_of(_pieces(path, tensor)), tensor)
        return reference_to(_by_digest[digest], digest) if digest in _by_digest else None

    def _candidates(self, blob: RawBytes) -> list[Candidate]:
        if not (blob.read_start and blob.size in self._sizes):
            return []
        return self._index.get((blob.size, blob.read_start(_START_BYTES)), [])


def reference_to(tensor: HubTensor, digest: str) -> dict[str, Any]:
    return {"hash": digest, **vars(tensor)}


class HubReader:
    """Downloads each file once in a load, or fails for it once."""

    def __init__(self) -> None:
        self._files: dict[tuple[str, str, str], Path | str] = {}

    def read(self, place: dict[str, Any], size: int) -> bytearray:
        tensor = HubTensor(**{key: value for key, value in place.items() if key != "hash"})
        key = tensor.repository, tensor.revision, tensor.file
        if key not in self._files:
            self._files[key] = _download(tensor)
        if isinstance(path := self._files[key], str):
            raise UnfitError(f"its frozen weights are on the Hugging Face Hub, and {path}")
        data, end = bytearray(size), 0
        for piece in _pieces(path, tensor):
            data[end : (end := end + len(piece))] = piece
        if name_of([memoryview(data)], like=place["hash"]) != place["hash"]:
            raise UnfitError(f"{tensor.tensor} of {tensor.repository} is not what was saved")
        _by_digest.setdefault(place["hash"], tensor)
        return data


def _download(tensor: HubTensor) -> Path | str:
    """The path of the downloaded file, or the reason why it did not download."""
    try:
        hub = importlib.import_module("huggingface_hub")
        return Path(hub.hf_hub_download(tensor.repository, tensor.file, revision=tensor.revision))
    except Exception as error:
        return f"{tensor.repository} did not download: {without_addresses(explain(error))}"


@functools.lru_cache(maxsize=1024)
def _header(path: Path) -> dict[str, tuple[str, int, int]]:
    """The type, start and size of each tensor in a safetensors file."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        fields = json.loads(file.read(min(length, os.fstat(file.fileno()).st_size)))
    fields.pop("__metadata__", None)
    spans = {name: (field["dtype"], *field["data_offsets"]) for name, field in fields.items()}
    return {name: (dtype, 8 + length + a, b - a) for name, (dtype, a, b) in spans.items()}


@functools.cache
def _tensors_in(path: Path) -> list[tuple[tuple[int, bytes], HubTensor]]:
    if not (match := _SNAPSHOT.search(path.as_posix())):
        return []
    found, repository = [], match[1].replace("--", "/")
    for name, (stored, _, size) in _header(path).items():
        if 2 * size < APART_BYTES:
            continue
        first = next(_stored_pieces(path, name, 2 * _START_BYTES))
        for via, dtype in _casts(stored):
            tensor = HubTensor(repository, match[2], match[3], name, dtype, via)
            start = _cast(first, stored, tensor)
            found.append(((size * len(start) // len(first), bytes(start[:_START_BYTES])), tensor))
    return found


def _casts(stored: str) -> list[tuple[str, str]]:
    """The `(via, dtype)` casts that a loader may have made. One via float32 changes nothing."""
    if stored not in _FLOATS:
        return [("", stored)]
    ways = itertools.product(("", "F16", "BF16"), _FLOATS)
    return [(via, dtype) for via, dtype in ways if via not in (stored, dtype)]


def _pieces(path: Path, tensor: HubTensor) -> Iterator[bytearray]:
    stored = _header(path)[tensor.tensor][0]
    for piece in _stored_pieces(path, tensor.tensor, _PIECE_BYTES):
        yield _cast(piece, stored, tensor)


def _stored_pieces(path: Path, name: str, step: int) -> Iterator[bytearray]:
    _, start, size = _header(path)[name]
    with path.open("rb") as file:
        file.seek(start)
        for done in range(0, size, step):
            yield read_blob(file, min(step, size - done))


def _cast(data: bytearray, stored: str, tensor: HubTensor) -> bytearray:
    for wanted in filter(None, (tensor.via, tensor.dtype)):
        if wanted != stored:
            torch, (name, width) = importlib.import_module("torch"), _FLOATS[wanted]
            source = torch.frombuffer(data, dtype=getattr(torch, _FLOATS[stored][0]))
            data, stored = bytearray(len(source) * width), wanted
            torch.frombuffer(data, dtype=getattr(torch, name)).copy_(source)
    return data
