"""The stand-in's HTTP server, and the handle that tests hold."""

import secrets
import sys
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from colab_persist_ext.checkpoints.backends.drive_api import DriveAccess
from tests.drive_standin.api import Api, route
from tests.drive_standin.faults import Faults
from tests.drive_standin.files import Files
from tests.drive_standin.protocol import ApiError, Request

_PACE_BYTES = 64 * 1024


class DriveStandIn:
    """One user's Drive at `url`.

    Assign `accepts_token` to take the tokens of another issuer. `calls` counts requests by
    operation.
    """

    def __init__(self):
        self.token = secrets.token_urlsafe()
        self.accepts_token = lambda token: token == self.token
        self.faults = Faults()
        self.files = Files(self.faults)
        self.calls = Counter()
        self.bytes_received = 0
        self.bytes_downloaded = 0
        self._mutex = threading.Lock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.drive = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.api = Api(self.url, self.files, self.faults)

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()

    def access(self):
        return DriveAccess(self.url, self.token, time.time() + 3600, self.faults.quota_project)

    def answer(self, request):
        """The reply, and the mishap that befalls it."""
        mishap = None
        with self._mutex:
            try:
                operation, arguments = route(request)
                self.calls[operation] += 1
                self.bytes_received += len(request.body)
                # A session's address is its own credential, but a token sent to it must be good.
                if operation != "upload_chunk" or "Authorization" in request.headers:
                    self._authorize(request)
                mishap = self.faults.draw(operation)
                reply = getattr(self.api, operation)(request, mishap, *arguments)
                self.bytes_downloaded += len(reply.body) if operation == "download" else 0
            except ApiError as error:
                reply = error.reply
        return reply, mishap

    def _authorize(self, request):
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme != "Bearer" or not self.accepts_token(token):
            raise ApiError(401, "authError", "Invalid Credentials")
        enabled = self.faults.quota_project
        if enabled and request.headers.get("x-goog-user-project") != enabled:
            raise ApiError(
                403, "accessNotConfigured", "Google Drive API has not been used in this project."
            )


class _Server(ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def _serve(self):
        address = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        query = dict(parse_qsl(address.query))
        request = Request(self.command, address.path, query, self.headers, body)
        reply, mishap = self.server.drive.answer(request)
        if mishap in ("lost_reply", "cut_reply"):
            self.close_connection = True
        if mishap == "lost_reply":
            return
        self.send_response(reply.status)
        for name, value in {**reply.headers, "Content-Length": len(reply.body)}.items():
            self.send_header(name, value)
        self.end_headers()
        content = reply.body[: len(reply.body) // 2] if mishap == "cut_reply" else reply.body
        if query.get("alt") == "media":
            self._send_download(content)
        else:
            self.wfile.write(content)

    def _send_download(self, content):
        drive = self.server.drive
        began = time.monotonic()
        for offset in range(0, len(content), _PACE_BYTES):
            block = content[offset : offset + _PACE_BYTES]
            if rate := drive.faults.download_bytes_per_second:
                time.sleep(max(began + (offset + len(block)) / rate - time.monotonic(), 0))
            self.wfile.write(block)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _serve  # noqa: N815
