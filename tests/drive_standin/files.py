"""What the stand-in holds: files that are addressed by id, and whose names may repeat."""

import hashlib
import re
import secrets
from dataclasses import dataclass, field
from datetime import UTC, datetime

from tests.drive_standin.protocol import ApiError

FOLDER = "application/vnd.google-apps.folder"
_STRING = r"'((?:[^'\\]|\\.)*)'"
_TERM = re.compile(
    rf"\s*(?:{_STRING}\s+in\s+parents|(name|mimeType)\s*(!?=)\s*{_STRING}"
    r"|trashed\s*=\s*(true|false))\s*(?:and\b|\Z)"
)


@dataclass
class File:
    id: str
    name: str
    parent: str
    mime_type: str
    content: bytes = field(repr=False)
    hidden_for: int = 0
    trashed: bool = False
    created: datetime = field(default_factory=lambda: datetime.now(UTC))

    def __post_init__(self):
        self.md5 = hashlib.md5(self.content).hexdigest()
        self.sha256 = hashlib.sha256(self.content).hexdigest()


class Files:
    def __init__(self, faults):
        self._faults = faults
        self._unused_ids = set()
        self.by_id = {}

    @property
    def usage(self):
        return sum(len(file.content) for file in self.by_id.values())

    def generate_id(self):
        self._unused_ids.add(file_id := secrets.token_urlsafe(24))
        return file_id

    def get(self, file_id):
        if file_id not in self.by_id:
            raise ApiError(404, "notFound", f"File not found: {file_id}.")
        return self.by_id[file_id]

    def check_new(self, metadata, size):
        if "id" in metadata and metadata["id"] not in self._unused_ids:
            if metadata["id"] in self.by_id:
                raise ApiError(409, "fileIdInUse", "A file already exists with the provided ID.")
            raise ApiError(400, "fileIdNotUsable", "The provided file ID is not usable.")
        if (parent := metadata.get("parents", ["root"])[0]) != "root":
            self.get(parent)
        quota = self._faults.quota_bytes
        if size and quota is not None and self.usage + size > quota:
            raise ApiError(403, "storageQuotaExceeded", "The user's storage quota is exceeded.")

    def add(self, metadata, content=b""):
        self.check_new(metadata, len(content))
        file = File(
            metadata.get("id") or self.generate_id(),
            metadata.get("name", "Untitled"),
            metadata.get("parents", ["root"])[0],
            metadata.get("mimeType", "application/octet-stream"),
            content,
            hidden_for=self._faults.list_lag,
        )
        self._unused_ids.remove(file.id)
        self.by_id[file.id] = file
        return file

    def delete(self, file_id):
        del self.by_id[self.get(file_id).id]
        for child in [file for file in self.by_id.values() if file.parent == file_id]:
            self.delete(child.id)

    def is_trashed(self, file):
        return file.trashed or (file.parent != "root" and self.is_trashed(self.get(file.parent)))

    def search(self, query):
        """In the order of their random ids, since Drive promises no order."""
        found = sorted(self.by_id.values(), key=lambda file: file.id)
        position = 0
        while position < len(query):
            if not (term := _TERM.match(query, position)):
                raise ApiError(400, "invalid", f"Invalid Value: {query[position:]}")
            found = [file for file in found if self._satisfies(file, *term.groups())]
            position = term.end()
        listed = [file for file in found if not file.hidden_for]
        for file in found:
            file.hidden_for = max(file.hidden_for - 1, 0)
        return listed

    def at(self, path):
        """Every file at a path such as `colab-persist-api/datasets`, twins included."""
        parents, found = {"root"}, []
        for name in path.split("/"):
            found = [f for f in list(self.by_id.values()) if f.name == name and f.parent in parents]
            parents = {file.id for file in found}
        return found

    def describe(self, file):
        created = file.created.isoformat(timespec="milliseconds").replace("+00:00", "Z")
        resource = {
            "kind": "drive#file",
            "id": file.id,
            "name": file.name,
            "mimeType": file.mime_type,
            "parents": [file.parent],
            "trashed": self.is_trashed(file),
            "createdTime": created,
            "modifiedTime": created,
        }
        if file.mime_type != FOLDER:
            resource |= {"size": str(len(file.content)), "md5Checksum": file.md5}
            if not self._faults.omit_sha256:
                resource["sha256Checksum"] = file.sha256
        return resource

    def _satisfies(self, file, parent, key, operator, value, trashed):
        if parent is not None:
            return file.parent == _unescape(parent)
        if trashed is not None:
            return self.is_trashed(file) == (trashed == "true")
        actual = file.name if key == "name" else file.mime_type
        return (actual == _unescape(value)) == (operator == "=")


def _unescape(text):
    return re.sub(r"\\(.)", r"\1", text)
