"""Guards against a variable's own code, which may hang or raise anything in a save or a load."""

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


class VariableGuard:
    """Knows which variable is being worked on and since when, so that a hang can be noticed.

    `refused` has the variables that are not to be tried, each with its reason.
    """

    def __init__(self, seconds: float, refused: dict[str, str]) -> None:
        self._seconds, self.refused = seconds, refused
        self._current: tuple[str, float] | None = None
        self.is_cancelled = False  # Set to end the whole step, and not just one variable.

    @contextmanager
    def guard(self, name: str) -> Iterator[None]:
        """Surround the work on one variable. `UnfitError` means that only this one is lost."""
        if self.is_cancelled:  # The previous variable's code may have swallowed the interrupt.
            raise KeyboardInterrupt
        if name in self.refused:
            raise UnfitError(self.refused[name])
        try:
            self._announce(name)
            self._current = name, time.monotonic()
            yield
        except _GivenUp:
            self.refuse_as_hung(name)
            raise UnfitError(self.refused[name]) from None
        except KeyboardInterrupt:
            if self.is_cancelled:
                raise
            raise UnfitError("it raised KeyboardInterrupt") from None
        finally:
            self._current = None
            self._announce("")

    def overdue(self) -> str | None:
        """The name of the current variable, if it has taken too long."""
        current = self._current
        return current[0] if current and time.monotonic() > current[1] + self._seconds else None

    def refuse_as_hung(self, name: str) -> None:
        self.refused[name] = f"it hung for {format_duration(self._seconds)}"

    def _announce(self, name: str) -> None:
        """Tell another process which variable is current, if one is watching."""


class SupervisedGuard(VariableGuard):
    """For work on the main thread, which only a signal can get out of a hang.

    The current variable's name is kept in `name_file`. The supervisor reads it, and sends a signal
    to give that variable up or to interrupt the whole step.
    """

    def __init__(self, name_file: Path, seconds: float, refused: Mapping[str, str]) -> None:
        super().__init__(seconds, dict(refused))
        self._name_file = name_file

    def __enter__(self) -> Self:
        self._file = os.open(self._name_file, os.O_WRONLY | os.O_CREAT, 0o600)
        ours = {signal.SIGINT: self._interrupt, WAKE_SIGNAL: self._give_up}
        self._handlers = {number: signal.signal(number, ours[number]) for number in ours}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        signal.siginterrupt(WAKE_SIGNAL, False)  # A late signal must not cut a system call short.
        os.close(self._file)

    def _announce(self, name: str) -> None:
        with logged(OSError):
            os.pwrite(self._file, name.encode(errors="replace").ljust(_NAME_BYTES)[:_NAME_BYTES], 0)

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        self.is_cancelled = True
        raise KeyboardInterrupt

    def _give_up(self, number: int, frame: FrameType | None) -> None:
        if self.overdue() is not None:  # The signal may have been meant for the previous variable.
            raise _GivenUp
