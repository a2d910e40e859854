"""The names of a project's objects, and what one listing of them tells."""

import os
import re
import time
from dataclasses import dataclass
from typing import NamedTuple

from colab_persist_ext.errors import NewerFormatError

FORMAT = 1
PACK_NAME = re.compile(r"[0-9a-f]{16}-[0-9]{1,12}")
_MANIFEST_FILE = re.compile(r"([0-9]{8,18})-([0-9a-f]{8})-([0-9a-f]{16})\.v1\.json")
_ANY_VERSION = re.compile(r"\.v([0-9]{1,9})\.json$")


class DamageError(Exception):
    """Stored bytes are not what was written. The text completes the line `id: …`."""


class ManifestName(NamedTuple):
    """The parts of a manifest's file name. They sort from the oldest checkpoint to the newest."""

    sequence: int
    writer: str
    snapshot: str

    def key(self, project: str) -> str:
        file = f"{self.sequence:08d}-{self.writer}-{self.snapshot}.v{FORMAT}.json"
        return f"{project}/manifests/{self.sequence // 1000}/{file}"


def new_writer() -> str:
    return os.urandom(4).hex()


def new_pack_name() -> str:
    """A name that was never used, so that no delete still on its way can hit the new pack."""
    return f"{os.urandom(8).hex()}-{int(time.time())}"


def pack_created_at(pack: str) -> int:
    return int(pack.partition("-")[2])


def pack_key(project: str, pack: str) -> str:
    return f"{project}/packs/{pack[0]}/{pack}.pack"


def refuse_newer_format(project: str, version: int) -> None:
    if version > FORMAT:
        raise NewerFormatError(
            f"Project {project} has checkpoints in format {version}, and this release reads "
            f"format {FORMAT}. Upgrade with `pip install --upgrade colab-persist-ext`."
        )


@dataclass(frozen=True)
class Inventory:
    """The sizes of a project's objects. Manifests are in order, newest first."""

    manifests: dict[ManifestName, int]
    packs: dict[str, int]

    @classmethod
    def from_listing(cls, project: str, sizes: dict[str, int]) -> "Inventory":
        """Sort a listing into manifests and packs, and skip other files, such as `desktop.ini`."""
        manifests, packs = {}, {}
        for key, size in sizes.items():
            file = key.rpartition("/")[2]
            pack = file.removesuffix(".pack")
            if PACK_NAME.fullmatch(pack) and key == pack_key(project, pack):
                packs[pack] = size
            elif match := _MANIFEST_FILE.fullmatch(file):
                name = ManifestName(int(match[1]), match[2], match[3])
                if key == name.key(project):
                    manifests[name] = size
            elif match := _ANY_VERSION.search(file):
                refuse_newer_format(project, int(match[1]))
        return cls(dict(sorted(manifests.items(), reverse=True)), packs)

    @property
    def next_sequence(self) -> int:
        return 1 + max((name.sequence for name in self.manifests), default=0)

    def intact(self, packs: dict[str, int]) -> dict[str, int]:
        """Those of `packs` that the store holds at their full size."""
        return {pack: size for pack, size in packs.items() if self.packs.get(pack) == size}

    def require(self, packs: dict[str, int]) -> None:
        for pack, size in packs.items():
            if pack not in self.packs:
                raise DamageError(f"pack {pack} is missing")
            if self.packs[pack] != size:
                raise DamageError(f"pack {pack} has {self.packs[pack]:,} of {size:,} bytes")
