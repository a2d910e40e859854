"""What the loops of one thread share while a cell or a job runs."""

import hashlib
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from colab_persist_ext.protocol.courses import live_file
from colab_persist_ext.protocol.layout import Layout
from colab_persist_ext.protocol.terms import Terms
from colab_persist_ext.vm.capture_thread import CaptureRunner, alarm_paused
from colab_persist_ext.vm.captures import CaptureFiles, CapturePace
from colab_persist_ext.vm.loops import folders
from colab_persist_ext.vm.loops.logbook import Logbook
from colab_persist_ext.vm.reduction import Guard

if TYPE_CHECKING:
    from colab_persist_ext.vm.loops.progress import Progress

T = TypeVar("T")

_FREE_SECONDS, _SHARE = 3, 0.03  # The time that the starts and ends of repeated loops may cost.

followers: list[Callable[[], None]] = []
"""Called at each save. Variables that are captured at the same moment share its stored bytes."""
trial: list[object] = []
"""What tells this process from others with the same command line, such as a sweep's trials."""
_runs: dict[tuple[str, str], "Run"] = {}


class Run:
    def __init__(self, layout: Layout, project: str, id: str, scope: str) -> None:
        self.capture_files = CaptureFiles(layout, project)
        self.pace = CapturePace(self.capture_files)
        self.policy = Terms(layout.setup).policy
        self.logbook = Logbook(live_file(layout, project, id))
        loops = layout.loops(project)
        self.folder = folders.running(loops, id) / scope
        scopes = (run / scope for run in folders.cut_off_runs(loops))
        self.cut_off_scopes = [folder for folder in scopes if folder.exists()]
        """The folders that this thread had in runs which were cut off, newest first."""
        self.active: list[Progress] = []  # The loops that are running, outermost first.
        self.starts: Counter[str] = Counter()  # Of each outermost loop.
        self.has_diverged = False  # Whether an edit has made a loop start afresh.
        self.repeated_bytes = 0  # Kept for the ends of loops that had run before.
        self.unkept_seconds = 0.0  # Spent in finished loops that a retry would run again.
        self._began, self._overhead = time.monotonic(), 0.0
        self._said: set[str] = set()

    @property
    def can_afford_more(self) -> bool:
        return self._overhead < _FREE_SECONDS + _SHARE * (time.monotonic() - self._began)

    @contextmanager
    def counting_overhead(self, counts: bool) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._overhead += counts * (time.monotonic() - began)

    def on_another_thread(self, work: Callable[[Guard], T]) -> T | BaseException:
        """Work on another thread, where no exception that is meant for the program can land."""
        is_main = threading.current_thread() is threading.main_thread()
        with alarm_paused() if is_main else nullcontext():
            # In a tuple, since `None` would pass for an attempt that was given up.
            outcome = CaptureRunner().take(
                lambda guard: (work(guard),), self.policy.variable_seconds
            )
        return outcome if isinstance(outcome, BaseException) else outcome[0]

    def say(self, text: str) -> None:
        """Each thing once."""
        if text not in self._said:
            self._said.add(text)
            sys.stdout.flush()
            print(f"resumable: {text}", file=sys.stderr, flush=True)


def current() -> Run:
    """This thread's, in this cell or script."""
    is_cell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    program = [] if is_cell else [os.path.basename(sys.argv[0]), *sys.argv[1:]]
    who = [program, os.environ.get("RANK"), threading.current_thread().name, *trial]
    if (processes := sys.modules.get("multiprocessing")) and processes.parent_process():
        who.append(processes.current_process().name)
    scope = hashlib.sha256(repr(tuple(who)).encode()).hexdigest()[:12]
    id, project = os.environ["COLAB_RUN_ID"], Path(os.environ["COLAB_STATE"]).parent
    if (id, scope) not in _runs:
        _runs[id, scope] = Run(Layout(project.parents[2]), project.name, id, scope)
    return _runs[id, scope]


def is_saving() -> bool:
    """Whether a loop is copying its state, for which a library's objects may be altered."""
    return any(run.pace.is_pausing for run in list(_runs.values()))


def end_cell(lasting_run: str | None) -> None:
    """Before the supervisor decides what becomes of its folder. A notebook's run goes on."""
    for id, scope in list(_runs):
        _runs[id, scope].pace.wait()
        if id != lasting_run:
            del _runs[id, scope]
