"""Calls from the kernels to the supervisor: lines of JSON on a loopback socket."""

import hmac
import json
import os
import socket
import socketserver
import subprocess
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from colab_persist_ext.advice import remedy
from colab_persist_ext.base.drafts import write_atomically
from colab_persist_ext.base.logs import logged
from colab_persist_ext.errors import RuntimeUnreachableError
from colab_persist_ext.protocol import wire
from colab_persist_ext.protocol.layout import Layout, archive
from colab_persist_ext.protocol.wire import Request

R = TypeVar("R")
Dispatch = Callable[[str, dict[str, Any]], object]
_ATTEMPTS = 3


class Link:
    """A connection to the supervisor, which is started if it is not running."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._log = layout.crash_log
        self._lock = threading.Lock()
        self._socket: socket.socket | None = None
        self._token = ""

    def call(self, request: Request[R]) -> R:
        with self._lock:
            for attempt in range(_ATTEMPTS):
                if attempt:
                    self._start_supervisor()
                with logged(OSError):
                    return request.read(self._exchange(request))
        raise RuntimeUnreachableError(
            "The runtime's supervisor does not run. Try again.",
            remedy("As a last resort, {} gives up what is not saved.", "stop", discard=True),
            f"\n{self._log.read_text(errors='replace')[-2000:]}",
        )

    def close(self) -> None:
        if self._socket is not None:
            self._socket.close()
            self._socket = None

    def _exchange(self, request: Request[Any]) -> Any:
        try:
            if self._socket is None:
                address = json.loads(self._layout.address.read_bytes())
                self._socket = socket.create_connection(("127.0.0.1", address["port"]))
                self._token = address["token"]
            self._socket.sendall(
                wire.dumps([self._token, request.wire_name, request]).encode() + b"\n"
            )
            with self._socket.makefile("rb") as replies:
                line = replies.readline()
            if not line.endswith(b"\n"):
                raise ConnectionResetError("the supervisor hung up")
            return json.loads(line)
        except BaseException:
            self.close()  # A late reply must not answer the next call.
            raise

    def _start_supervisor(self) -> None:
        path = os.pathsep.join(filter(None, [str(archive()), os.environ.get("PYTHONPATH")]))
        # The guardian may have started one meanwhile, so a Python that a cell broke is no failure.
        with logged(OSError), self._log.open("ab") as errors:
            # It returns once the socket is open, having left the kernel's family of processes.
            subprocess.run(
                [sys.executable, "-P", "-m", __package__ or ""],
                cwd=self._layout.content,
                env=os.environ | {"PYTHONPATH": path},
                stdin=subprocess.DEVNULL,
                stdout=errors,
                stderr=errors,
                start_new_session=True,
            )


class LinkServer(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 64
    dispatch: Dispatch

    def __init__(self, layout: Layout) -> None:
        """From now on callers can connect, and wait for a process to `serve` them."""
        super().__init__(("127.0.0.1", 0), _Handler)
        self.token = os.urandom(24).hex()
        self._file = layout.address
        self._publish()

    def serve(self, dispatch: Dispatch) -> None:
        self.dispatch = dispatch
        self._publish(pid=os.getpid())
        self.serve_forever(poll_interval=3600)

    def _publish(self, **more: int) -> None:
        address = {"port": self.server_address[1], "token": self.token, **more}
        write_atomically(self._file, json.dumps(address))


class _Handler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True
    server: LinkServer

    def handle(self) -> None:
        for line in self.rfile:
            token, method, arguments = json.loads(line)
            if not hmac.compare_digest(token, self.server.token):
                return
            reply = wire.reply_to(partial(self.server.dispatch, method, arguments))
            self.wfile.write(json.dumps(reply).encode() + b"\n")
