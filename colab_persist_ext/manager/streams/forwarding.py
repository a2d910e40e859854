"""Serves a runtime's port on loopback, to this computer's programs and to no other web page.

Each connection carries one request, or one websocket, so every request is checked.
"""

import html
import http.client
import io
import json
import secrets
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from http import HTTPStatus
from urllib.parse import quote, urlsplit

from colab_persist_ext.advice import Advice
from colab_persist_ext.base.logs import logged
from colab_persist_ext.errors import ColabPersistError
from colab_persist_ext.manager.results import Forward
from colab_persist_ext.manager.streams.bridge import Stream

_HOST = "127.0.0.1"
_HEAD_BYTES = 64 << 10
_HEAD_SECONDS = 30
_END_OF_HEAD = b"\r\n\r\n"


class PortServer(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, runtime: str, port: int, connect: Callable[[], Stream]) -> None:
        super().__init__((_HOST, 0), _Visit)
        self.connect = connect
        self.entrance = f"/{secrets.token_hex(12)}"
        own_port = self.server_address[1]
        self.hosts = (f"{_HOST}:{own_port}", f"localhost:{own_port}")
        url = f"http://{self.hosts[0]}"
        self.forward = Forward(runtime, port, f"{url}/", f"{url}{self.entrance}/")
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def stop(self) -> None:
        self.shutdown()
        self.server_close()


class _Visit(socketserver.BaseRequestHandler):
    server: PortServer
    request: socket.socket

    def handle(self) -> None:
        with logged(OSError, ValueError, http.client.HTTPException):
            self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.request.settimeout(_HEAD_SECONDS)
            head, rest = _split_head(self._incoming())
            self.request.settimeout(None)
            line, _, fields = head.partition(b"\r\n")
            _, target, _ = line.decode().split()
            headers = http.client.parse_headers(io.BytesIO(fields))
            if headers["Host"] not in self.server.hosts:
                self._refuse(HTTPStatus.FORBIDDEN, f"Use {self.server.forward.url}")
            elif target.startswith(f"{self.server.entrance}/"):
                self._let_in(target.removeprefix(self.server.entrance))
            elif self._is_from_another_page(headers):
                text = "Other web pages cannot use this. Paste the address into the browser."
                self._refuse(HTTPStatus.FORBIDDEN, text)
            else:
                self._relay(_for_one_use(head) + rest)

    def _is_from_another_page(self, headers: http.client.HTTPMessage) -> bool:
        if (site := headers["Sec-Fetch-Site"]) in ("same-origin", "none"):
            return False
        page = headers["Origin"] or headers["Referer"]
        return bool(site or (page and urlsplit(page).netloc not in self.server.hosts))

    def _let_in(self, path: str) -> None:
        """Answer a request for the secret entrance with a page of ours, whose own requests pass."""
        inside = json.dumps("/" + quote(path.lstrip("/"), safe="/?&=%+:,"))
        self._respond(HTTPStatus.OK, f"<script>location.replace({inside} + location.hash)</script>")

    def _relay(self, request: bytes) -> None:
        try:
            with self.server.connect() as stream:
                stream.write(request)
                threading.Thread(target=self._send_rest, args=(stream,), daemon=True).start()
                pieces = (data for data, _ in stream)
                head, rest = _split_head(pieces)
                self.request.sendall(_for_one_use(head) + rest)
                with logged(ColabPersistError):
                    for data in pieces:
                        self.request.sendall(data)
        except ColabPersistError as error:
            self._refuse(HTTPStatus.SERVICE_UNAVAILABLE, Advice(error).cause)
        except ValueError:
            text = f"No web server answers on port {self.server.forward.port} of the runtime."
            self._refuse(HTTPStatus.BAD_GATEWAY, text)

    def _send_rest(self, stream: Stream) -> None:
        with stream, logged(OSError):
            for data in self._incoming():
                stream.write(data)

    def _incoming(self) -> Iterator[bytes]:
        return iter(lambda: self.request.recv(256 << 10), b"")

    def _refuse(self, status: HTTPStatus, text: str) -> None:
        self._respond(status, f'<p style="font-family: sans-serif">{html.escape(text)}</p>')

    def _respond(self, status: HTTPStatus, page: str) -> None:
        body = page.encode(errors="replace")
        head = (
            f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: text/html; charset=utf-8\r\n"
            f"Content-Length: {len(body)}\r\nCache-Control: no-store\r\n"
            "Referrer-Policy: no-referrer"
        )
        self.request.sendall(_for_one_use(head.encode()) + body)


def _split_head(pieces: Iterator[bytes]) -> tuple[bytes, bytes]:
    """A message's first line and headers, and what came after them."""
    gathered = b""
    while _END_OF_HEAD not in gathered:
        if len(gathered) > _HEAD_BYTES or not (piece := next(pieces, b"")):
            raise ValueError("it is not HTTP")
        gathered += piece
    head, _, rest = gathered.partition(_END_OF_HEAD)
    return head, rest


def _for_one_use(head: bytes) -> bytes:
    lines = head.split(b"\r\n")
    said = [line for line in lines if line.lower().startswith(b"connection:")]
    if not any(b"upgrade" in line.lower() for line in said):
        lines = [*(line for line in lines if line not in said), b"Connection: close"]
    return b"\r\n".join(lines) + _END_OF_HEAD
