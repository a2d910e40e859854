"""Reads a manifest's JSON however an editor or shell saved it, and says where it is broken."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from colab_persist_ext.advice import remedy
from colab_persist_ext.errors import InvalidRequestError

MAX_BYTES = 256 * 1024**2
MAX_DEPTH = 32
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep. Remove the nested extra keys."


def read_json(path: Path) -> Any:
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


def check_depth(value: object) -> None:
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
