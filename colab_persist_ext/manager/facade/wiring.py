"""What all of the manager's calls share: its parts, checked settings, and a log of each call."""

import functools
import inspect
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, TypeVar

from colab_persist_ext.base import waits
from colab_persist_ext.base.locks import Lock, Rank
from colab_persist_ext.base.logs import timed
from colab_persist_ext.events import Listener, ignore, warning
from colab_persist_ext.manager.arguments import (
    StrPath,
    as_hardware,
    check_name,
    check_positive,
    is_notebook,
    local_path,
    project_named_after,
)
from colab_persist_ext.manager.folder_manager import FolderManager
from colab_persist_ext.manager.lifecycle.runtimes import Target
from colab_persist_ext.manager.parts import Parts
from colab_persist_ext.manager.settings import LOCATING, stray_variables
from colab_persist_ext.manager.transfers.private_files import PrivateFiles
from colab_persist_ext.providers.hardware import Hardware

T = TypeVar("T")
_POLLS = ("complete", "glance", "granted", "inspect", "job_log", "known_job", "send_comm")
_log = logging.getLogger(__name__)


class Wiring(FolderManager):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._wiring = Lock(Rank.SETTINGS)  # Owns the next two.
        self._current: Parts | None = None
        self._strays = stray_variables(self.trait_names(config=True))

    def close(self) -> None:
        """Disconnect. Runtimes stay up, and release themselves when idle."""
        with self._wiring:
            if self._current:
                self._current.close()
                self._current = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def project_for(self, path: StrPath, *, cell_id: str = "", listener: Listener = ignore) -> str:
        """The project of a notebook or a folder: the one that is set, or else one of its name.

        Two notebooks of one name get two projects, and a renamed one keeps its own. The id of one
        of its cells helps with that while the notebook is unsaved.
        """
        configured, place = self._project(None), local_path(path)
        if self._is_set("project"):
            return configured
        if is_notebook(place):
            return self._parts.naming.project_of(place, cell_id, listener)
        return project_named_after(place)

    def _for_work(self, listener: Listener) -> Parts:
        """For a call that starts something, which needs every setting to be right."""
        with self._wiring:
            self._require()
        return self._for_rescue(listener)

    def _for_rescue(self, listener: Listener, *needed: str, revives: bool = True) -> Parts:
        """For a call that saves, fetches, looks or stops, which needs few settings to be right.

        One that ends work `revives` no watcher, which might just then start that work again.
        """
        with self._wiring:
            self._require(*LOCATING, *needed)
            warnings = [*self._strays, *self._fault_warnings()]
            if listener is not ignore:
                self._strays = []  # They block nothing, so once is enough.
        for text in warnings:
            listener(warning("bad_setting", text))
        parts = self._parts
        if revives:
            parts.handover.revive()
        return parts

    def _fault_warnings(self) -> list[str]:
        with self._wiring:
            return [
                f"{fault} No new work starts until it is right."
                for fault in self._faults().values()
            ]

    @property
    def _parts(self) -> Parts:
        with self._wiring:
            self._require(*LOCATING)
            wanted = self.provider, self._provider_options
            if self._current is None or self._current.made_for != wanted:
                self.close()
                self._current = Parts(self)
            return self._current

    def _target(
        self,
        runtime: str,
        project: str | None,
        hardware: Hardware | str | None = None,
        start: bool = False,
        kernel: bool = False,
        wait: float = 0,
    ) -> Target:
        check_positive("The time to wait", wait or None)
        wanted = None if hardware is None else as_hardware(hardware)
        return Target(
            check_name("runtime", runtime), self._project(project), wanted, start, kernel, wait=wait
        )

    def _public_path(self, path: StrPath) -> Path:
        """A local path, unless it holds credentials or anything else that must stay here."""
        PrivateFiles(self).refuse(found := local_path(path))
        return found


def narrated(calls: type[T]) -> type[T]:
    """Have each public method of a class log its duration, and tell its `listener` of any wait."""

    def narrate(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any, **options: Any) -> Any:
            listener = options.get("listener", ignore)
            is_a_poll = method.__name__ in _POLLS
            with timed(_log, f"The call {method.__name__}", is_a_poll), waits.told_to(listener):
                return method(*args, **options)

        return call

    for name, member in list(vars(calls).items()):
        if inspect.isfunction(member) and not name.startswith("_"):
            setattr(calls, name, narrate(member))
    return calls
