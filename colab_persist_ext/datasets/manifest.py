"""Reads and checks the list of a dataset's shards, however an editor or a shell saved its JSON."""

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from colab_persist_ext.advice import remedy
from colab_persist_ext.errors import InvalidRequestError

SCHEMA = 1
MAX_SHARDS = 1_000_000
MAX_BYTES = 256 * 1024**2
MAX_DEPTH = 32
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep. Remove the nested extra keys."
_UNPRINTABLE = r"\x00-\x1f\x7f\ud800-\udfff"
_LABEL = re.compile(f"[^{_UNPRINTABLE}]{{1,128}}")
_SHA256 = re.compile(r"[0-9a-fA-F]{64}")
_PATH_FAULTS = {
    r"^(/|[A-Za-z]:[/\\])|://": "is absolute. Make it relative to the dataset root",
    r"\\": "has a backslash. Separate folders with /",
    r"(^|/)\.\.(/|\Z)": "has a '..' part. Keep it inside the dataset root",
    r"(^|/)\.?(/|\Z)": "has an empty or '.' part. Write it like train/part-0.tar",
    r"^[A-Za-z]:": "starts with a drive letter. Make it relative to the dataset root",
    f"[{_UNPRINTABLE}]": "has a control character or is not Unicode. Rename the file",
}
_ANY_PATH_FAULT = re.compile("|".join(_PATH_FAULTS))


@dataclass(frozen=True, slots=True)
class Shard:
    """One immutable file. `path` is relative to the dataset root."""

    path: str
    size: int
    sha256: str


@dataclass(frozen=True)
class Manifest:
    name: str
    version: str
    shards: tuple[Shard, ...] = field(repr=False)


ManifestLike: TypeAlias = Manifest | Mapping[str, Any] | str | os.PathLike[str]


def load_manifest(source: ManifestLike) -> Manifest:
    """Read and check a manifest: a JSON file, its parsed content, or a `Manifest`.

    No shard is opened.
    """
    if isinstance(source, Manifest):
        source = as_document(source)
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    try:
        return _parse(_read_json(path) if path else source)
    except InvalidRequestError as error:
        subject = f"Manifest {path}" if path else "Manifest"
        raise InvalidRequestError(f"{subject}:", error) from None


def as_document(manifest: Manifest) -> dict[str, Any]:
    shards = [{"path": s.path, "size": s.size, "sha256": s.sha256} for s in manifest.shards]
    return {"schema": SCHEMA, "name": manifest.name, "version": manifest.version, "shards": shards}


def fingerprint(manifest: Manifest) -> str:
    """A hash of the manifest's content, whatever the layout or encoding of its file."""
    canonical = json.dumps(as_document(manifest), sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode("ascii")).hexdigest()


def check_label(key: str, value: object) -> str:
    if isinstance(value, str) and _LABEL.fullmatch(value) and value == value.strip():
        return value
    raise InvalidRequestError(
        f'"{key}" is {value!r:.80}. It must be text in quotes, of 1 to 128 characters, '
        "with no control character and no space at either end."
    )


def check_path(path: object) -> str:
    if not isinstance(path, str) or not path:
        raise InvalidRequestError(f"its path is {path!r:.80}. Give a file's relative path.")
    if _ANY_PATH_FAULT.search(path):
        fault = next(text for pattern, text in _PATH_FAULTS.items() if re.search(pattern, path))
        raise InvalidRequestError(f"its path is unsafe: it {fault}.")
    return path


def check_shard_count(count: int) -> None:
    if count > MAX_SHARDS:
        raise InvalidRequestError(
            f"{count:,} shards are more than the limit of {MAX_SHARDS:,}. "
            "Pack small files into larger shards."
        )


def _parse(document: object) -> Manifest:
    schema, name, version, rows = _members(document, "schema", "name", "version", "shards")
    if schema != SCHEMA or isinstance(schema, bool):
        raise InvalidRequestError(
            f'"schema" is {schema!r:.80}, and this release reads only the number {SCHEMA}. '
            "Correct it, or upgrade colab-persist-ext."
        )
    if not isinstance(rows, list | tuple) or not rows:
        raise InvalidRequestError('"shards" must be a list, in [ ], of at least one shard.')
    check_shard_count(len(rows))
    _check_depth(document)
    return Manifest(check_label("name", name), check_label("version", version), _shards(rows))


def _shards(rows: list[Any] | tuple[Any, ...]) -> tuple[Shard, ...]:
    by_path: dict[str, Shard] = {}
    by_hash: dict[str, Shard] = {}
    for index, row in enumerate(rows):
        try:
            shard = _shard(row)
            if shard.path in by_path:
                earlier = list(by_path).index(shard.path)
                raise InvalidRequestError(f"its path is a duplicate of shard {earlier}. Keep one.")
            same = by_hash.setdefault(shard.sha256, shard)
            if same.size != shard.size:
                raise InvalidRequestError(
                    f"it has the sha256 of {same.path!r} but a different size "
                    f"({shard.size:,}, not {same.size:,}). Hash both files again."
                )
        except InvalidRequestError as error:
            path = f" ({row['path']!r:.200})" if isinstance(row, Mapping) and "path" in row else ""
            raise InvalidRequestError(f"shard {index}{path}: {error}") from None
        by_path[shard.path] = shard
    return tuple(by_path.values())


def _shard(row: object) -> Shard:
    path, size, sha256 = _members(row, "path", "size", "sha256")
    # Data frames and some shells write every number as a float.
    if isinstance(size, float) and size.is_integer():
        size = int(size)
    if type(size) is not int or not 0 <= size < 2**53:
        raise InvalidRequestError(
            f"its size is {size!r:.80}. Give a whole number of bytes, without quotes."
        )
    if not isinstance(sha256, str) or not _SHA256.fullmatch(sha256):
        raise InvalidRequestError(f"its sha256 is {sha256!r:.80}. Give 64 hexadecimal digits.")
    return Shard(check_path(path), size, sha256.lower())


def _members(value: object, *keys: str) -> list[Any]:
    if isinstance(value, Mapping):
        try:
            return [value[key] for key in keys]
        except KeyError as missing:
            fault = f'it has no "{missing.args[0]}"'
    else:
        fault = "it is not a JSON object"
    raise InvalidRequestError(f"{fault}. It needs the keys {', '.join(keys)}.")


def _read_json(path: Path) -> Any:
    text = _decode(_read(path))
    if not text.strip():
        raise InvalidRequestError("it is empty.", remedy("Write one with {}.", "write_manifest"))
    try:
        return json.loads(text, object_pairs_hook=_without_duplicate_keys)
    except json.JSONDecodeError as error:
        raise InvalidRequestError(
            f"broken JSON at line {error.lineno}, column {error.colno}: "
            f"{error.msg.removesuffix(' at')}. Correct the file there."
        ) from None
    except RecursionError:
        raise InvalidRequestError(_TOO_DEEP) from None
    except InvalidRequestError:
        raise
    except ValueError:
        raise InvalidRequestError("it holds a number thousands of digits long.") from None


def _check_depth(value: object) -> None:
    """Refuse deep nesting by a limit of our own, since Python's differs between versions."""
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH + 1):
        level = [item for item in level if isinstance(item, (dict, list))]
        if not level:
            return
        level = [c for item in level for c in (item.values() if isinstance(item, dict) else item)]
    raise InvalidRequestError(_TOO_DEEP)


def _read(path: Path) -> bytes:
    content = bytearray()
    try:
        with path.open("rb") as file:
            # A pipe does not know its size, so count as well.
            too_large = path.stat().st_size > MAX_BYTES
            while not too_large and (block := file.read(1024**2)):
                content += block
                too_large = len(content) > MAX_BYTES
    except OSError as error:
        cause = "it is a folder" if path.is_dir() else error.strerror
        raise InvalidRequestError(
            f"cannot read it ({cause}).",
            remedy("Give the path of a manifest file, or write one with {}.", "write_manifest"),
        ) from None
    if too_large:
        raise InvalidRequestError("it is larger than 256 MiB. Split it into several manifests.")
    return bytes(content)


def _decode(content: bytes) -> str:
    encoding = json.detect_encoding(content)
    try:
        # Some tools add a byte-order mark to a file that already has one.
        return content.decode(encoding).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise InvalidRequestError(
            f"line {line} is not {encoding.upper().removesuffix('-SIG')} text. "
            "Save the file as UTF-8."
        ) from None


def _without_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        owner = f"shard {members['path']!r:.200}" if "path" in members else "it"
        raise InvalidRequestError(f"{owner} has the duplicate key {key!r:.80}. Keep one of them.")
    return members
