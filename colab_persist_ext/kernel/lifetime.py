"""What Jupyter's Restart and Shut Down mean for the remote kernel."""

import json
import threading
from argparse import Namespace
from pathlib import Path
from typing import Any

from colab_persist_ext.base.logs import logged
from colab_persist_ext.errors import ColabPersistError
from colab_persist_ext.events import Listener
from colab_persist_ext.notebook.context import NotebookContext

# Jupyter kills this process 2.5 s after a shutdown request. If the runtime has not heard from us by
# then, its idle limit releases it.
_SHUTDOWN_SECONDS = 2


class KernelLifetime:
    """Restart gives the project a fresh remote kernel, and Shut Down lets go of the runtimes.

    A restart starts a new process with the same connection file, so a note beside that file tells
    the new process what to do.
    """

    def __init__(self, context: NotebookContext, connection_file: Path) -> None:
        self._context, self._manager = context, context.manager
        self._note = connection_file.with_suffix(".restarted")
        self._used: set[str] = set()  # The names of the runtimes that cells have used.
        self._wants_fresh = False
        with logged(OSError, ValueError):
            note = json.loads(self._note.read_bytes())
            self._used, self._wants_fresh = set(note["used"]), note["wants_fresh"]
            self._note.unlink()

    def install(self, kernel: Any) -> None:
        shut_down = kernel.do_shutdown

        def shut_down_and_let_go(restart: bool) -> Any:
            thread = threading.Thread(target=self._on_shutdown, args=(restart,), daemon=True)
            reply = shut_down(restart)
            thread.start()
            thread.join(_SHUTDOWN_SECONDS)
            return reply

        kernel.do_shutdown, self._context.before_cell = shut_down_and_let_go, self._before_cell

    def _before_cell(self, options: Namespace, listener: Listener) -> None:
        self._used.add(options.runtime)
        if self._wants_fresh and options.in_content:
            where = {"project": options.project, "runtime": options.runtime, "listener": listener}
            self._manager.start(options.hardware, wait=options.wait, **where)
            self._manager.restart(fresh=True, **where)
            self._wants_fresh = False

    def _on_shutdown(self, restart: bool) -> None:
        if restart:
            # A cell that goes on as a job must not lose its results to the restart.
            note = {"used": sorted(self._used), "wants_fresh": not self._context.is_in_cell}
            self._note.write_text(json.dumps(note))
            return
        for runtime in self._used:
            with logged(ColabPersistError):
                self._manager.leave(runtime=runtime)
