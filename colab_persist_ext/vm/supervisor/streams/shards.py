"""Reads a bucket's dataset shards, and nothing else in it, for cells, which have no keys."""

import hmac
import json
import os
import re
import socketserver
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path

from colab_persist_ext.base.drafts import write_atomically
from colab_persist_ext.checkpoints.backends.store import MissingObjectError, StoreAwayError
from colab_persist_ext.datasets.bucket import KEY, RANGE_BYTES
from colab_persist_ext.errors import StoreError
from colab_persist_ext.protocol.wire import StoreOfflineError
from colab_persist_ext.stores.base import Storage


class ShardServer(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, address_file: Path, storage: Storage) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self._storage, self._token = storage, os.urandom(24).hex()
        address = {"port": self.server_address[1], "token": self._token}
        write_atomically(address_file, json.dumps(address))

    def answer(self, path: str, token: str) -> tuple[HTTPStatus, bytes]:
        asked = re.fullmatch(rf"/({KEY})/(\d+)", path)
        if not (asked and hmac.compare_digest(token.encode(), self._token.encode())):
            return HTTPStatus.FORBIDDEN, b"The supervisor refused the request."
        try:
            return HTTPStatus.OK, self._storage.store.read(asked[1], int(asked[2]), RANGE_BYTES)
        except MissingObjectError:
            return HTTPStatus.NOT_FOUND, b""
        except StoreError as error:
            may_pass = isinstance(error, StoreOfflineError | StoreAwayError)
            status = HTTPStatus.SERVICE_UNAVAILABLE if may_pass else HTTPStatus.BAD_GATEWAY
            return status, str(error).encode()


class _Handler(BaseHTTPRequestHandler):
    server: ShardServer

    def do_GET(self) -> None:
        status, body = self.server.answer(self.path, self.headers.get("Authorization", ""))
        self.send_response_only(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
