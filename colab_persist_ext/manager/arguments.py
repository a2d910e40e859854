"""Checks of what callers pass in. Front ends may use them to refuse early."""

import math
import os
import re
import unicodedata
import zlib
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Literal

from colab_persist_ext.checkpoints.backends.bucket_address import is_bucket, split_location
from colab_persist_ext.errors import InvalidRequestError
from colab_persist_ext.providers.hardware import Hardware

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")

StrPath = str | os.PathLike[str]
Overwrite = Literal["never", "older", "always"]


def check_name(what: str, name: str) -> str:
    if not _NAME.fullmatch(name):
        raise InvalidRequestError(
            f"{name!r} is not a {what} name. Use 1 to 64 letters, digits, _ and -."
        )
    return name


def check_positive(what: str, value: float | None) -> None:
    if value is not None and not (0 < value < math.inf):
        raise InvalidRequestError(f"{what} must be a number above zero, not {value:g}.")


def check_store(store: str | None) -> None:
    if store and is_bucket(store):
        split_location(store)
    elif store and _URL.match(store):
        raise InvalidRequestError(
            f"The store {store!r} is a URL of no known kind. Choose drive, drive-api, "
            "s3://BUCKET/PREFIX, or a folder's path."
        )


def workspace_path(path: str) -> str:
    """Check a path inside a workspace. The workspace itself is the empty string."""
    parts = PurePosixPath(path.replace("\\", "/"))
    if parts.is_absolute() or ".." in parts.parts or PureWindowsPath(path).drive:
        raise InvalidRequestError(f"{path!r} is not inside the workspace. Give a relative path.")
    return "/".join(parts.parts)


def names_folder(path: str | os.PathLike[str] | None) -> bool:
    """A closing slash asks for a folder, also one that does not exist yet."""
    return isinstance(path, str) and path.endswith(("/", "\\"))


def as_hardware(hardware: Hardware | str) -> Hardware:
    if isinstance(hardware, str):
        return Hardware.parse(hardware)
    return Hardware.parse(hardware.name, any(each.high_mem for each in hardware.candidates))


def local_path(path: StrPath) -> Path:
    return Path(path).expanduser().resolve()


def project_named_after(path: Path) -> str:
    """A notebook's or a folder's. Where letters are lost, a checksum keeps two names apart."""
    name = unicodedata.normalize("NFC", path.stem if is_notebook(path) else path.name)
    plain = re.sub(r"[^A-Za-z0-9_-]+", "-", name).strip("-")
    if name.isascii() and _NAME.fullmatch(plain):
        return plain
    return f"{plain[:55] or 'notebook'}-{zlib.crc32(os.fsencode(name)):08x}"


def is_notebook(path: StrPath) -> bool:
    return Path(path).suffix.lower() == ".ipynb"


def parse_duration(text: str) -> float:
    """Seconds, from a text such as 90, 10m, 1.5h or 7d."""
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *(s|m|min|h|d|w)?", text.strip().lower())
    if not found:
        raise InvalidRequestError(
            f"{text!r} is not a length of time. Write it as 30s, 10m, 2h or 7d."
        )
    return (
        float(found[1])
        * {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}[(found[2] or "s")[0]]
    )
