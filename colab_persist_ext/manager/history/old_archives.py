"""Reads the archives of the older colab-persist: `projects/NAME/ID.tar.gz`, beside `ID.json`."""

import hashlib
import json
import os
import re
import shutil
import tarfile
import zlib
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, BinaryIO, Self, cast

_ID = re.compile(r"(\d{8}T\d{12})Z-[0-9a-f]{8}")
_MAX_MANIFEST_BYTES = 256 << 20


class BadArchiveError(Exception):
    """Why an archive is refused. Its text follows the archive's id and a colon."""


def find_archives(folder: Path) -> dict[Path, list[Path]]:
    """The manifests in each project's folder, oldest first, anywhere below `folder`."""
    found: dict[Path, list[Path]] = {}
    for pattern in ("*.json", "*/*.json", "projects/*/*.json"):
        for file in sorted(folder.glob(pattern)):
            if _ID.fullmatch(file.stem):
                found.setdefault(file.parent, []).append(file)
    return found


@dataclass(frozen=True)
class OldArchive:
    path: Path
    created_at: float
    size: int
    sha256: str
    files: dict[str, tuple[int, str, int]]  # Each one's size, SHA-256 and mode.

    @classmethod
    def read(cls, manifest: Path) -> Self:
        try:
            if manifest.stat().st_size > _MAX_MANIFEST_BYTES:
                raise BadArchiveError("its manifest is over 256 MiB")
            fields = json.loads(manifest.read_bytes())
            if fields["schema"] != 1:
                raise BadArchiveError("its manifest is of a schema that this release does not know")
            made = datetime.fromisoformat(fields["created_at"])
            archive = cls(
                manifest.with_suffix(".tar.gz"),
                made.replace(tzinfo=made.tzinfo or UTC).timestamp(),
                int(fields["archive_bytes"]),
                str(fields["archive_sha256"]),
                {path: _described(about) for path, about in fields["files"].items()},
            )
        except (
            OSError,
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            ArithmeticError,
            RecursionError,
        ) as error:
            raise BadArchiveError(f"its manifest cannot be read ({type(error).__name__})") from None
        if not 0 < archive.created_at < 1e11:
            raise BadArchiveError("its date is impossible")
        for unsafe in (path for path in archive.files if not _stays_inside(path)):
            raise BadArchiveError(f"the path {unsafe!r} leaves its folder")
        return archive

    @property
    def unpacked_size(self) -> int:
        return sum(size for size, _, _ in self.files.values())

    def unpack(self, folder: Path) -> None:
        """Only what the manifest names is written, and only at its size."""
        awaited = dict(self.files)
        try:
            with self.path.open("rb") as packed:
                if os.fstat(packed.fileno()).st_size != self.size or _sha256(packed) != self.sha256:
                    raise BadArchiveError("its archive does not match its manifest")
                packed.seek(0)
                with tarfile.open(fileobj=packed, mode="r:gz") as archive:
                    for member in archive:
                        self._write(archive, member, awaited, folder)
        except (
            OSError,
            tarfile.TarError,
            EOFError,
            zlib.error,
            ValueError,
            OverflowError,
        ) as error:
            raise BadArchiveError(f"it cannot be unpacked ({error})") from None
        if awaited:
            raise BadArchiveError(f"it lacks {min(awaited)!r}")

    def _write(
        self,
        archive: tarfile.TarFile,
        member: tarfile.TarInfo,
        awaited: dict[str, tuple[int, str, int]],
        folder: Path,
    ) -> None:
        if not member.isreg() or member.issparse():
            raise BadArchiveError(f"{member.name!r} is a link, or no plain file")
        size, sha256, mode = awaited.pop(member.name, (None, "", 0))
        if member.size != size:
            raise BadArchiveError(f"its manifest has no {member.name!r} of that size")
        target = folder / member.name
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("x+b") as file:
            shutil.copyfileobj(cast(BinaryIO, archive.extractfile(member)), file)
            file.seek(0)
            if _sha256(file) != sha256:
                raise BadArchiveError(f"{member.name!r} is damaged")
        target.chmod(mode & 0o777 | 0o600)
        os.utime(target, (member.mtime, member.mtime))


def _described(about: Any) -> tuple[int, str, int]:
    if (size := int(about["size"])) < 0:
        raise ValueError
    return size, str(about["sha256"]), int(about["mode"])


def _stays_inside(path: str) -> bool:
    here = PureWindowsPath(path) if os.name == "nt" else PurePosixPath(path)
    return bool(path) and not here.anchor and ".." not in here.parts and "\0" not in path


def _sha256(file: Any) -> str:
    return hashlib.file_digest(file, "sha256").hexdigest()
