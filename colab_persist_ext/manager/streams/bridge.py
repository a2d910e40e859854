"""Many streams over one repeatable call, so they outlive a dropped socket or a new token.

The client takes turns with the runtime: at once when it has something to send, and ever less often
while all is quiet. With no stream open, it sends nothing.
"""

import base64
import itertools
import threading
import time
import uuid
from collections import deque
from collections.abc import Iterator
from typing import Any, Self

from colab_persist_ext.base.locks import Lock
from colab_persist_ext.errors import ColabPersistError
from colab_persist_ext.events import ignore
from colab_persist_ext.manager.connection.runtime import Runtime
from colab_persist_ext.protocol import calls
from colab_persist_ext.protocol.records import Frame

_FRAME_BYTES = 256 << 10
_QUEUED_FRAMES = 8
_UNREAD_BYTES = 4 << 20
_LONGEST_PAUSE_SECONDS = 1


class Stream:
    """A shell on a runtime, or a connection to one of its ports. It is thread-safe."""

    def __init__(self, bridge: "Bridge", number: int) -> None:
        self._bridge, self._number = bridge, number
        self._arrived: deque[tuple[bytes, bool]] = deque()
        self._lock = Lock()  # Owns all that changes.
        self._failure: ColabPersistError | None = None
        self._is_over = False
        self._unread_bytes = 0
        self.exit_code: int | None = None

    def __iter__(self) -> Iterator[tuple[bytes, bool]]:
        """Each piece of output, with whether it is stderr's. Raises if the runtime went first."""
        while True:
            with self._lock:
                self._lock.wait_for(lambda: self._arrived or self._is_over)
                if not self._arrived:
                    break
                piece = self._arrived.popleft()
                self._unread_bytes -= len(piece[0])
            yield piece
        if self._failure:
            raise self._failure

    def write(self, data: bytes) -> None:
        for start in range(0, len(data), _FRAME_BYTES):
            self._send(data=base64.b64encode(data[start : start + _FRAME_BYTES]).decode())

    def end_input(self) -> None:
        self._send(ends=True)

    def resize(self, columns: int, rows: int) -> None:
        self._send(size=(columns, rows))

    def close(self) -> None:
        self._send(closes=True)
        self._end(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(self, **fields: Any) -> None:
        if not self._is_over:
            self._bridge.send(Frame(self._number, **fields))

    def _receive(self, frame: Frame) -> None:
        with self._lock:
            if data := base64.b64decode(frame.data):
                self._arrived.append((data, frame.is_error_output))
                self._unread_bytes += len(data)
            self.exit_code, self._is_over = frame.exit_code, self._is_over or frame.closes
            self._lock.notify_all()

    def _end(self, failure: ColabPersistError | None) -> None:
        with self._lock:
            self._failure, self._is_over = None if self._is_over else failure, True
            self._lock.notify_all()


class Bridge:
    """One client's streams to one runtime."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._streams: dict[int, Stream] = {}
        self._queued: list[Frame] = []
        self._lock = Lock()  # Owns `_queued` and `_pump`. That thread owns the turn.
        self._numbers = itertools.count()
        self._session, self._turn = uuid.uuid4().hex, 0
        self._pump: threading.Thread | None = None

    def open(self, **opening: Any) -> Stream:
        with self._lock:
            number = next(self._numbers)
            stream = self._streams[number] = Stream(self, number)
            self._queued.append(Frame(number, **opening))
            self._lock.notify_all()
            if self._pump is None:
                # The runtime forgets a session that rests, so each spell of use has a new one.
                self._session, self._turn = uuid.uuid4().hex, 0
                self._pump = threading.Thread(target=self._take_turns, daemon=True)
                self._pump.start()
        return stream

    def send(self, frame: Frame) -> None:
        with self._lock:
            self._lock.wait_for(lambda: len(self._queued) < _QUEUED_FRAMES or not frame.data)
            if frame.stream in self._streams:
                self._queued.append(frame)
                self._lock.notify_all()

    def close(self, seconds: float) -> None:
        """Hang up on every stream, and give the runtime this long to hear of it."""
        for stream in list(self._streams.values()):
            stream.close()
        if pump := self._pump:
            pump.join(seconds)

    def _take_turns(self) -> None:
        moved_at = time.monotonic()
        while True:
            with self._lock:
                if not self._streams:
                    self._pump = None
                    return
                pause = min((time.monotonic() - moved_at) / 4, _LONGEST_PAUSE_SECONDS)
                self._lock.wait_for(lambda: self._queued, pause)
                frames, self._queued = tuple(self._queued), []
                self._lock.notify_all()
            if self._take_turn(frames) or frames:
                moved_at = time.monotonic()

    def _take_turn(self, frames: tuple[Frame, ...]) -> bool:
        """Returns whether anything arrived."""
        streams = self._streams.copy()
        behind = tuple(n for n, stream in streams.items() if stream._unread_bytes > _UNREAD_BYTES)
        request = calls.Exchange(self._session, self._turn, frames, behind)
        try:
            answer = self.runtime.retry(lambda: self.runtime.control.call(request), ignore)
        except ColabPersistError as error:
            for number in streams:
                self._streams.pop(number)._end(error)
            self._session, self._turn = uuid.uuid4().hex, 0
            return False
        self._turn += 1
        for frame in answer:
            if frame.stream in streams:
                streams[frame.stream]._receive(frame)
        for frame in (*frames, *answer):
            if frame.closes:
                self._streams.pop(frame.stream, None)
        return bool(answer)
