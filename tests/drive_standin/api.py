"""Drive's methods. Each takes the request, the mishap that is due, and the parts of the path."""

import json
import re
import secrets
from dataclasses import dataclass, field

from tests.drive_standin.protocol import ApiError, Reply, json_reply

ROUTES = [
    ("GET", r"/drive/v3/about", "about"),
    ("GET", r"/drive/v3/files/generateIds", "generate_ids"),
    ("GET", r"/drive/v3/files", "list"),
    ("POST", r"/drive/v3/files", "create"),
    ("GET", r"/drive/v3/files/([\w-]+)\?media", "download"),
    ("GET", r"/drive/v3/files/([\w-]+)", "get"),
    ("PATCH", r"/drive/v3/files/([\w-]+)", "update"),
    ("DELETE", r"/drive/v3/files/([\w-]+)", "delete"),
    ("POST", r"/upload/drive/v3/files\?multipart", "upload_whole"),
    ("POST", r"/upload/drive/v3/files\?resumable", "start_upload"),
    ("PUT", r"/upload/drive/v3/files\?resumable", "upload_chunk"),
]
CHUNK_MULTIPLE = 256 * 1024
_DEFAULT_FIELDS = "kind,id,name,mimeType"


def route(request):
    """The name of the request's method, and the parts of its path."""
    variant = "media" if request.query.get("alt") == "media" else request.query.get("uploadType")
    target = f"{request.path}?{variant}" if variant else request.path
    for method, pattern, operation in ROUTES:
        if method == request.method and (match := re.fullmatch(pattern, target)):
            return operation, match.groups()
    raise ApiError(404, "notFound", f"No method for {request.method} {target}")


@dataclass
class _Upload:
    metadata: dict
    fields: str
    received: bytearray = field(default_factory=bytearray)
    result: Reply | None = None


class Api:
    def __init__(self, url, files, faults):
        self._url = url
        self._files = files
        self._faults = faults
        self._pages = {}
        self.uploads = {}

    def about(self, request, mishap):
        if "fields" not in request.query:
            raise ApiError(400, "required", "The 'fields' parameter is required for this method.")
        quota = {"usage": str(self._files.usage)}
        if self._faults.quota_bytes is not None:
            quota["limit"] = str(self._faults.quota_bytes)
        about = {"user": {"emailAddress": "user@example.com"}, "storageQuota": quota}
        return json_reply(about, request.query["fields"])

    def generate_ids(self, request, mishap):
        count = int(request.query.get("count", 10))
        return json_reply({"ids": [self._files.generate_id() for _ in range(count)]})

    def list(self, request, mishap):
        token = request.query.get("pageToken")
        if token and token not in self._pages:
            raise ApiError(400, "invalid", "Invalid Value: pageToken")
        if token:
            number, rest = self._pages[token]
        else:
            found = self._files.search(request.query.get("q", ""))
            number, rest = 0, [self._files.describe(file) for file in found]
        size = min(int(request.query.get("pageSize", 100)), self._faults.page_size)
        if self._faults.empty_pages and number % 2 == 0:
            size = 0
        page = {"files": rest[:size]}
        if rest[size:]:
            page["nextPageToken"] = secrets.token_urlsafe()
            self._pages[page["nextPageToken"]] = number + 1, rest[size:]
        return json_reply(
            page, request.query.get("fields", f"nextPageToken,files({_DEFAULT_FIELDS})")
        )

    def create(self, request, mishap):
        return self._describe(self._files.add(json.loads(request.body)), request)

    def get(self, request, mishap, file_id):
        return self._describe(self._files.get(file_id), request)

    def update(self, request, mishap, file_id):
        file = self._files.get(file_id)
        file.trashed = json.loads(request.body).get("trashed", file.trashed)
        return self._describe(file, request)

    def delete(self, request, mishap, file_id):
        self._files.delete(file_id)
        return Reply(204)

    def download(self, request, mishap, file_id):
        content = self._files.get(file_id).content
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))
        if not wanted or mishap == "ignored_range":
            return Reply(200, content)
        first = int(wanted[1])
        part = content[first : int(wanted[2]) + 1 if wanted[2] else None]
        if not part:
            raise ApiError(416, "requestedRangeNotSatisfiable", "Request range not satisfiable")
        extent = f"bytes {first}-{first + len(part) - 1}/{len(content)}"
        return Reply(206, part, {"Content-Range": extent})

    def upload_whole(self, request, mishap):
        boundary = re.escape(request.headers.get_boundary().encode())
        # Google's own client ends lines with a bare LF, so learn the style from the first line.
        newline = re.search(rb"--" + boundary + rb"(\r?\n)", request.body)[1]
        parts = re.split(rb"(?:\A|" + newline + rb")--" + boundary, request.body)[1:3]
        metadata, content = (part.split(newline * 2, 1)[1] for part in parts)
        if len(content) > 5 * 1024**2:
            raise ApiError(413, "uploadTooLarge", "Use a resumable upload.")
        file = self._files.add(json.loads(metadata), _as_stored(content, mishap))
        return self._describe(file, request)

    def start_upload(self, request, mishap):
        metadata = json.loads(request.body)
        self._files.check_new(metadata, int(request.headers.get("X-Upload-Content-Length", 0)))
        upload_id = secrets.token_urlsafe(32)
        self.uploads[upload_id] = _Upload(metadata, request.query.get("fields", _DEFAULT_FIELDS))
        session = f"{self._url}{request.path}?uploadType=resumable&upload_id={upload_id}"
        return Reply(headers={"Location": session})

    def upload_chunk(self, request, mishap):
        upload_id = request.query.get("upload_id")
        if mishap == "expired_upload" and upload_id in self.uploads:
            self.uploads[upload_id] = None
        if not (upload := self.uploads.get(upload_id)):
            raise ApiError(404, "notFound", f"No upload session {upload_id}")
        if upload.result:
            return upload.result
        total = _accept_chunk(upload.received, request, mishap)
        if len(upload.received) != total:
            stored = {"Range": f"bytes=0-{len(upload.received) - 1}"} if upload.received else {}
            return Reply(308, headers=stored)
        file = self._files.add(upload.metadata, _as_stored(bytes(upload.received), mishap))
        upload.received.clear()
        upload.result = json_reply(self._files.describe(file), upload.fields)
        return upload.result

    def _describe(self, file, request):
        return json_reply(self._files.describe(file), request.query.get("fields", _DEFAULT_FIELDS))


def _accept_chunk(received, request, mishap):
    """Returns the upload's total size, if the client has said it."""
    pattern = r"bytes (?:\*|(\d+)-(\d+))/(\d+|\*)"
    if not (extent := re.fullmatch(pattern, request.headers.get("Content-Range", ""))):
        raise ApiError(400, "badContent", "Failed to parse Content-Range header.")
    first, last, total = (int(part) if part and part != "*" else None for part in extent.groups())
    if first is not None:
        chunk = request.body
        if first > len(received) or len(chunk) != last - first + 1:
            raise ApiError(400, "badContent", "The chunk does not match its Content-Range.")
        if last + 1 != total and len(chunk) % CHUNK_MULTIPLE:
            raise ApiError(400, "badContent", "A chunk must be a multiple of 256 KiB.")
        if mishap == "short_write":
            chunk = chunk[: len(chunk) // 2 // CHUNK_MULTIPLE * CHUNK_MULTIPLE]
        received += chunk[len(received) - first :]
    return total


def _as_stored(content, mishap):
    return content[:-1] + bytes([content[-1] ^ 1]) if mishap == "corruption" else content
