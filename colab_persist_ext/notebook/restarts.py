"""Makes Jupyter's Restart give the project a fresh remote kernel, as it gives a local one."""

from argparse import Namespace
from pathlib import Path

from colab_persist_ext.base.logs import logged
from colab_persist_ext.events import Listener
from colab_persist_ext.manager.session import SessionManager


class Restarts:
    """The next process gets the same connection file, so a note beside that tells it what to do."""

    def __init__(self, manager: SessionManager, connection_file: Path) -> None:
        self._manager, self._note = manager, connection_file.with_suffix(".start-afresh")
        self._is_owed = self._note.exists()
        self._saves_first = True

    def note_restart(self) -> None:
        with logged(OSError):
            self._note.touch()

    def before_cell(self, options: Namespace, listener: Listener) -> None:
        if not (self._is_owed and options.in_content):
            return
        where = {"project": options.project, "runtime": options.runtime, "listener": listener}
        self._manager.start(options.hardware, wait=options.wait, **where)
        # One try only: the restart may be meant to get rid of variables that cannot be saved.
        save_first, self._saves_first = self._saves_first, False
        self._manager.restart(fresh=True, save_first=save_first, **where)
        self._is_owed = False
        self._note.unlink(missing_ok=True)
