"""How a kernel or a script gets its values into a timed checkpoint, while it goes on working.

The supervisor asks by touching a file. The process takes a snapshot at its next safe point, and
writes it in the background. Its commit and the supervisor's save take turns, by a lock.
"""

import fcntl
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from colab_persist_ext.base.logs import logged
from colab_persist_ext.protocol.layout import Layout
from colab_persist_ext.protocol.terms import Terms
from colab_persist_ext.vm.lasting_files import LastingFiles

if TYPE_CHECKING:
    from colab_persist_ext.vm.values import Limits

_WORK_PER_PAUSE = 30  # So that snapshots take at most about 3% of a loop's time.


class CaptureFiles:
    """The files through which the supervisor and one project's processes arrange captures."""

    def __init__(self, layout: Layout, project: str) -> None:
        self._layout, self._folder = layout, layout.project(project)

    def ask(self) -> None:
        self._touch("asked")

    @property
    def asked_at(self) -> int:
        return self._time_of("asked")

    @property
    def answered_at(self) -> int:
        return self._time_of("answered")

    def limits(self, secrets: Collection[str] = ()) -> "Limits":
        from colab_persist_ext.vm.values import Limits

        policy = Terms(self._layout.setup).policy
        size = policy.max_variables_gib
        lasting = LastingFiles(self._layout, self._folder.name, policy.exclude)
        return Limits(size and size * 2**30, secrets, policy.refer_to_hub, lasting)

    def new_staging(self) -> Path:
        return self._folder / "staging" / os.urandom(4).hex()

    @contextmanager
    def holding_state(self) -> Iterator[None]:
        """Keep all other processes from writing to the project's state folder."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with (self._folder / "state.lock").open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # A forked worker may have the file open too.

    @contextmanager
    def answering(self) -> Iterator[None]:
        with self.holding_state():
            yield
            self._touch("answered")

    def _touch(self, name: str) -> None:
        with logged(OSError):
            (self._folder / name).touch()

    def _time_of(self, name: str) -> int:
        with suppress(FileNotFoundError):
            return (self._folder / name).stat().st_mtime_ns
        return 0


class CapturePace:
    """When one process owes a snapshot, and the thread that writes its last one."""

    def __init__(self, files: CaptureFiles) -> None:
        self._capture_files = files
        self._seen = files.asked_at
        self._rest_until = 0.0
        self._writer: threading.Thread | None = None
        self.last_pause = 0.0
        self.is_pausing = False

    @property
    def is_rested(self) -> bool:
        is_writing = self._writer and self._writer.is_alive()
        return not is_writing and time.monotonic() >= self._rest_until

    @property
    def is_due(self) -> bool:
        return self.is_rested and self._capture_files.asked_at != self._seen

    def owe_another(self) -> None:
        """Make a capture due again, since the last one came to nothing."""
        self._seen = -1

    def is_worth_a_pause(self, work_seconds: float) -> bool:
        return work_seconds > _WORK_PER_PAUSE * self.last_pause

    @contextmanager
    def pausing(self) -> Iterator[None]:
        """Time the taking of a snapshot, and rest for thirty times as long afterwards."""
        began, self._seen = time.monotonic(), self._capture_files.asked_at
        self.wait()
        try:
            self.is_pausing = True
            yield
        finally:
            self.is_pausing = False
            self.last_pause = time.monotonic() - began
            self._rest_until = began + _WORK_PER_PAUSE * self.last_pause

    def write(self, work: Callable[[], None]) -> None:
        self._writer = threading.Thread(target=work, name="colab-persist-writer")
        self._writer.start()

    def wait(self) -> None:
        if self._writer:
            self._writer.join()
