"""One kernel's websocket. It never sends anything twice: callers decide that after a break."""

import enum
import functools
import logging
import os
import queue
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import copy_context
from socket import SHUT_RDWR
from typing import Any, TypeVar, cast

import websocket

from colab_persist_ext.advice import remedy
from colab_persist_ext.base.addresses import is_loopback
from colab_persist_ext.base.locks import Lock, Rank
from colab_persist_ext.base.logs import logged, timed
from colab_persist_ext.base.waits import Wait
from colab_persist_ext.errors import ColabPersistError, KernelStartError
from colab_persist_ext.jupyter.messages import Message
from colab_persist_ext.jupyter.server import (
    Address,
    AttemptError,
    JupyterServer,
    NoSuchResourceError,
)

T = TypeVar("T")
_PING_SECONDS = 20
_TRUSTED_SECONDS = 2  # A socket that has been quiet for longer may have died unnoticed.
_ECHO_SECONDS = 5  # How long such a socket has to show that it lives.
_START_SECONDS = 2
_CONTROL_FRAME_BYTES = 125
_HANDSHAKE_SECONDS = 70  # The server first waits up to a minute for a new kernel.
_log = logging.getLogger(__name__)


class Break(enum.Enum):
    """Why replies may be missing."""

    DROPPED = enum.auto()
    KERNEL_DIED = enum.auto()


Inbox = queue.SimpleQueue[Message | Break]


class _Frame(websocket.ABNF):
    """The library masks in Python, which takes longer than all else in an upload."""

    def format(self) -> bytes:
        try:
            from tornado.speedups import websocket_mask
        except ImportError:
            return super().format()
        data, key = cast(bytes, self.data), os.urandom(4)
        plain = websocket.ABNF(fin=1, opcode=self.opcode, mask_value=0, data=data).format()
        head = bytearray(plain[: len(plain) - len(data)])
        head[1] |= 0x80  # The bit that says that a key and masked data follow.
        return b"".join((head, key, websocket_mask(key, data)))


class _WatchedLine:
    """A TCP socket that notes when data last moved, which tells a long message from no answer."""

    def __init__(self, line: Any) -> None:
        self._line, self.moved_at = line, 0.0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._line, name)

    def recv(self, size: int) -> bytes:
        return self._note(self._line.recv(size))

    def send(self, data: bytes) -> int:
        return int(self._line.send(self._note(data)))

    def _note(self, data: bytes) -> bytes:
        if len(data) > _CONTROL_FRAME_BYTES:
            self.moved_at = time.monotonic()
        return data


class _Socket(websocket.WebSocket):
    """Its reader's thread sets `heard_at` and `has_pongs`."""

    line: _WatchedLine
    heard_at = 0.0  # By the wall clock, which goes on while a laptop sleeps and its sockets die.
    has_pongs = False  # Colab's proxy may answer no ping, so none is waited for until one has been.
    is_kept_ready = False

    @property
    def is_trusted(self) -> bool:
        return 0 <= time.time() - self.heard_at < _TRUSTED_SECONDS


class KernelChannel:
    """Replies go to the inbox of their request, and all else to `on_stray`, on a reader thread.

    `_connecting` is held to open a socket. Any thread may abandon one, which tells every inbox.
    """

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
        self._socket: _Socket | None = None
        self._opening: _Socket | None = None
        self._heard = threading.Event()
        self.is_retired = False
        self._inboxes: dict[str, Inbox] = {}
        self._connecting = Lock(Rank.CHANNEL, purpose="a connection to the kernel")

    @property
    def moved_at(self) -> float:
        """When a message last made headway in either direction, on `time.monotonic`."""
        return socket.line.moved_at if (socket := self._socket) else 0

    @property
    def is_open(self) -> bool:
        return self._socket is not None

    @property
    def has_pongs(self) -> bool:
        return bool((socket := self._socket) and socket.has_pongs)

    def connect(self, is_busy: bool = False) -> None:
        """Returns with a socket that has just been heard from. Starts the kernel if need be.

        What is sent on a dead socket may or may not have arrived, so this comes before a request.
        `is_busy` says that the kernel is known to be in the middle of one.
        """
        with self._connecting:
            if socket := self._socket:
                if socket.is_trusted or self._echoes(socket, is_busy):
                    return
                self._abandon(socket)
                self._server.close()
            try:
                socket = self._open()
            except NoSuchResourceError:  # The server has restarted, and lost its kernels.
                self._kernel = None
                socket = self._open()
            self._socket, socket.heard_at = socket, time.time()
            threading.Thread(target=self._read, args=(socket,), daemon=True).start()
            try:
                self._server.access.pause(0)
            except ColabPersistError:  # Access ended during the handshake.
                self.close()
                raise

    def keep_ready(self) -> None:
        """Ping the open socket often enough that the next request need not wait for a ping."""
        if (socket := self._socket) and not socket.is_kept_ready:
            socket.is_kept_ready = True
            threading.Thread(target=self._keep_pinging, args=(socket,), daemon=True).start()

    def is_kernel_idle(self) -> bool:
        """Whether Jupyter's server believes that the kernel runs nothing."""
        return self._server.kernel_states().get(self._kernel or "") != "busy"

    def restart(self) -> None:
        """Have Jupyter put a new process in the kernel's place."""
        self.close()
        with timed(_log, f"Restarting {self._path}"):
            self._kernel = self._server.open_kernel(self._path)
            self._server.restart_kernel(self._kernel)

    def start_for(self, work: Callable[[], T], diagnose: Callable[[], None] = lambda: None) -> T:
        """Do `work`, which needs the kernel, or raise as soon as none is going to start.

        Jupyter keeps quiet about that for a minute. `diagnose` may know better, and raise. The
        channel is then retired.
        """
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=copy_context().run, args=(run,), daemon=True).start()
        diagnose_once, has_lost_one = functools.cache(diagnose), False
        waiting = Wait()
        try:
            while wait([outcome], _START_SECONDS).not_done:
                waiting.say("Waiting for a kernel to start")
                diagnose_once()
                if (kernel := self._kernel) and kernel not in self._server.kernel_states():
                    if has_lost_one:
                        raise KernelStartError(
                            "No kernel starts on the runtime. Left idle, it saves and releases "
                            "itself.",
                            remedy("{} shows how it stands.", "status"),
                        )
                    has_lost_one = True  # It may have been ended from outside: try another.
                    self._hang_up()
        except KernelStartError:
            self.is_retired = True
            self.close()
            raise
        finally:
            waiting.end()
        return outcome.result()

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
        opcode = _Frame.OPCODE_BINARY if isinstance(frame, bytes) else _Frame.OPCODE_TEXT
        try:
            socket.send_frame(
                _Frame(
                    fin=1, opcode=opcode, data=frame if isinstance(frame, bytes) else frame.encode()
                )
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

    def close_if_unused(self) -> None:
        if not self._inboxes:
            self.close()

    def _echoes(self, socket: _Socket, is_busy: bool) -> bool:
        """Whether it still leads anywhere. With no pongs, only a kernel at rest can tell us."""
        self._heard.clear()
        with logged(OSError, websocket.WebSocketException):
            if socket.has_pongs:
                socket.ping()
            elif is_busy or not self.send(Message("kernel_info_request", {})):
                return False
            return self._heard.wait(_ECHO_SECONDS) and self._socket is socket
        return False

    def _open(self) -> _Socket:
        with timed(_log, f"Connecting to {self._path}"):
            self._kernel = self._kernel or self._server.open_kernel(self._path)
            return self._server.persist(self._handshake)

    def _handshake(self, address: Address) -> _Socket:
        if self.is_retired:
            raise KernelStartError("This kernel did not start.")
        base = "ws" + address.url.rstrip("/").removeprefix("http")
        socket = self._opening = _Socket(skip_utf8_validation=True)
        try:
            socket.connect(  # type: ignore[no-untyped-call]
                f"{base}/api/kernels/{self._kernel}/channels?session_id={self._session}",
                header=dict(address.headers),
                timeout=_HANDSHAKE_SECONDS,
                redirect_limit=0,
                http_no_proxy=["*"] if is_loopback(base) else None,
            )
            socket.sock = socket.line = _WatchedLine(socket.sock)  # type: ignore[assignment]
            socket.ping()  # To learn whether pings are answered.
        except websocket.WebSocketBadStatusException as error:
            raise AttemptError(f"HTTP {error.status_code}", error.status_code) from None
        except (OSError, websocket.WebSocketException) as error:
            raise AttemptError(type(error).__name__) from None
        finally:
            self._opening = None
        socket.settimeout(_PING_SECONDS)
        return socket

    def _hang_up(self) -> None:
        """Jupyter leaves both a socket and a handshake waiting for a kernel that is no more."""
        self.close()
        with logged(OSError):
            if (opening := self._opening) and (line := opening.sock):
                line.shutdown(SHUT_RDWR)

    def _read(self, socket: _Socket) -> None:
        try:
            with logged(OSError, ValueError, websocket.WebSocketException):
                for message in self._receive(socket):
                    if message.state in ("restarting", "dead"):
                        self._tell_all(Break.KERNEL_DIED)
                        return  # The next one may have other ports, which this socket would miss.
                    if "colab_msg_id" in message.metadata:  # Colab asks any client for these.
                        self._on_stray(self, message)
                    elif inbox := self._inboxes.get(message.parent_id or ""):
                        inbox.put(message)
                    else:
                        self._on_stray(self, message)
        finally:
            self._abandon(socket)
            socket.shutdown()  # type: ignore[no-untyped-call]

    def _keep_pinging(self, socket: _Socket) -> None:
        with logged(OSError, websocket.WebSocketException):
            while self._socket is socket:
                if socket.has_pongs and time.time() > socket.heard_at + _TRUSTED_SECONDS / 4:
                    socket.ping()
                time.sleep(_TRUSTED_SECONDS / 2)

    def _receive(self, socket: _Socket) -> Iterator[Message]:
        pinged = False
        while True:
            try:
                opcode, frame = socket.recv_data(control_frame=True)
            except websocket.WebSocketTimeoutException:
                if pinged and socket.has_pongs:
                    return
                socket.ping()
                pinged = True
                continue
            pinged, socket.heard_at = False, time.time()
            socket.has_pongs |= opcode == websocket.ABNF.OPCODE_PONG
            self._heard.set()
            if opcode == websocket.ABNF.OPCODE_CLOSE:
                return
            if opcode in (websocket.ABNF.OPCODE_TEXT, websocket.ABNF.OPCODE_BINARY):
                yield Message.decode(frame, binary=opcode == websocket.ABNF.OPCODE_BINARY)

    def _abandon(self, socket: websocket.WebSocket) -> None:
        if self._socket is socket:
            self._socket = None
            self._heard.set()
            self._tell_all(Break.DROPPED)
            with logged(OSError):
                socket.abort()  # type: ignore[no-untyped-call]

    def _tell_all(self, cause: Break) -> None:
        for inbox in list(self._inboxes.values()):
            inbox.put(cause)
