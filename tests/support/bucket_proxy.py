"""A loopback proxy in front of the real bucket server, where faults strike."""

import http.client
import threading
from contextlib import closing
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


@dataclass
class Request:
    method: str
    path: str
    headers: dict
    body: bytes


@dataclass
class Reply:
    status: int
    headers: dict
    body: bytes = b""


def refusal(status, code, message=""):
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()
    return Reply(status, {"Content-Type": "application/xml"}, body)


FULL = refusal(507, "XMinioStorageFull")
THROTTLED = refusal(503, "SlowDown")


class BucketProxy(ThreadingHTTPServer):
    """`meddle` turns a request into a reply, or into `None` to hang up. `bucket` leads here."""

    request_queue_size = 64

    def __init__(self, bucket):
        super().__init__(("127.0.0.1", 0), _Handler)
        self._server = urlsplit(bucket.keys.endpoint).netloc
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.bucket = bucket.having(endpoint=self.url)
        self.meddle, self.requests = self.forward, []

    def forward(self, request):
        with closing(http.client.HTTPConnection(self._server)) as connection:
            connection.request(request.method, request.path, request.body, request.headers)
            reply = connection.getresponse()
            headers = {k: v for k, v in reply.getheaders() if k != "Transfer-Encoding"}
            return Reply(reply.status, headers, reply.read())

    def lose_reply(self, request):
        self.forward(request)

    def strike(self, fault, method=None):
        """From now on the first try of each request meets `fault`, and the second gets through."""
        struck = set()

        def meddle(request):
            identity = request.method, request.path, request.headers.get("range")
            if method not in (None, request.method) or identity in struck:
                return self.forward(request)
            struck.add(identity)
            return fault(request)

        self.meddle = meddle

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def _answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, dict(self.headers), body)
        self.server.requests.append((request.method, request.path))
        if reply := self.server.meddle(request):
            self.send_response_only(reply.status)
            for name, value in ({"Content-Length": len(reply.body)} | reply.headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else reply.body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _answer  # noqa: N815
