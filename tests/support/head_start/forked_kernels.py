"""Has a runtime's Jupyter server fork its kernels from one process that has imported ipykernel.

Each is the server's child and leads a session, as if it had been started anew. Once the runtime's
packages have changed, kernels are started anew, so that they see the change.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path


def install():
    from jupyter_client import launcher

    launcher.Popen = _Launcher().start


class _Launcher:
    """The server's side."""

    def __init__(self):
        self._template = self._line = self._installation = None

    def start(self, command, **options):
        python, _, module, *arguments = command
        if self._template is None:
            self._installation = _installation(python)
            ours, theirs = socket.socketpair()
            with ours, theirs:
                self._line = ours.makefile("rw")
                self._template = subprocess.Popen(
                    [python, "-m", __name__, module], **options | {"stdin": theirs}
                )
        if _installation(python) == self._installation:
            with contextlib.suppress(OSError, ValueError):  # The template has died.
                request = json.dumps([arguments, options["env"], str(options["cwd"] or ".")])
                print(request, file=self._line, flush=True)
                return _adopt(int(self._line.readline()))
        return subprocess.Popen(command, **options)


def _installation(python):
    packages = Path(python).parents[1].glob("lib/*/site-packages/*")
    return os.path.exists(python), {path.name for path in packages} - {"__pycache__"}


def _adopt(pid):
    """A `Popen` for a child that was not started by one."""
    process = subprocess.Popen(["/bin/sh", "-c", ":"], stdin=subprocess.PIPE)
    process.wait()
    process.pid, process.returncode = pid, None
    return process


def _await_fork():
    """The template's side. Returns the request in each new kernel, and never in the template."""
    server = os.getppid()
    for request in sys.stdin:
        if go_between := os.fork():
            os.waitpid(go_between, 0)
            continue
        if os.fork():
            os._exit(0)  # The server adopts the orphans among its descendants.
        os.setsid()
        threading.main_thread()._set_native_id()  # Python 3.11 keeps the template's.
        while os.getppid() != server:
            time.sleep(0.001)
        os.write(0, b"%d\n" % os.getpid())
        return json.loads(request)
    os._exit(0)


def _become_kernels(module):
    del sys.path[0]
    gc.disable()
    runpy.run_module(module)
    for name in ("ipykernel.kernelapp", "ipykernel.debugger"):
        importlib.import_module(name)
    gc.freeze()
    gc.unfreeze()  # All is old now, so no kernel's first collection copies every page.
    sys.argv[1:], environment, folder = _await_fork()
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    sys.path.insert(0, os.getcwd())
    gc.enable()
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _become_kernels(sys.argv[1])
