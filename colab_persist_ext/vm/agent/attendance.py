"""Saving or loading a variable runs its own code, which may hang, crash or raise anything.

The kernel keeps the name of the variable in hand in a file. The supervisor reads it, and sends a
signal to give that variable up or to interrupt the whole step.
"""

import os
import signal
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Self

from colab_persist_ext.base.logs import logged
from colab_persist_ext.events import format_duration
from colab_persist_ext.vm.kernels import WAKE_SIGNAL
from colab_persist_ext.vm.reduction import UnfitError

_NAME_BYTES = 256


class _GivenUp(BaseException):
    """Passes through the `except Exception` of the code that hangs."""


class Attendance:
    """`refused` has the variables that are not to be tried, each with its reason."""

    def __init__(self, in_hand: Path, seconds: float, refused: Mapping[str, str]) -> None:
        self._in_hand = in_hand
        self._seconds = seconds
        self.refused = dict(refused)
        self._began: float | None = None
        self._interrupted = False

    def __enter__(self) -> Self:
        self._file = os.open(self._in_hand, os.O_WRONLY | os.O_CREAT, 0o600)
        ours = {signal.SIGINT: self._interrupt, WAKE_SIGNAL: self._give_up}
        self._handlers = {number: signal.signal(number, ours[number]) for number in ours}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        signal.siginterrupt(WAKE_SIGNAL, False)  # A late one is not to cut a call short.
        os.close(self._file)

    @contextmanager
    def attend(self, name: str) -> Iterator[None]:
        if self._interrupted:  # The last variable swallowed it.
            raise KeyboardInterrupt
        if name in self.refused:
            raise UnfitError(self.refused[name])
        try:
            self._note(name)
            self._began = time.monotonic()
            yield
        except _GivenUp:
            self.refused[name] = f"it hung for {format_duration(self._seconds)}"
            raise UnfitError(self.refused[name]) from None
        except KeyboardInterrupt:
            if self._interrupted:
                raise
            raise UnfitError("it raised KeyboardInterrupt") from None
        finally:
            self._began = None
            self._note("")

    def _note(self, name: str) -> None:
        with logged(OSError):
            os.pwrite(self._file, name.encode(errors="replace").ljust(_NAME_BYTES)[:_NAME_BYTES], 0)

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        self._interrupted = True
        raise KeyboardInterrupt

    def _give_up(self, number: int, frame: FrameType | None) -> None:
        # The signal may have been meant for the variable before this one.
        if self._began is not None and time.monotonic() > self._began + self._seconds:
            raise _GivenUp
