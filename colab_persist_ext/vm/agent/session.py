"""What a kernel has besides variables: its directory, paths, environment and libraries' settings.

Each is one named entry of plain data, which holds only what differs from a new kernel's. The names
and the data are a stored format.
"""

import importlib
import logging
import logging.handlers
import os
import re
import sys
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NoReturn

from colab_persist_ext.base.logs import logged
from colab_persist_ext.protocol.layout import Layout
from colab_persist_ext.vm import libraries
from colab_persist_ext.vm.agent import module_values
from colab_persist_ext.vm.reduction import UnfitError

_SECRET_NAME = re.compile(r"(?i)SECRET|PASSW|(TOKEN|KEY|AUTH|_PWD|_PAT)($|_)")
_SECRET_URL = re.compile(r"://[^/\s]+@")
_ROTATION = ("maxBytes", "backupCount")


class _Withheld:
    def __reduce__(self) -> NoReturn:
        raise UnfitError("it looks like a secret")


def _library_settings(per_thread: bool) -> dict[str, object]:
    found: dict[str, object] = {}
    for package, settings in libraries.settings_in_use().items():
        if settings.are_per_thread == per_thread:
            with logged(Exception):  # It may be half imported.
                found[f"{package} settings"] = settings.read(sys.modules[package])
    return found


class KernelSession:
    def __init__(
        self, shell: Any, layout: Layout, project: str, ours: Callable[[], Collection[str]]
    ) -> None:
        """`ours` names the environment variables that come from us, and not from a cell."""
        self._shell, self._ours, self._layout, self._project = shell, ours, layout, project
        self._environment = dict(os.environ)
        self._path = set(sys.path)
        self._extensions = set(shell.extension_manager.loaded)
        self._handlers = set(logging.root.handlers)
        # These paths differ between runtimes, so entries hold the marks in their place.
        self._places = {"{content}": str(layout.content), "{tmp}": tempfile.gettempdir()}
        self._appliers: dict[str, Callable[[Any], object]] = {
            "working directory": lambda path: os.chdir(self._here(path)),
            "sys.path": self._apply_path,
            "extensions": lambda names: list(map(shell.extension_manager.load_extension, names)),
            "logging": self._apply_logging,
        }
        self._per_thread: dict[str, object] = {}
        self.restored: dict[str, object] = {}

    def note_thread(self) -> None:
        """Read the settings that only the cell's own thread can see, for the next `entries`."""
        self._per_thread = _library_settings(per_thread=True)

    def entries(self) -> dict[str, object]:
        """The session's entries, in the order in which they must be applied."""
        found: dict[str, object] = {}
        workspace = self._layout.folder(self._project)
        with logged(OSError):  # The working directory may be on a mount that has gone.
            if Path.cwd() != workspace:
                found["working directory"] = self._portable(os.getcwd())
        for name in sorted({*os.environ, *self._environment} - {*self._ours()}):
            value, before = os.environ.get(name), self._environment.get(name)
            if value != before:
                is_secret = value and (_SECRET_NAME.search(name) or _SECRET_URL.search(value))
                found[f"${name}"] = (
                    _Withheld() if is_secret else value and self._portable(value, before)
                )
        ours = self._usual_path()
        first = next((n for n, path in enumerate(sys.path) if path in self._path), 0)
        added = [
            (n < first, self._portable(str(p))) for n, p in enumerate(sys.path) if p not in ours
        ]
        optional: dict[str, object] = {
            "sys.path": added,
            "extensions": sorted(self._shell.extension_manager.loaded - self._extensions),
            "logging": self._logging(),
        }
        optional |= sorted((_library_settings(per_thread=False) | self._per_thread).items())
        found |= {name: entry for name, entry in optional.items() if entry}
        return found | {
            f"values of {name}": entry for name, entry in module_values.assigned_values()
        }

    def start_over(self) -> None:
        """Before a rollback: take back what cells did to the environment and to `sys.path`."""
        for name, entry in self.entries().items():
            if name.startswith("$") and not isinstance(entry, _Withheld):
                os.environ.pop(name[1:], None)
                if name[1:] in self._environment:
                    os.environ[name[1:]] = self._environment[name[1:]]
        sys.path[:] = [path for path in sys.path if path in self._usual_path()]

    def not_as_restored(self) -> list[str]:
        """After a rollback: the entries that a kernel cannot take back, such as an extension."""
        self.note_thread()
        return [
            name
            for name, entry in self.entries().items()
            # A library that the load imports may set environment variables of its own.
            if entry != self.restored.get(name) and not name.startswith("$")
        ]

    def apply(self, name: str, entry: Any) -> None:
        if name.startswith("$"):
            os.environ.pop(name[1:], None)
            if entry is not None:
                os.environ[name[1:]] = self._here(entry, self._environment.get(name[1:], ""))
        elif name.startswith("values of "):
            module_values.assign(name.removeprefix("values of "), entry)
        elif name.endswith(" settings"):
            libraries.settings_of(name.removesuffix(" settings")).apply(entry)
        else:
            self._appliers[name](entry)
        self.restored[name] = entry

    def _usual_path(self) -> set[str]:
        workspace = self._layout.folder(self._project)
        return {*self._path, str(workspace), str(workspace / "src")}

    def _portable(self, text: str, before: str | None = None) -> str:
        if before and f"{os.pathsep}{before}{os.pathsep}" in f"{os.pathsep}{text}{os.pathsep}":
            text = text.replace(before, "{before}", 1)
        for mark, place in self._places.items():
            text = re.sub(rf"(?<![\w/]){re.escape(place)}(?![\w.-])", mark, text)
        return text

    def _here(self, text: str, before: str = "") -> str:
        for mark, place in (self._places | {"{before}": before}).items():
            text = text.replace(mark, place)
        return text

    def _apply_path(self, added: list[tuple[bool, str]]) -> None:
        new = [(is_first, self._here(path)) for is_first, path in added]
        new = [(is_first, path) for is_first, path in new if path not in sys.path]
        sys.path[:0] = [path for is_first, path in new if is_first]
        sys.path += [path for is_first, path in new if not is_first]
        importlib.invalidate_caches()

    def _logging(self) -> dict[str, Any]:
        """The set-up of the root logger and of those with a file. Libraries set up the rest."""
        found = {}
        for logger in (logging.root, *logging.root.manager.loggerDict.copy().values()):
            if isinstance(logger, logging.Logger):
                handlers = [h for h in map(self._describe, logger.handlers) if h]
                is_set = handlers or logger.level != logging.WARNING
                if is_set if logger is logging.root else any("file" in h for h in handlers):
                    found[logger.name] = logger.level, logger.propagate, handlers
        return found

    def _describe(self, handler: Any) -> dict[str, Any] | None:
        where: dict[str, Any]
        if type(handler) in (logging.FileHandler, logging.handlers.RotatingFileHandler):
            where = {name: getattr(handler, name, 0) for name in _ROTATION}
            where |= {"file": self._portable(handler.baseFilename), "encoding": handler.encoding}
        elif type(handler) is logging.StreamHandler and handler not in self._handlers:
            where = {"stream": "stdout" if handler.stream is sys.stdout else "stderr"}
        else:
            return None
        layout = handler.formatter or logging.Formatter()
        styles = {logging.StrFormatStyle: "{", logging.StringTemplateStyle: "$"}
        style = styles.get(type(layout._style), "%")
        return where | {"level": handler.level, "format": (layout._fmt, layout.datefmt, style)}

    def _apply_logging(self, loggers: dict[str, Any]) -> None:
        for name, (level, propagates, handlers) in loggers.items():
            logger = logging.getLogger(name)
            logger.setLevel(level)
            logger.propagate = propagates
            for wanted in handlers:
                if wanted in map(self._describe, logger.handlers):
                    continue
                handler: logging.Handler
                if "file" in wanted:  # It appends, whatever mode it first had.
                    options = {name: wanted[name] for name in (*_ROTATION, "encoding")}
                    handler = logging.handlers.RotatingFileHandler(
                        self._here(wanted["file"]), **options
                    )
                else:
                    handler = logging.StreamHandler(getattr(sys, wanted["stream"]))
                handler.setLevel(wanted["level"])
                handler.setFormatter(logging.Formatter(*wanted["format"]))
                logger.addHandler(handler)
