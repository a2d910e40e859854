"""Google's own client keeps the stand-in honest."""

import io
import json
import os

import pytest
from google.oauth2.credentials import Credentials
from google_auth_httplib2 import AuthorizedHttp
from googleapiclient.discovery import build_from_document
from googleapiclient.discovery_cache import get_static_doc
from googleapiclient.http import MediaIoBaseDownload, MediaIoBaseUpload, build_http

CHUNK = 256 * 1024


@pytest.mark.parametrize("resumable", [False, True])
def test_it_uploads_lists_and_downloads(drive_api, resumable):
    description = json.loads(get_static_doc("drive", "v3"))
    description["rootUrl"] = description["mtlsRootUrl"] = f"{drive_api.url}/"
    http = AuthorizedHttp(Credentials(drive_api.token), build_http())
    files = build_from_document(description, http=http).files()
    contents = {name: os.urandom(2 * CHUNK + 5) for name in ("a", "b", "c")}
    for name, content in contents.items():
        media = MediaIoBaseUpload(io.BytesIO(content), "application/x-tar", CHUNK, resumable)
        files.create(body={"name": name}, media_body=media).execute()

    drive_api.faults.page_size, drive_api.faults.empty_pages = 2, True
    request, downloaded = files.list(q="'root' in parents and trashed = false"), {}
    while request:
        page = request.execute()
        for file in page["files"]:
            download = MediaIoBaseDownload(
                target := io.BytesIO(), files.get_media(fileId=file["id"]), CHUNK
            )
            while not download.next_chunk()[1]:
                pass
            downloaded[file["name"]] = target.getvalue()
        request = files.list_next(request, page)
    http.close()
    assert downloaded == contents
