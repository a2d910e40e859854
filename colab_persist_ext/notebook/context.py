"""What the magics know of their notebook: where it is, and the defaults that it has chosen."""

import os
import threading
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from colab_persist_ext.errors import InvalidRequestError
from colab_persist_ext.events import Event, Listener
from colab_persist_ext.manager.arguments import check_name, is_notebook
from colab_persist_ext.manager.results import Caller
from colab_persist_ext.manager.session import SessionManager
from colab_persist_ext.notebook.restarts import Restarts
from colab_persist_ext.presentation.flags import hardware_of, retries_of, wait_of


class NotebookContext:
    """Keeps the defaults in layers, one for each magic that sets them. The latest layer wins."""

    def __init__(self, shell: Any, manager: SessionManager) -> None:
        self._shell, self.manager = shell, manager
        self._folder = Path.cwd()
        self._layers: dict[str, dict[str, Any]] = {}
        self.is_automatic = False  # Whether every cell is remote.
        self.is_in_cell = False  # Whether a remote cell is running now.
        self.closing = threading.Event()
        self.before_cell: list[Callable[[Namespace, Listener], None]] = [self._tell_of_project]
        self._untold: list[Event] = []  # What came up as the project's name was looked for.

    @property
    def caller(self) -> Caller:
        """The notebook that is calling. VS Code and Jupyter each name it in their own way."""
        said = self._shell.user_ns.get("__vsc_ipynb_file__") or os.environ.get(
            "JPY_SESSION_NAME", ""
        )
        path, number = Path(str(said)), self._shell.displayhook.prompt_count
        if path.is_absolute() and path.is_file():  # It is not, once the notebook is renamed.
            self._folder = path.parent
        closing = self.closing if hasattr(self._shell, "kernel") else None
        return Caller(self._folder, path.name if is_notebook(path) else None, number, closing)

    @property
    def defaults(self) -> dict[str, Any]:
        chosen: dict[str, Any] = {"runtime": "default", "hardware": None, "source": None}
        chosen |= {"wait": 0, "retries": 0}
        for layer in self._layers.values():
            chosen |= layer
        if "project" not in chosen and self.is_automatic:
            chosen["project"] = self.manager.project_for(
                self.caller.place, cell_id=self._cell_id(), listener=self._untold.append
            )
        secrets = [name for layer in self._layers.values() for name in layer.get("secret", ())]
        return {"project": None} | chosen | {"secret": secrets}

    def choose(self, layer: str, options: Namespace) -> None:
        """Check the options of a magic that sets defaults, and make them its layer."""
        for kind in ("project", "runtime"):
            if (name := getattr(options, kind)) is not None:
                check_name(kind, name)
        source = options.source and Path(options.source).expanduser().resolve()
        if source and not source.is_dir():
            raise InvalidRequestError(
                f"{source} is not a folder. Give --source a project's folder."
            )
        chosen = {name: getattr(options, name) for name in ("project", "runtime", "secret")}
        retries = retries_of(options)
        chosen |= {
            "source": source,
            "wait": wait_of(options),
            "hardware": hardware_of(options, self.manager.accelerator),
        }
        chosen = {name: value for name, value in chosen.items() if value}
        self.set_layer(layer, chosen | ({} if retries is None else {"retries": retries}))

    def set_layer(self, layer: str, values: dict[str, Any]) -> None:
        self._layers.pop(layer, None)
        self._layers[layer] = values

    def fill(self, options: Namespace) -> None:
        """Complete `options` with the defaults.

        The default hardware applies only to the default runtime, and the default source and secrets
        only to the default project.
        """
        defaults, given = self.defaults, vars(options)
        is_same = {
            name: given.get(name) in (None, defaults[name]) for name in ("project", "runtime")
        }
        options.project_was_named = given.get("project") is not None or any(
            "project" in layer for layer in self._layers.values()
        )
        for name in is_same.keys() & given.keys():
            given[name] = defaults[name] if is_same[name] else given[name]
        if "gpu" in given:
            options.wait = wait_of(options) or defaults["wait"]
            options.asked_hardware = hardware_of(options, self.manager.accelerator)
            options.hardware = options.asked_hardware or (
                defaults["hardware"] if is_same["runtime"] else None
            )
        if "detach" in given and options.retries is None:
            # A detached cell's retry could not send its inputs again.
            is_barred = options.detach and given.get("inputs")
            options.retries = 0 if is_barred else defaults["retries"]
        if is_same["project"]:
            options.source = given.get("source") or defaults["source"]
            options.secret = [*given.get("secret", ()), *defaults["secret"]]
        options.in_content = self.is_automatic and is_same["project"]
        options.is_where_cells_go = options.in_content and is_same["runtime"]

    def watch_for_shutdown(self) -> None:
        """Set `closing` at a shutdown. Its request has its own thread, so a cell can notice."""
        if not (kernel := getattr(self._shell, "kernel", None)):
            return
        shut_down, restarts = kernel.do_shutdown, None
        if connection_file := getattr(kernel.parent, "abs_connection_file", None):
            restarts = Restarts(self.manager, Path(connection_file))
            self.before_cell.append(restarts.before_cell)

        def note_and_shut_down(restart: bool) -> Any:
            # A cell that goes on as a job must not lose its results to the restart.
            if restarts and restart and self.is_automatic and not self.is_in_cell:
                restarts.note_restart()
            self.closing.set()
            return shut_down(restart)

        kernel.do_shutdown = note_and_shut_down

    def _cell_id(self) -> str:
        kernel = getattr(self._shell, "kernel", None)
        return (
            str(kernel.get_parent("shell").get("metadata", {}).get("cellId", "")) if kernel else ""
        )

    def _tell_of_project(self, options: Namespace, listener: Listener) -> None:
        while self._untold:
            listener(self._untold.pop(0))
