"""`!command` and `%sx`. Both IPython and Colab swallow an interrupt there, and run on."""

import functools
import itertools
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any

Surround = Callable[[], AbstractContextManager[object]]


def surround_commands(
    shell: Any, shown: Surround, captured: Surround, notice: Callable[[str], None]
) -> None:
    """Run `!command` inside `shown` and `%sx` inside `captured`, and let an interrupt end the cell.

    `notice` gets the text of each command, with its variables filled in.
    """
    expand = shell.var_expand

    def surrounded(command: Callable[..., Any], surround: Surround) -> Callable[..., Any]:
        @functools.wraps(command)
        def run(*args: Any, **kwargs: Any) -> Any:
            with surround(), _passing_on_interrupts():
                return command(*args, **kwargs)

        return run

    @functools.wraps(expand)
    def var_expand(text: str, depth: int = 0, **options: Any) -> Any:
        # `!echo {name}` finds its caller's variables by counting frames, and ours must not count.
        frames = itertools.islice(traceback.walk_stack(sys._getframe(1)), depth + 1)
        ours = sum(frame.f_globals is globals() for frame, _ in frames)
        notice(command := expand(text, depth + ours + 1, **options))
        return command

    shell.system = surrounded(shell.system, shown)
    shell.getoutput = surrounded(shell.getoutput, captured)
    shell.var_expand = var_expand


@contextmanager
def _passing_on_interrupts() -> Iterator[None]:
    handler, arrived = signal.getsignal(signal.SIGINT), threading.Event()
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def note(number: int, frame: FrameType | None) -> None:
        arrived.set()
        handler(number, frame)

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if arrived.is_set():
        handler(signal.SIGINT, None)
