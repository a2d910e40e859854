"""Speaks to a runtime that an earlier release started, in version 1 or 2 of the protocol.

Those take cells and completions, and send output, by routes that Colab's proxy may not carry.
"""

import json
import queue
from contextlib import suppress
from typing import Any

from colab_persist_ext.jupyter.channel import Break, KernelChannel
from colab_persist_ext.jupyter.messages import Message, execute_request
from colab_persist_ext.protocol import calls, wire
from colab_persist_ext.protocol.records import CellRequest

VERSION = 2
_KEY = "colab_persist"  # Our part of a message's metadata, and of a cell's reply.
_PLACEHOLDER = "raise RuntimeError('this kernel is not attached to a project')"


def cell_message(cell: CellRequest, allow_stdin: bool) -> Message:
    return execute_request(_PLACEHOLDER, {_KEY: wire.encode(cell)}, allow_stdin=allow_stdin)


def answer_in(message: Message) -> str | None:
    """How a cell ended, as JSON, if this is its reply."""
    is_it = message.kind == "execute_reply" and _KEY in message.content
    return json.dumps(message.content[_KEY]) if is_it else None


class Marks:
    """An output's place in its cell's journal is in the metadata, which a proxy may drop."""

    def __init__(self, protocol: int) -> None:
        # Version 2 marks a message ahead of a cell's output, which shows whether marks arrive.
        self.may_be_dropped = protocol == VERSION

    def place_of(self, message: Message) -> tuple[int, int] | None:
        """Text that the proxy has joined to other text is placed where only the journal has it."""
        if (mark := message.metadata.get(_KEY)) is not None:
            self.may_be_dropped = False
        if not mark:
            return None
        start, end, *length = mark
        is_whole = length in ([], [len(message.content.get("text", ""))])
        return (start, end) if is_whole else (end, end)


def introspect(channel: KernelChannel, asked: calls.Introspect) -> dict[str, Any] | None:
    if not channel.is_open:  # A running cell may be using it.
        channel.connect()
    request = Message(f"{asked.kind}_request", asked.content, "control")
    with channel.request(request) as inbox, suppress(queue.Empty):
        while not isinstance(reply := inbox.get(timeout=asked.seconds), Break):
            if reply.kind == f"{asked.kind}_reply":
                return reply.content
    return None
