"""The package's log. Nothing reaches the host's own handlers, and no address or secret any."""

import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import Any

from colab_persist_ext.base.masking import Secrets
from colab_persist_ext.errors import ColabPersistError, RemoteError

CLIENT_LOG = "client.log"
_FILE_BYTES = 1 << 20
_NOTABLE_SECONDS = 1
_ADDRESS = re.compile(r"\b(?:https?|wss?)://\S*[^\s.,)'\"]|(?<=url: )/\S+")
_package = logging.getLogger("colab_persist_ext")
_package.setLevel(logging.DEBUG)
_package.propagate = False
_package.addHandler(logging.NullHandler())

hidden = Secrets()
"""Whoever is handed a secret adds it here."""


class logged(suppress):  # noqa: N801
    """`suppress`, for an error that the work can do without but that a bug report will need."""

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> bool:
        if is_swallowed := bool(super().__exit__(kind, error, traceback)):
            level = logging.DEBUG if kind is FileNotFoundError else logging.INFO
            with suppress(BaseException):  # Its class may be the user's, and fail in any way.
                log = logging.getLogger(traceback.tb_frame.f_globals["__name__"])
                log.log(level, "Went on after %s: %s", kind.__name__, str(error), stacklevel=2)
        return is_swallowed


@contextmanager
def timed(log: logging.Logger, what: str, is_routine: bool = False) -> Iterator[None]:
    """Log how a step ended, and after how long. A routine one only if it was slow or failed."""
    began, ending = time.monotonic(), "done"
    try:
        yield
    except BaseException as error:
        is_routine, ending = False, type(error).__name__
        if isinstance(error, ColabPersistError) and not isinstance(error, RemoteError):
            ending += f" ({error})"  # The text of other errors may hold the user's data.
        raise
    finally:
        seconds = time.monotonic() - began
        if seconds > _NOTABLE_SECONDS or not is_routine:
            log.info("%s: %s after %.2f s", what, ending, seconds, stacklevel=3)


def fault(text: str) -> None:
    """Our own code has broken one of its rules. The work goes on, and any test fails."""
    _package.critical("Fault: %s", text, stack_info=True, stacklevel=2)


class LogFile(RotatingFileHandler):
    """Private, and open only for each record, since several processes write and rotate it."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, maxBytes=_FILE_BYTES, backupCount=2, delay=True)
        self.setLevel(logging.INFO)

    def _open(self) -> Any:
        file = os.open(self.baseFilename, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        return open(file, "a", encoding="utf-8", errors="backslashreplace")

    def emit(self, record: logging.LogRecord) -> None:
        super().emit(record)
        with suppress(OSError):
            self.close()

    def handleError(self, record: logging.LogRecord) -> None:  # noqa: N802
        """A full disk must not print into a cell."""


class _Masking(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return without_addresses(hidden.mask(super().format(record)))


def without_addresses(text: str) -> str:
    """An address can hold a token."""
    return _ADDRESS.sub("<url>", text)


def attach(handler: logging.Handler) -> None:
    """It takes the place of an earlier one of its class."""
    handler.setFormatter(_Masking("%(asctime)s %(process)d %(name)s:%(lineno)d %(message)s"))
    _package.handlers = [*(h for h in _package.handlers if type(h) is not type(handler)), handler]
