"""Lets go of the runtimes at Jupyter's Shut Down."""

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
    """A note beside the connection file carries the names of those runtimes through a restart."""

    def __init__(self, context: NotebookContext, connection_file: Path) -> None:
        self._context, self._manager = context, context.manager
        self._note = connection_file.with_suffix(".restarted")
        self._used: set[str] = set()  # The names of the runtimes that cells have used.
        with logged(OSError, ValueError):
            self._used = set(json.loads(self._note.read_bytes())["used"])
            self._note.unlink()

    def install(self, kernel: Any) -> None:
        shut_down = kernel.do_shutdown

        def shut_down_and_let_go(restart: bool) -> Any:
            thread = threading.Thread(target=self._on_shutdown, args=(restart,), daemon=True)
            reply = shut_down(restart)
            thread.start()
            thread.join(_SHUTDOWN_SECONDS)
            return reply

        kernel.do_shutdown = shut_down_and_let_go
        self._context.before_cell.append(self._note_use)

    def _note_use(self, options: Namespace, listener: Listener) -> None:
        self._used.add(options.runtime)

    def _on_shutdown(self, restart: bool) -> None:
        if restart:
            self._note.write_text(json.dumps({"used": sorted(self._used)}))
            return
        for runtime in self._used:
            with logged(ColabPersistError):
                self._manager.leave(runtime=runtime)
