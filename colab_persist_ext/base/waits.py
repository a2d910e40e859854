"""No wait is silent: after two seconds, whoever made the call hears what it waits for."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from colab_persist_ext.base.logs import timed
from colab_persist_ext.events import Listener, Progress, StageEnded, ignore

QUIET_SECONDS = 2.0
_listener: ContextVar[Listener] = ContextVar("listener", default=ignore)
_log = logging.getLogger(__name__)


@contextmanager
def told_to(listener: Listener) -> Iterator[None]:
    """Have `listener` hear of this thread's waits, however deep in a call they happen."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


class Wait:
    """Shows a wait to the caller from the first `say`, and takes it away again at `end`."""

    def __init__(self) -> None:
        self._text = ""

    def say(self, text: str) -> None:
        if text != self._text:
            self._text = text
            _listener.get()(Progress("wait", text))

    def end(self, *_: object) -> None:
        if self._text:
            self._text = ""
            _listener.get()(StageEnded("wait"))

    def __enter__(self) -> "Wait":
        return self

    __exit__ = end


def wait_until(is_over: Callable[[float], object], what: Callable[[], str]) -> None:
    """`is_over` blocks for at most the seconds that it is given. `what` follows "Waiting for"."""
    if not is_over(QUIET_SECONDS):
        with timed(_log, f"Waiting for {what()}"), Wait() as wait:
            wait.say(f"Waiting for {what()}")
            while not is_over(1):  # On Windows, only a timed wait sees Ctrl-C.
                wait.say(f"Waiting for {what()}")
