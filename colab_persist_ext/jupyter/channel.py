"""One kernel's websocket. It never sends anything twice: callers decide that after a break."""

import enum
import queue
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import websocket

from colab_persist_ext.errors import ColabPersistError
from colab_persist_ext.jupyter.messages import Message
from colab_persist_ext.jupyter.server import (
    Address,
    AttemptError,
    JupyterServer,
    NotFoundError,
    is_loopback,
)

_PING_SECONDS = 20
_HANDSHAKE_SECONDS = 70  # The server first waits up to a minute for a new kernel.


class Break(enum.Enum):
    """Why replies may be missing."""

    DROPPED = enum.auto()
    KERNEL_DIED = enum.auto()


Inbox = queue.SimpleQueue[Message | Break]


class KernelChannel:
    """Replies go to the inbox of their request, and all else to `on_stray`, on a reader thread."""

    def __init__(
        self,
        server: JupyterServer,
        path: str,
        on_stray: Callable[["KernelChannel", Message], None],
    ) -> None:
        self._server = server
        self._path = path
        self._on_stray = on_stray
        self._session = uuid.uuid4().hex  # Jupyter replays missed output only under the same id.
        self._kernel: str | None = None
        self._socket: websocket.WebSocket | None = None
        self._heard_at = 0.0
        self._inboxes: dict[str, Inbox] = {}
        self._connecting = threading.Lock()

    def connect(self) -> None:
        """Does nothing while the socket is sound. Starts the kernel if there is none."""
        with self._connecting:
            # By the wall clock, which goes on while a laptop sleeps and its sockets die.
            if self._socket and time.time() - self._heard_at < 2.5 * _PING_SECONDS:
                return
            self.close()
            try:
                socket = self._open()
            except NotFoundError:  # The server has restarted, and lost its kernels.
                self._kernel = None
                socket = self._open()
            self._socket, self._heard_at = socket, time.time()
            threading.Thread(target=self._read, args=(socket,), daemon=True).start()
            try:
                self._server.access.pause(0)
            except ColabPersistError:  # Access ended during the handshake.
                self.close()
                raise

    @contextmanager
    def request(self, message: Message) -> Iterator[Inbox]:
        """Send `message` on the socket that `connect` opened. A failure arrives as a `Break`."""
        inbox = self._inboxes[message.id] = Inbox()
        try:
            if not self.send(message):
                inbox.put(Break.DROPPED)
            yield inbox
        finally:
            del self._inboxes[message.id]

    def send(self, message: Message) -> bool:
        socket, frame = self._socket, message.encode(self._session)
        if socket is None:
            return False
        binary = isinstance(frame, bytes)
        try:
            socket.send(
                frame, websocket.ABNF.OPCODE_BINARY if binary else websocket.ABNF.OPCODE_TEXT
            )
        except BaseException as error:
            self._abandon(socket)  # Half a frame may have gone out.
            if not isinstance(error, OSError | websocket.WebSocketException):
                raise
            return False
        return True

    def close(self) -> None:
        if self._socket:
            self._abandon(self._socket)

    def _open(self) -> websocket.WebSocket:
        self._kernel = self._kernel or self._server.open_kernel(self._path)
        return self._server.persist(self._handshake)

    def _handshake(self, address: Address) -> websocket.WebSocket:
        base = "ws" + address.url.rstrip("/").removeprefix("http")
        try:
            socket = websocket.create_connection(
                f"{base}/api/kernels/{self._kernel}/channels?session_id={self._session}",
                header=dict(address.headers),
                timeout=_HANDSHAKE_SECONDS,
                redirect_limit=0,
                skip_utf8_validation=True,
                http_no_proxy=["*"] if is_loopback(base) else None,
            )
        except websocket.WebSocketBadStatusException as error:
            raise AttemptError(f"HTTP {error.status_code}", error.status_code) from None
        except (OSError, websocket.WebSocketException) as error:
            raise AttemptError(type(error).__name__) from None
        socket.settimeout(_PING_SECONDS)
        return socket

    def _read(self, socket: websocket.WebSocket) -> None:
        try:
            with suppress(OSError, ValueError, websocket.WebSocketException):
                for message in self._receive(socket):
                    if message.state in ("restarting", "dead"):
                        self._tell_all(Break.KERNEL_DIED)
                    elif "colab_msg_id" in message.metadata:  # Colab asks any client for these.
                        self._on_stray(self, message)
                    elif inbox := self._inboxes.get(message.parent_id or ""):
                        inbox.put(message)
                    else:
                        self._on_stray(self, message)
        finally:
            self._abandon(socket)
            socket.shutdown()

    def _receive(self, socket: websocket.WebSocket) -> Iterator[Message]:
        pinged = False
        while True:
            try:
                opcode, frame = socket.recv_data(control_frame=True)
            except websocket.WebSocketTimeoutException:
                if pinged:
                    return
                socket.ping()
                pinged = True
                continue
            pinged, self._heard_at = False, time.time()
            if opcode == websocket.ABNF.OPCODE_CLOSE:
                return
            if opcode in (websocket.ABNF.OPCODE_TEXT, websocket.ABNF.OPCODE_BINARY):
                yield Message.decode(frame, binary=opcode == websocket.ABNF.OPCODE_BINARY)

    def _abandon(self, socket: websocket.WebSocket) -> None:
        if self._socket is socket:
            self._socket = None
            self._tell_all(Break.DROPPED)
            with suppress(OSError):
                socket.abort()

    def _tell_all(self, cause: Break) -> None:
        for inbox in list(self._inboxes.values()):
            inbox.put(cause)
