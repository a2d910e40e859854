"""Finds and ends the processes of one VM. Used both on the VM and by the stand-in."""

import contextlib
import os
import time

import psutil

MARK = "STANDIN_VM"


def end_processes(mark, server_pid):
    """Freeze all first, so that none can react to the end of another, then kill them."""
    frozen = set()
    while running := _processes(mark, server_pid) - frozen:
        for process in running:
            with contextlib.suppress(psutil.Error):
                process.suspend()
        frozen |= running
    for process in frozen:
        with contextlib.suppress(psutil.Error):
            process.kill()
    for process in frozen:
        with contextlib.suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.002)


def _processes(mark, server_pid):
    # A detached process keeps the mark, and one with a clean environment keeps its ancestors.
    found = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(MARK) == mark:
                found.add(process)
    with contextlib.suppress(psutil.Error):
        server = psutil.Process(server_pid)
        found.update([server, *server.children(recursive=True)])
    return {process for process in found if process.pid != os.getpid()}
