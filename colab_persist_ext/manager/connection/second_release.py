"""Speaks to a runtime that an earlier release started, in version 1 or 2 of the protocol.

Those take a cell and a question for a kernel by routes that Colab's proxy may not carry.
"""

import json
import queue
from contextlib import suppress
from typing import Any

from colab_persist_ext.jupyter.channel import Break, KernelChannel
from colab_persist_ext.jupyter.messages import Message, execute_request
from colab_persist_ext.protocol import calls, wire
from colab_persist_ext.protocol.records import CELL_KEY, CellRequest

VERSION = 2
_PLACEHOLDER = "raise RuntimeError('this kernel is not attached to a project')"


def cell_message(cell: CellRequest, allow_stdin: bool) -> Message:
    return execute_request(_PLACEHOLDER, {CELL_KEY: wire.encode(cell)}, allow_stdin=allow_stdin)


def answer_in(message: Message) -> str | None:
    """How a cell ended, as JSON, if this is its reply."""
    is_it = message.kind == "execute_reply" and CELL_KEY in message.content
    return json.dumps(message.content[CELL_KEY]) if is_it else None


def introspect(channel: KernelChannel, asked: calls.Introspect) -> dict[str, Any] | None:
    if not channel.is_open:  # A running cell may be using it.
        channel.connect()
    request = Message(f"{asked.kind}_request", asked.content, "control")
    with channel.request(request) as inbox, suppress(queue.Empty):
        while not isinstance(reply := inbox.get(timeout=asked.seconds), Break):
            if reply.kind == f"{asked.kind}_reply":
                return reply.content
    return None
