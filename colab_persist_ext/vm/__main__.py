"""Starts the supervisor under a guardian, which starts another whenever one is killed.

A user's code can exhaust the memory and get the supervisor killed with no client there to notice.
The guardian is too small to be picked, and holds the socket, so that calls merely wait meanwhile.
It also holds every library that a supervisor needs, so a cell may uninstall any of them.
"""

import fcntl
import gc
import mmap
import os
import signal
import time

from colab_persist_ext.base import logs
from colab_persist_ext.protocol import layout
from colab_persist_ext.vm.link import LinkServer

_MEMORY_BYTES = 16 << 20
_RESTART_SECONDS = 0.2


def main() -> None:
    here = layout.current()
    with (here.home / "starting.lock").open("w") as starting:
        fcntl.flock(starting, fcntl.LOCK_EX)
        running = (here.home / "running.lock").open("w")
        try:
            fcntl.flock(running, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        server = LinkServer(here)
    if os.fork() == 0:
        # An idle kernel ignores SIGINT, and a server under `nohup ... &` the other two. Jobs and
        # shells would inherit that through us, which they do not with a handler.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for number in signal.SIGHUP, signal.SIGQUIT:
            signal.signal(number, lambda *_: None)
        _guard(here, server)


def _guard(here: layout.Layout, server: LinkServer) -> None:
    from colab_persist_ext.vm.supervisor.libraries import load_all
    from colab_persist_ext.vm.supervisor.service import Supervisor

    logs.attach(logs.LogFile(here.log))
    load_all(here)
    gc.set_threshold(*gc.get_threshold()[:2], 200)  # A full collection walks every file's entry.
    memory = mmap.mmap(-1, _MEMORY_BYTES)  # Shared by all our children, and never on a disk.
    while supervisor := os.fork():
        if not os.WIFSIGNALED(os.waitpid(supervisor, 0)[1]):
            return  # It failed by itself, as the next would. The log tells a caller why.
        time.sleep(_RESTART_SECONDS)
    Supervisor(here, memory).serve(server)


if __name__ == "__main__":
    main()
