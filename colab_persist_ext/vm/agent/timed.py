"""Keeps the variables in timed checkpoints current, between cells and during them."""

import asyncio
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from colab_persist_ext.base.logs import logged
from colab_persist_ext.errors import ColabPersistError
from colab_persist_ext.protocol import calls
from colab_persist_ext.protocol.layout import Layout
from colab_persist_ext.protocol.records import Variables
from colab_persist_ext.vm.agent.loop_turns import stack_of
from colab_persist_ext.vm.agent.module_values import is_users_file
from colab_persist_ext.vm.agent.namespace import Namespace
from colab_persist_ext.vm.agent.running_locals import locals_of
from colab_persist_ext.vm.agent.safe_points import SafePoints
from colab_persist_ext.vm.agent.threads import MainThread
from colab_persist_ext.vm.capture_thread import alarm_paused
from colab_persist_ext.vm.captures import CaptureFiles, CapturePace
from colab_persist_ext.vm.link import Link
from colab_persist_ext.vm.loops import runs
from colab_persist_ext.vm.reduction import Routine, explain
from colab_persist_ext.vm.values import NamespaceReport, NotOnHubError, Snapshot

_LOOK_SECONDS, _IDLE_LOOK_SECONDS = 0.05, 0.4
# The results of a longer cell are captured at once, before the next cell can put them at risk.
_PRECIOUS_SECONDS = 1
_PATIENCE_PER_INTERVAL = 4


class TimedCaptures:
    """A thread notices that a capture is due, and takes it while the cell stands still."""

    def __init__(
        self, layout: Layout, project: str, namespace: Namespace, are_held: Callable[[], bool]
    ) -> None:
        self._are_held = are_held  # Whether the saved variables must stay, for a retry.
        self._layout, self._project, self._namespace = layout, project, namespace
        self._capture_files = CaptureFiles(layout, project)
        self._pace = CapturePace(self._capture_files)
        self._link = Link(layout)
        self._loop = asyncio.get_running_loop()
        self.safe_points = SafePoints(self._is_users, self._arrive)
        self._main = MainThread(self._seek)
        self._is_changed = threading.Event()
        self._is_capturing = False
        self._cell_began: float | None = None
        self._unsaved_seconds = 0.0
        self._sought_at: float | None = None

    def install(self) -> None:
        runs.followers.append(self._follow_loop)
        threading.Thread(target=self._watch, name="colab-persist-watcher", daemon=True).start()

    @contextmanager
    def during_cell(self, job: str | None) -> Iterator[None]:
        self.after_cell()  # In case this cell arrived before the last one was captured.
        self._namespace.session.note_thread()
        self._cell_began = time.monotonic()
        self.safe_points.begin_cell()
        self._is_changed.set()
        try:
            yield
        finally:
            self._unsaved_seconds += time.monotonic() - self._cell_began
            self._cell_began = self._sought_at = None
            self.safe_points.give_up()
            runs.end_cell(job)

    def after_cell(self) -> None:
        """Capture costly results now, since the next cell may never come to a safe point."""
        seconds = self._unsaved_seconds
        if (
            self._cell_began is None
            and seconds > _PRECIOUS_SECONDS
            and self._pace.is_worth_a_pause(seconds)
        ):
            with logged(KeyboardInterrupt):
                self._pause(None)

    def catch_up(self, have_changed: bool) -> None:
        """Bring the saved variables up to date, between cells."""
        if have_changed or self._is_changed.is_set():
            self._pause(None)
        self._pace.wait()

    @contextmanager
    def held_off(self) -> Iterator[None]:
        """Hold off timed captures, for a save or a load that the supervisor has asked for."""
        self._is_changed.clear()
        self._pace.wait()
        self._unsaved_seconds = 0
        yield

    def _watch(self) -> None:
        while self._is_changed.wait():
            time.sleep(_LOOK_SECONDS if self._cell_began else _IDLE_LOOK_SECONDS)
            if self._is_capturing or not self._pace.is_due:
                continue
            if self._cell_began is None:
                self._loop.call_soon_threadsafe(self._capture_if_idle)
            elif self._main.is_call_pending:
                self._capture_if_asleep()
            elif not self._sought_at or time.monotonic() > self._sought_at + self._patience():
                self._main.request_call()

    def _patience(self) -> float:
        return self._namespace.policy.checkpoint_seconds / _PATIENCE_PER_INTERVAL

    def _seek(self, frame: FrameType) -> None:
        if self._cell_began and self._pace.is_due and not self._is_capturing:
            is_impatient, self._sought_at = self._sought_at is not None, time.monotonic()
            if self._namespace.policy.save_variables:
                self.safe_points.seek(frame, is_impatient)

    def _arrive(self, frame: FrameType) -> None:
        if not runs.is_saving():
            self._pause(frame)

    def _capture_if_idle(self) -> None:
        if self._cell_began is None and self._is_changed.is_set() and self._pace.is_due:
            # No cell is running, so an interrupt has nothing to stop.
            with logged(KeyboardInterrupt):
                self._pause(None)

    def _capture_if_asleep(self) -> None:
        """Capture from this thread if the cell is blocked in one long call, such as a sleep."""
        with self._main.held() as frame:
            is_free = not (self._is_capturing or runs.is_saving())
            if frame and is_free and self.safe_points.is_outside_loops(frame):
                self._capture({}, stood_still=lambda: not self._main.has_escaped)

    def _follow_loop(self) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and self._pace.is_due and not self._is_capturing:
            self.safe_points.give_up()
            self._pause(sys._getframe())

    def _pause(self, frame: FrameType | None) -> None:
        """Capture from the main thread. `frame` is where the cell is, or None between cells."""
        if frame is None:
            self._is_changed.clear()
        self._is_capturing = True
        try:
            with alarm_paused():
                self._namespace.session.note_thread()
                self._capture(frame and locals_of(filter(self._is_users, stack_of(frame)[::-1])))
        except BaseException:  # An interrupt, or what a signal handler of the cell's has raised.
            self._is_changed.set()
            raise
        finally:
            self._is_capturing = False

    def _capture(
        self,
        running_locals: dict[str, object] | None,
        stood_still: Callable[[], bool] = lambda: True,
    ) -> None:
        if self._are_held():
            self._is_changed.set()
            self._sought_at = None
            if self._cell_began:  # Its loop keeps the work, so the variables are not overdue.
                as_good_as_new = Variables(saved_at=time.time())
                with self._pace.pausing():
                    self._pace.write(lambda: self._report(as_good_as_new, None))
            return
        self._unsaved_seconds, self._sought_at = 0, None
        if not self._namespace.policy.save_variables:
            return
        ticket = self._claim()
        with self._pace.pausing():
            outcome = self._namespace.capture(running_locals, stood_still)
        if not isinstance(outcome, Snapshot):
            why = explain(outcome)
            self._pace.write(lambda: self._report(None, why))
        elif stood_still():
            self._pace.write(lambda: self._write(outcome, ticket))
        else:
            outcome.discard()

    def _write(self, snapshot: Snapshot, ticket: bytes) -> None:
        try:
            snapshot.write()
            with self._capture_files.answering():
                if not ticket or ticket != self._claim() or self._are_held():
                    return snapshot.discard()
                snapshot.commit()
        except NotOnHubError:
            self._pace.owe_another()
            self._is_changed.set()
        except (ColabPersistError, OSError) as error:
            self._report(None, str(error))
        else:
            self._report(_without_routine(snapshot.report), None)

    def _claim(self) -> bytes:
        """A token that a rollback or a restart changes, so that a late write cannot undo them."""
        files = self._layout.generation(self._project), self._layout.kernel_record(self._project)
        with suppress(FileNotFoundError):
            return b"".join(file.read_bytes() for file in files)
        return b""

    def _report(self, variables: Variables | None, failure: str | None) -> None:
        with logged(ColabPersistError):
            self._link.call(calls.NoteCapture(self._project, variables, failure))

    def _is_users(self, frame: FrameType) -> bool:
        if frame.f_globals is self._namespace.variables:
            return True
        return is_users_file(frame.f_code.co_filename, self._layout.content)


def _without_routine(report: NamespaceReport) -> Variables:
    """The report without its expected remarks. The rest are worth a warning in the running cell."""
    fields = vars(report).copy()
    for name in ("skipped", "missing_parts", "caveats"):
        fields[name] = {path: why for path, why in fields[name].items() if type(why) is not Routine}
    return Variables(**fields)
