"""Takes each client's frames in turns, and answers with what its streams have gathered."""

import base64
import time
from collections import deque
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from colab_persist_ext.base.locks import Lock, Rank
from colab_persist_ext.base.logs import logged
from colab_persist_ext.base.masking import Secrets
from colab_persist_ext.base.waits import wait_until
from colab_persist_ext.errors import TransferError
from colab_persist_ext.protocol.records import Activity, Frame, ShellRequest
from colab_persist_ext.protocol.wire import NotReadyError
from colab_persist_ext.vm.supervisor.gate import Gate
from colab_persist_ext.vm.supervisor.projects.projects import Projects
from colab_persist_ext.vm.supervisor.streams.ends import PortEnd, ShellEnd, StreamEnd

_LINGER_SECONDS = 0.05  # An echo or a quick reply then needs no second round trip.
_TURN_CHARACTERS = 2 << 20
_ABANDONED_SECONDS = 600


class _Client:
    """One client's streams. An end waits while a turn's worth of its output has not been taken."""

    def __init__(self) -> None:
        self.taking_turn = Lock(Rank.STREAM_TURN)  # Owns the next three.
        self.turn, self.seen_at = -1, time.monotonic()
        self.answer: tuple[Frame, ...] = ()
        self._lock = Lock()  # Owns the next two.
        self.ends: dict[int, StreamEnd] = {}
        self._outboxes: dict[int, deque[Frame]] = {}

    def open(self, stream: int, end: StreamEnd) -> None:
        with self._lock:
            self.ends[stream], self._outboxes[stream] = end, deque()
        end.start()

    def close(self, stream: int) -> None:
        with self._lock:
            end, _ = self.ends.pop(stream, None), self._outboxes.pop(stream, None)
            self._lock.notify_all()
        if end:
            end.close()

    def emit(self, stream: int, data: bytes, **fields: Any) -> None:
        frame = Frame(stream, base64.b64encode(data).decode(), **fields)
        with self._lock:
            self._lock.wait_for(lambda: _size(self._outboxes.get(stream, ())) < _TURN_CHARACTERS)
            self._outboxes.get(stream, deque()).append(frame)
            self._lock.notify_all()

    def gather(self, paused: tuple[int, ...]) -> list[Frame]:
        """Take a frame from each stream in turn, so that a download holds up no terminal."""

        def ready() -> list[deque[Frame]]:
            return [box for stream, box in self._outboxes.items() if box and stream not in paused]

        frames, room = list[Frame](), _TURN_CHARACTERS
        with self._lock:
            self._lock.wait_for(ready, _LINGER_SECONDS)
            while room > 0 and (taken := [box.popleft() for box in ready()]):
                frames, room = [*frames, *taken], room - _size(taken)
            self._lock.notify_all()
        return frames


@dataclass
class Exchanges:
    _secrets: Secrets
    _gate: Gate
    _projects: Projects

    def __post_init__(self) -> None:
        self._lock = Lock(Rank.SHELLS)  # Owns the next two.
        self._clients: dict[str, _Client] = {}
        self._at_work: dict[str, ShellEnd] = {}  # By the id of their activity.

    def exchange(
        self, session: str, turn: int, frames: tuple[Frame, ...], paused: tuple[int, ...]
    ) -> tuple[Frame, ...]:
        with self._lock:
            if turn and session not in self._clients:
                raise TransferError("The runtime has forgotten this connection. Open it again.")
            client = self._clients.setdefault(session, _Client())
        with client.taking_turn:
            if turn != client.turn:
                with ExitStack() as typing:
                    for shell in filter(None, (_shell_typed_into(client, f) for f in frames)):
                        # First, since a refusal must come before any frame has had an effect.
                        typing.enter_context(
                            self._gate.working("typing", shell.project, shell.client)
                        )
                        self._projects.ready(shell.project)
                    for frame in frames:
                        self._take(client, frame)
                    self.tick()
                answer = client.gather(paused)
                for closed in (frame.stream for frame in answer if frame.closes):
                    client.close(closed)
                    self.tick()
                client.turn, client.answer = turn, tuple(answer)
            client.seen_at = time.monotonic()
            return client.answer

    def tick(self) -> None:
        """Count the shells that run a command as work, and end what dead clients have left."""
        with self._lock:
            running = {}
            for session, client in list(self._clients.items()):
                is_abandoned = time.monotonic() > client.seen_at + _ABANDONED_SECONDS
                for stream, end in list(client.ends.items()):
                    if is_abandoned:
                        client.close(stream)
                    elif isinstance(end, ShellEnd) and end.is_running_a_command:
                        running[f"{session[:6]}{stream}"] = end
                if is_abandoned:
                    del self._clients[session]
            for id in self._at_work.keys() - running.keys():
                del self._at_work[id]
                self._gate.finish(id)
                self._lock.notify_all()
            for id, end in running.items():
                with logged(NotReadyError):  # The next tick counts it.
                    self._gate.admit(Activity(id, "shell", end.request.project, end.request.client))
                    self._at_work[id] = end

    def end_shell(self, id: str) -> bool:
        """Returns False if no shell has that id."""

        def has_ended(seconds: float) -> bool:
            with self._lock:
                return self._lock.wait_for(lambda: id not in self._at_work, seconds)

        if shell := self._at_work.get(id):
            shell.close()
            wait_until(has_ended, lambda: f"shell {id} to end")
        return shell is not None

    def _take(self, client: _Client, frame: Frame) -> None:
        emit = partial(client.emit, frame.stream)
        if frame.port:
            client.open(frame.stream, PortEnd(emit, frame.port))
        elif frame.shell:
            project = self._projects.get(frame.shell.project)
            client.open(
                frame.stream, ShellEnd(emit, frame.shell, project, self._secrets, frame.size)
            )
        if (end := client.ends.get(frame.stream)) is None:
            return
        if frame.data:
            end.write(base64.b64decode(frame.data))
        if frame.ends:
            end.write(b"")
        if isinstance(end, ShellEnd):
            end.resize(frame.size)
        if frame.closes:
            client.close(frame.stream)


def _shell_typed_into(client: _Client, frame: Frame) -> ShellRequest | None:
    end = client.ends.get(frame.stream)
    return end.request if frame.data and isinstance(end, ShellEnd) else frame.shell


def _size(frames: Iterable[Frame]) -> int:
    return sum(len(frame.data) + 100 for frame in frames)
