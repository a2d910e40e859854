"""Masks all that a kernel sends, and keeps a journal of each cell's output.

Jupyter drops output when it comes too fast, or while a websocket is down. Each output is therefore
sent with its place in the journal, which lets a client see a gap and read what belongs in it.
"""

import json
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from colab_persist_ext.base.logs import logged
from colab_persist_ext.base.masking import Secrets, StreamMask
from colab_persist_ext.protocol import envelopes
from colab_persist_ext.protocol.records import OUTPUT_KINDS
from colab_persist_ext.vm.agent.pages import with_port_named
from colab_persist_ext.vm.agent.tags import Tags

_HELD_MESSAGES = 1000
_PIECE_CHARACTERS = 1 << 20
_JOURNAL_LIMIT = 256 << 20
# These are answered while a cell runs. Their "idle" status would tell Jupyter and Colab that the
# cell has ended.
_QUESTIONS = ("complete_request", "inspect_request")


class OutputTap:
    """`answer` gets each request for Colab's page, and returns whether it has dealt with it."""

    def __init__(self, kernel: Any, secrets: Secrets, answer: Callable[[Any], bool]) -> None:
        self.tags = Tags()
        self._answer = answer
        self._kernel = kernel
        self._session = kernel.session
        self._send = kernel.session.send
        self._secrets = secrets
        self._streams = {name: StreamMask(secrets) for name in ("stdout", "stderr")}
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._journal: _Journal | None = None
        self._callback: str | None = None  # The id of the widget message that is being handled.
        self._held: deque[dict[str, Any]] = deque(maxlen=_HELD_MESSAGES)  # Printed between cells.

    def install(self) -> None:
        self._session.send = self._intercept

    def begin(self, path: Path) -> None:
        self.tags.reset()
        with self._lock:
            self._journal = _Journal(path, self._kernel.get_parent("shell")["header"])
            while self._held:
                self._record_and_send(self._kernel.iopub_socket, self._held.popleft())

    def end(self) -> int:
        """Close the journal, and return its size."""
        with self._lock:
            for name, stream in self._streams.items():
                if text := stream.drain():
                    parent = self._kernel.get_parent("shell")
                    message = self._session.msg("stream", {"name": name, "text": text}, parent)
                    self._record_and_send(self._kernel.iopub_socket, message)
            journal, self._journal = self._journal, None
        return journal.close() if journal else 0

    def _intercept(
        self,
        stream: Any,
        msg_or_type: Any,
        content: Any = None,
        parent: Any = None,
        *args: Any,
        **options: Any,
    ) -> Any:
        message = msg_or_type
        if isinstance(message, str):
            header, metadata = options.pop("header", None), options.pop("metadata", None)
            message = self._session.msg(message, content, parent, header, metadata)
        kind = message["header"]["msg_type"]
        is_forked = os.getpid() != self._pid
        if "colab_msg_id" in message["metadata"] and not is_forked and self._answer(message):
            return message
        # A call's answer is not cell output.
        if envelopes.json_in(kind, message["content"], envelopes.ANSWER):
            return self._send(stream, message, None, None, *args, **options)
        cause = message["parent_header"].get("msg_type")
        if kind == "status" and cause in _QUESTIONS:
            return message
        if kind == "status" and cause == "comm_msg":
            is_busy = message["content"]["execution_state"] == "busy"
            self._callback = message["parent_header"]["msg_id"] if is_busy else None
        # A forked worker has only a copy of the journal, and maybe of a lock that is held.
        if kind not in OUTPUT_KINDS or is_forked:
            if kind in OUTPUT_KINDS or kind.startswith(("comm_", "input_", "inspect_")):
                message["content"] = self._secrets.mask(message["content"])
            return self._send(stream, message, None, None, *args, **options)
        with self._lock:
            body = message["content"]
            if kind == "stream" and body["name"] in self._streams:
                bodies = self._in_pieces(body)
            else:
                bodies = iter([self._secrets.mask(body)])
            if kind in ("display_data", "update_display_data", "execute_result"):
                bodies = map(with_port_named, bodies)
            parts = (part for body in bodies for part in self.tags.translate(kind, body))
            for number, (new_kind, content) in enumerate(parts):
                if number or new_kind != kind:
                    message = self._session.msg(new_kind, parent=message["parent_header"])
                self._record_and_send(stream, message | {"content": content}, *args, **options)
            return message

    def _in_pieces(self, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Mask a stream's text in pieces, since every process on the way copies each message."""
        mask, text = self._streams[body["name"]], body["text"]
        for start in range(0, len(text) or 1, _PIECE_CHARACTERS):
            yield body | {"text": mask.feed(text[start : start + _PIECE_CHARACTERS])}

    def _record_and_send(self, stream: Any, message: Any, *args: Any, **options: Any) -> Any:
        journal, parent = self._journal, message["parent_header"].get("msg_id", "")
        if message["header"]["msg_type"] == "stream" and parent != self._callback:
            if journal is None:
                return self._held.append(message)
            # A thread's output names the cell that started it, which may be over. Give it to this
            # cell.
            message["parent_header"] = journal.parent
        if journal and message["parent_header"].get("msg_id") == journal.parent["msg_id"]:
            kind = json.dumps(message["header"]["msg_type"]).encode()
            line = b"[%s,%s]\n" % (kind, self._session.pack(message["content"]))
            content = envelopes.display_of_entry(*journal.append(line), line)
            message = self._session.msg("display_data", content, message["parent_header"])
        return self._send(stream, message, None, None, *args, **options)


class _Journal:
    """Lines of `[type, content]`. Past its limit, or on a full disk, it only keeps count."""

    def __init__(self, path: Path, parent: dict[str, Any]) -> None:
        self.parent = parent
        self._path = path
        self._file: BinaryIO | None = None
        self._size = 0

    def append(self, line: bytes) -> tuple[int, int]:
        start = self._size
        self._size += len(line)
        if self._size <= _JOURNAL_LIMIT:
            with logged(OSError):
                self._file = self._file or self._path.open("wb", buffering=0)
                if self._file.tell() == start:
                    self._file.write(line)
        return start, self._size

    def close(self) -> int:
        if self._file:
            self._file.close()
        return self._size
