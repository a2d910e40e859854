"""Kernel messages, and their form on a websocket without a subprotocol."""

import itertools
import json
import struct
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Self


@dataclass(frozen=True)
class Message:
    kind: str
    content: dict[str, Any] = field(repr=False)
    channel: str = "shell"
    metadata: dict[str, Any] = field(default_factory=dict, repr=False)
    buffers: Sequence[bytes | memoryview] = field(default=(), repr=False)
    parent_id: str | None = None
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def state(self) -> str | None:
        """`busy`, `idle`, `restarting` and so on, if this is a status message."""
        return self.content.get("execution_state") if self.kind == "status" else None

    def encode(self, session: str) -> str | bytes:
        header = {
            "msg_id": self.id,
            "msg_type": self.kind,
            "session": session,
            "username": "",
            "date": datetime.now(UTC).isoformat(),
            "version": "5.3",
        }
        parts = {"content": self.content, "metadata": self.metadata, "channel": self.channel}
        text = json.dumps({"header": header, "parent_header": {}, **parts})
        if not self.buffers:
            return text
        pieces: list[bytes | memoryview] = [text.encode(), *self.buffers]
        offsets = itertools.accumulate(map(len, pieces[:-1]), initial=4 * (len(pieces) + 1))
        return b"".join([struct.pack(f"!{len(pieces) + 1}I", len(pieces), *offsets), *pieces])

    @classmethod
    def decode(cls, frame: bytes, binary: bool) -> Self:
        """Raises `ValueError` for what is no message."""
        try:
            return cls._decode(frame, binary)
        except (struct.error, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(f"a malformed message ({type(error).__name__})") from error

    @classmethod
    def _decode(cls, frame: bytes, binary: bool) -> Self:
        pieces = [frame]
        if binary:
            (count,) = struct.unpack_from("!I", frame)
            bounds = [*struct.unpack_from(f"!{count}I", frame, 4), len(frame)]
            pieces = [frame[start:end] for start, end in itertools.pairwise(bounds)]
        fields = json.loads(pieces[0])
        return cls(
            kind=fields["header"]["msg_type"],
            content=dict(fields.get("content") or {}),
            channel=fields.get("channel", ""),
            metadata=dict(fields.get("metadata") or {}),
            buffers=pieces[1:],
            parent_id=(fields.get("parent_header") or {}).get("msg_id"),
            id=fields["header"].get("msg_id", ""),
        )


def execute_request(code: str, metadata: dict[str, Any] | None = None, **options: Any) -> Message:
    # One client's failure must not abort the requests that others have queued.
    content = {"code": code, "silent": False, "allow_stdin": False, "stop_on_error": False}
    return Message("execute_request", content | options, metadata=metadata or {})
