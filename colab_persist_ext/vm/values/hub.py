"""Weights that equal a tensor in a Hugging Face repository are saved as a reference to it.

A tensor's size and first bytes name the candidates in the download cache. Only equal hashes count.
"""

import functools
import importlib
import json
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from colab_persist_ext.logs import logged, without_addresses
from colab_persist_ext.vm.values.records import APART_BYTES, name_of, read_blob
from colab_persist_ext.vm.values.reduction import RawBytes, UnfitError, explain

_START_ELEMENTS = 32
_FLOATS = {"F32": ("float32", 4), "F16": ("float16", 2), "BF16": ("bfloat16", 2)}
_SNAPSHOT = re.compile(r"models--([^/]+)/snapshots/([0-9a-f]{40})/(.+)")


@dataclass(frozen=True)
class HubTensor:
    """`dtype` is the type that it had in memory, which a loader may have cast it to."""

    repository: str
    revision: str
    file: str
    tensor: str
    dtype: str


class HubCache:
    """The tensors that this machine has downloaded."""

    def __init__(self) -> None:
        self._index: dict[tuple[int, bytes], list[tuple[Path, HubTensor]]] = {}
        if constants := sys.modules.get("huggingface_hub.constants"):
            for path in sorted(Path(constants.HF_HUB_CACHE).glob("*/snapshots/**/*.safetensors")):
                with logged(OSError, ValueError, LookupError):
                    for key, tensor in _tensors_in(path) if "torch" in sys.modules else ():
                        self._index.setdefault(key, []).append((path, tensor))
        self._sizes = {size for size, _ in self._index}

    def may_hold(self, blob: RawBytes) -> bool:
        return bool(self._candidates(blob))

    def place_of(self, blob: RawBytes, digest: str) -> dict[str, Any] | None:
        for path, tensor in self._candidates(blob):
            with logged(OSError, UnfitError):
                if _digest(path, tensor) == digest:
                    return {"hash": digest, **vars(tensor)}
        return None

    def _candidates(self, blob: RawBytes) -> list[tuple[Path, HubTensor]]:
        if not (blob.read_start and blob.size in self._sizes):
            return []
        return self._index.get((blob.size, blob.read_start(_START_ELEMENTS)), [])


class HubReader:
    """Downloads each file once in a load, or fails for it once."""

    def __init__(self) -> None:
        self._files: dict[tuple[str, str, str], Path | str] = {}

    def read(self, place: dict[str, Any]) -> bytearray:
        tensor = HubTensor(**{key: value for key, value in place.items() if key != "hash"})
        key = tensor.repository, tensor.revision, tensor.file
        if key not in self._files:
            self._files[key] = _download(tensor)
        if isinstance(path := self._files[key], str):
            raise UnfitError(f"its frozen weights are on the Hugging Face Hub, and {path}")
        data = _read(path, tensor)
        if name_of([memoryview(data)], like=place["hash"]) != place["hash"]:
            raise UnfitError(f"{tensor.tensor} of {tensor.repository} is not what was saved")
        return data


def _download(tensor: HubTensor) -> Path | str:
    """The file, or else why not."""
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
    spans = {
        name: (f["dtype"], *f["data_offsets"])
        for name, f in fields.items()
        if "dtype" in f and "shape" in f
    }
    return {name: (dtype, 8 + length + a, b - a) for name, (dtype, a, b) in spans.items()}


@functools.cache
def _tensors_in(path: Path) -> list[tuple[tuple[int, bytes], HubTensor]]:
    if not (match := _SNAPSHOT.search(path.as_posix())):
        return []
    found = []
    for name, (stored, _, size) in _header(path).items():
        for dtype in _FLOATS if stored in _FLOATS else [stored]:
            tensor = HubTensor(match[1].replace("--", "/"), match[2], match[3], name, dtype)
            cast_size = size if dtype == stored else size // _FLOATS[stored][1] * _FLOATS[dtype][1]
            if cast_size >= APART_BYTES:
                start = _read(path, tensor, most=4 * _START_ELEMENTS)[:_START_ELEMENTS]
                found.append(((cast_size, bytes(start)), tensor))
    return found


@functools.cache
def _digest(path: Path, tensor: HubTensor) -> str:
    return name_of([memoryview(_read(path, tensor))])


def _read(path: Path, tensor: HubTensor, most: int = sys.maxsize) -> bytearray:
    stored, start, size = _header(path)[tensor.tensor]
    with path.open("rb") as file:
        file.seek(start)
        data = read_blob(file, min(size, most))
    if stored == tensor.dtype:
        return data
    torch = importlib.import_module("torch")
    source = torch.frombuffer(data, dtype=getattr(torch, _FLOATS[stored][0]))
    name, width = _FLOATS[tensor.dtype]
    cast = bytearray(len(source) * width)
    torch.frombuffer(cast, dtype=getattr(torch, name)).copy_(source)
    return cast
