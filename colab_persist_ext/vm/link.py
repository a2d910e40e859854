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
from typing import Any

from colab_persist_ext.errors import RuntimeUnreachableError
from colab_persist_ext.vm import wire
from colab_persist_ext.vm.layout import Layout, archive, write_atomically

Dispatch = Callable[[str, dict[str, Any]], object]


class Link:
    """A connection to the supervisor, which is started if it is not running."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._lock = threading.Lock()
        self._socket: socket.socket | None = None
        self._token = ""

    def call(self, method: str, /, **arguments: object) -> Any:
        with self._lock:
            try:
                reply = self._exchange(method, arguments)
            except OSError:
                self._start_supervisor()
                reply = self._exchange(method, arguments)
        return wire.unwrap(reply)

    def _exchange(self, method: str, arguments: dict[str, object]) -> Any:
        try:
            if self._socket is None:
                address = json.loads(self._layout.address.read_bytes())
                self._socket = socket.create_connection(("127.0.0.1", address["port"]))
                self._token = address["token"]
            self._socket.sendall(wire.dumps([self._token, method, arguments]).encode() + b"\n")
            with self._socket.makefile("rb") as replies:
                line = replies.readline()
            if not line.endswith(b"\n"):
                raise ConnectionResetError("the supervisor hung up")
            return json.loads(line)
        except BaseException:
            if self._socket is not None:  # A late reply must not answer the next call.
                self._socket.close()
                self._socket = None
            raise

    def _start_supervisor(self) -> None:
        log = self._layout.home / "supervisor.log"
        path = os.pathsep.join(filter(None, [str(archive()), os.environ.get("PYTHONPATH")]))
        with log.open("ab") as errors:
            # It returns once a supervisor listens, having left the kernel's family of processes.
            launcher = subprocess.run(
                [sys.executable, "-P", "-m", __package__ or ""],
                cwd=self._layout.content,
                env=os.environ | {"PYTHONPATH": path},
                stdin=subprocess.DEVNULL,
                stdout=errors,
                stderr=errors,
                start_new_session=True,
            )
        if launcher.returncode:
            raise RuntimeUnreachableError(
                "The runtime's supervisor did not start. Try again, or release the runtime with "
                f"%colab_stop --discard.\n{log.read_text(errors='replace')[-2000:]}"
            )


class LinkServer(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, layout: Layout, dispatch: Dispatch) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.dispatch = dispatch
        self.token = os.urandom(24).hex()
        address = {"port": self.server_address[1], "token": self.token, "pid": os.getpid()}
        write_atomically(layout.address, json.dumps(address))


class _Handler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True
    server: LinkServer

    def handle(self) -> None:
        for line in self.rfile:
            token, method, arguments = json.loads(line)
            if not hmac.compare_digest(token, self.server.token):
                return
            try:
                reply = wire.dumps({"result": self.server.dispatch(method, arguments)})
            except Exception as error:
                reply = wire.dumps({"error": wire.encode_error(error)})
            self.wfile.write(reply.encode() + b"\n")
