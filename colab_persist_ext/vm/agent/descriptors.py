"""Shows what child processes and C code write to descriptors 1 and 2. Colab's kernel does not."""

import codecs
import ctypes
import fcntl
import logging
import os
import select
import sys
import threading
from contextlib import suppress
from typing import TextIO

from colab_persist_ext.base.logs import logged

_PIPE_BYTES = 1 << 20  # C code that holds the GIL can write this much before it must be read.


class Descriptors:
    def __init__(self, stdout: TextIO, stderr: TextIO, kernel_log: logging.Logger) -> None:
        server_log = os.fdopen(os.dup(2), "w")
        # The kernel's own log must not show as the cell's output.
        for handler in kernel_log.handlers:
            if type(handler) is logging.StreamHandler:
                handler.setStream(server_log)
        self._pipes = [_Pipe(1, stdout), _Pipe(2, stderr)]
        self._flush_c_streams = ctypes.CDLL(None).fflush

    def drain(self) -> None:
        """Return once all that has been written so far is in the kernel's own streams."""
        self._flush_c_streams(None)
        for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
            with logged(OSError, ValueError):
                stream.flush()
        for pipe in self._pipes:
            pipe.forward()


class _Pipe:
    def __init__(self, descriptor: int, stream: TextIO) -> None:
        self._stream = stream
        self._decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode
        self._lock = threading.Lock()
        self._outlet, inlet = os.pipe()
        if sys.platform == "linux":
            with logged(OSError):
                fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        os.set_blocking(self._outlet, False)
        os.dup2(inlet, descriptor)  # `inlet` stays open, so the pipe never reads as ended.
        threading.Thread(target=self._run, daemon=True).start()

    def forward(self) -> None:
        with self._lock, suppress(BlockingIOError):
            self._stream.write(self._decode(os.read(self._outlet, _PIPE_BYTES)))

    def _run(self) -> None:
        while select.select([self._outlet], [], []):
            self.forward()
