"""What a stream leads to: a port on this machine, or a shell."""

import codecs
import fcntl
import os
import queue
import select
import signal
import socket
import struct
import subprocess
import termios
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import BinaryIO, cast

import psutil

from colab_persist_ext.base.locks import Lock
from colab_persist_ext.base.logs import logged
from colab_persist_ext.base.masking import Secrets, StreamMask
from colab_persist_ext.protocol.records import ShellRequest
from colab_persist_ext.vm.supervisor.projects.project import Project

Emit = Callable[..., None]  # Takes the bytes and the other fields of a frame. It may block.

_READ_BYTES = 256 << 10
_QUIET_SECONDS = 0.05
_HANG_UP_SECONDS = 3
_NOTEBOOKS_OWN = ("MPLBACKEND", "PAGER", "GIT_PAGER")


class StreamEnd:
    """Writes on a thread of its own, so that one reader that is stuck holds up no other stream."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._input = queue.SimpleQueue[bytes]()

    def start(self) -> None:
        threading.Thread(target=self._run, daemon=True).start()

    def write(self, data: bytes) -> None:
        """Empty bytes are the end of the input."""
        self._input.put(data)

    def close(self) -> None:
        raise NotImplementedError

    def _run(self) -> None:
        raise NotImplementedError

    def _feed(self, write: Callable[[bytes], object], end: Callable[[], object]) -> None:
        def feed() -> None:
            with logged(OSError, ValueError):
                while data := self._input.get():
                    write(data)
                end()

        threading.Thread(target=feed, daemon=True).start()


class PortEnd(StreamEnd):
    """A connection to a port. It does not count as work, so a polling page keeps no runtime up."""

    def __init__(self, emit: Emit, port: int) -> None:
        super().__init__(emit)
        self._port = port
        self._socket: socket.socket | None = None

    def close(self) -> None:
        if self._socket:
            with logged(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def _run(self) -> None:
        with logged(OSError), socket.create_connection(("localhost", self._port)) as connection:
            self._socket = connection
            self._feed(connection.sendall, lambda: connection.shutdown(socket.SHUT_WR))
            while data := connection.recv(_READ_BYTES):
                self._emit(data)
            self._socket = None
        self.write(b"")
        self._emit(b"", closes=True)


class ShellEnd(StreamEnd):
    """A command, or else bash. Its output is masked as a cell's is."""

    def __init__(
        self,
        emit: Emit,
        request: ShellRequest,
        project: Project,
        secrets: Secrets,
        size: tuple[int, ...],
    ) -> None:
        super().__init__(emit)
        self.request, self._secrets = request, secrets
        self._terminal: int | None = None
        self._lock = Lock()  # Owns `_terminal`, whose number is used again once it is closed.
        environment = (project.kernel.environment or dict(os.environ)) | project.environment()
        environment = {k: v for k, v in environment.items() if k not in _NOTEBOOKS_OWN}
        command, ends = (
            ["bash", "-c", 'exec "$@"', "shell", *(request.command or ["bash"])],
            [subprocess.PIPE] * 3,
        )
        if request.terminal:
            self._terminal, theirs = os.openpty()
            self.resize(size)
            environment["TERM"], ends = request.terminal, [theirs] * 3
            # A session's leader that opens a terminal gets it for its own, and so gets Ctrl-C.
            command[2] = f'exec "$@" <{os.ttyname(theirs)}'
        try:
            self._process = subprocess.Popen(
                command,
                cwd=project.folder,
                env=environment,
                stdin=ends[0],
                stdout=ends[1],
                stderr=ends[2],
                start_new_session=True,
            )
        finally:
            if request.terminal:
                os.close(theirs)

    @property
    def is_running_a_command(self) -> bool:
        if (
            self._process.returncode is not None
            or self.request.command
            or not self.request.terminal
        ):
            return self._process.returncode is None
        with self._lock, logged(OSError):
            return self._terminal is not None and os.tcgetpgrp(self._terminal) not in (
                0,
                self._process.pid,
            )
        return False

    def resize(self, size: tuple[int, ...]) -> None:
        with self._lock:
            if self._terminal is not None and size:
                fcntl.ioctl(
                    self._terminal, termios.TIOCSWINSZ, struct.pack("4H", size[1], size[0], 0, 0)
                )

    def close(self) -> None:
        """Hang up on the shell and its children, as closing a terminal's window does."""

        def signal_all(number: int) -> None:
            if self._process.returncode is None:
                with suppress(psutil.Error):
                    shell = psutil.Process(self._process.pid)
                    for process in [*shell.children(recursive=True), shell]:
                        process.send_signal(number)

        signal_all(signal.SIGHUP)
        threading.Timer(_HANG_UP_SECONDS, signal_all, [signal.SIGKILL]).start()

    def _run(self) -> None:
        process = self._process
        with logged(OSError), process, ExitStack() as files:
            if self._terminal is None:
                keys, *pipes = cast(list[BinaryIO], [process.stdin, process.stdout, process.stderr])
                outputs = {pipes[0].fileno(): False, pipes[1].fileno(): True}
            else:
                keys, outputs = (
                    files.enter_context(open(self._terminal, "wb")),
                    {self._terminal: False},
                )
            self._feed(
                lambda data: (keys.write(data), keys.flush()),
                lambda: self._terminal or keys.close(),
            )
            self._copy(outputs)
            process.wait()
            with self._lock:
                self._terminal = None
        self.write(b"")
        self._emit(b"", closes=True, exit_code=process.returncode)

    def _copy(self, outputs: dict[int, bool]) -> None:
        """Copy output until the shell has ended and is quiet. A child may hold the pipes open."""
        masks = {output: StreamMask(self._secrets) for output in outputs}
        decoders = {
            output: codecs.getincrementaldecoder("utf-8")("surrogateescape") for output in outputs
        }

        def emit(output: int, text: str) -> None:
            if text:
                self._emit(text.encode(errors="surrogateescape"), is_error_output=outputs[output])

        waiting = set(outputs)
        while waiting:
            has_ended = self._process.poll() is not None
            ready = select.select(waiting, [], [], _QUIET_SECONDS)[0]
            for output in ready:
                data = b""
                with logged(OSError):  # It is how a terminal ends.
                    data = os.read(output, _READ_BYTES)
                emit(output, masks[output].feed(decoders[output].decode(data, final=not data)))
                waiting -= set() if data else {output}
            if has_ended and not ready:
                waiting.clear()
            if not waiting or (self.request.terminal and not ready):  # A typed key must echo.
                for output, mask in masks.items():
                    emit(output, mask.drain())
