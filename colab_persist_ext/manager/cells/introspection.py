"""Completion and help from a project's kernel. They are no work, so they delay no release."""

import queue
import threading
from contextlib import suppress
from typing import Any

from ...errors import ColabPersistError
from ...jupyter.channel import Break
from ...jupyter.messages import Message
from ...logs import logged
from ..ledger.database import Ledger
from ..ledger.states import State
from ..lifecycle.runtimes import Runtimes

_PATIENCE_SECONDS = 1.5


def introspect(
    ledger: Ledger, runtimes: Runtimes, name: str, project: str, kind: str, content: dict[str, Any]
) -> dict[str, Any] | None:
    """The reply's content, or `None` if there is no kernel, or no answer in time."""
    allocation = ledger.running(name)
    if not (allocation and allocation.state == State.ACTIVE and project in allocation.projects):
        return None
    answers = queue.SimpleQueue[dict[str, Any] | None]()

    def ask() -> None:
        answer = None
        with logged(ColabPersistError, queue.Empty):
            channel = runtimes.connect(allocation).kernel(project)
            channel.connect()
            # A kernel serves its control channel on a thread of its own, also during a cell.
            with channel.request(Message(f"{kind}_request", content, "control")) as inbox:
                while not (
                    answer or isinstance(reply := inbox.get(timeout=_PATIENCE_SECONDS), Break)
                ):
                    answer = reply.content if reply.kind == f"{kind}_reply" else None
        answers.put(answer)

    threading.Thread(target=ask, daemon=True).start()
    with suppress(queue.Empty):
        return answers.get(timeout=_PATIENCE_SECONDS)
    return None
