"""Runs a client's calls in the background, once each, however often the client asks."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from colab_persist_ext.events import Event, Listener, Progress
from colab_persist_ext.vm import wire

_TURN_SECONDS = 0.2  # All clients share the control kernel, so no call holds it for longer.
_REMEMBERED = 64


@dataclass
class _Operation:
    done: threading.Event = field(default_factory=threading.Event)
    reply: dict[str, Any] = field(default_factory=dict)
    progress: Progress | None = None


class Operations:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._operations: dict[str, _Operation] = {}

    def join(self, id: str, work: Callable[[Listener], object]) -> dict[str, Any]:
        """The reply of operation `id` if it is ready within a turn, else its progress."""
        with self._lock:
            if id not in self._operations:
                finished = [key for key, old in self._operations.items() if old.done.is_set()]
                for key in finished[:-_REMEMBERED]:
                    del self._operations[key]
                self._operations[id] = _Operation()
                arguments = (self._operations[id], work)
                threading.Thread(target=_perform, args=arguments, daemon=True).start()
            operation = self._operations[id]
        done = operation.done.wait(_TURN_SECONDS)
        return {"progress": operation.progress, "reply": operation.reply if done else None}


def _perform(operation: _Operation, work: Callable[[Listener], object]) -> None:
    def listen(event: Event) -> None:
        if isinstance(event, Progress):
            operation.progress = event

    try:
        operation.reply = {"result": work(listen)}
    except Exception as error:
        operation.reply = {"error": wire.encode_error(error)}
    operation.done.set()
