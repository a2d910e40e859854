"""Keeps the variables in timed checkpoints current, between cells and during them."""

import asyncio
import inspect
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from colab_persist_ext.errors import ColabPersistError
from colab_persist_ext.logs import logged
from colab_persist_ext.protocol import calls
from colab_persist_ext.protocol.layout import Layout
from colab_persist_ext.protocol.records import Variables
from colab_persist_ext.vm.agent.module_values import is_users_file
from colab_persist_ext.vm.agent.namespace import Namespace
from colab_persist_ext.vm.agent.safe_points import SafePoints
from colab_persist_ext.vm.captures import CaptureDesk, CapturePace
from colab_persist_ext.vm.kernels import WAKE_SIGNAL
from colab_persist_ext.vm.link import Link
from colab_persist_ext.vm.loops import trail
from colab_persist_ext.vm.values import Snapshot
from colab_persist_ext.vm.values.reduction import explain

_LOOK_SECONDS, _IDLE_LOOK_SECONDS = 0.05, 0.4
_PRECIOUS_SECONDS = 1  # A cell that took longer is captured before the next one can endanger it.
_PATIENCE_PER_INTERVAL = 4


class TimedCaptures:
    """A thread notices that a capture is due, and has the kernel's main thread take it."""

    def __init__(self, layout: Layout, project: str, namespace: Namespace) -> None:
        self._layout, self._project, self._namespace = layout, project, namespace
        self._desk = CaptureDesk(layout, project)
        self._pace = CapturePace(self._desk)
        self._link = Link(layout)
        self._loop = asyncio.get_running_loop()
        self.safe_points = SafePoints(self._is_users, self._capture)
        self._is_changed = threading.Event()
        self._is_capturing = False
        self._cell_began: float | None = None
        self._unsaved_seconds = 0.0
        self._sought_at: float | None = None

    def install(self) -> None:
        signal.signal(WAKE_SIGNAL, self._on_signal)
        signal.siginterrupt(WAKE_SIGNAL, False)
        trail.followers.append(self._follow_loop)
        threading.Thread(target=self._watch, name="colab-persist-watcher", daemon=True).start()

    @contextmanager
    def during_cell(self, job: str | None) -> Iterator[None]:
        self.after_cell()  # If this cell came too soon for that.
        self._cell_began = time.monotonic()
        self.safe_points.begin_cell()
        self._is_changed.set()
        try:
            yield
        finally:
            self._unsaved_seconds += time.monotonic() - self._cell_began
            self._cell_began = self._sought_at = None
            self.safe_points.give_up()
            trail.end_cell(job)

    def after_cell(self) -> None:
        """The next cell may never come to a safe point, so costly results do not wait for one."""
        seconds = self._unsaved_seconds
        if (
            self._cell_began is None
            and seconds > _PRECIOUS_SECONDS
            and self._pace.is_worth_a_pause(seconds)
        ):
            self._capture(None)

    @contextmanager
    def standing_aside(self) -> Iterator[None]:
        """Around a save or a load that the supervisor has asked for."""
        self._is_changed.clear()
        self._pace.wait()
        self._unsaved_seconds = 0
        yield

    def _watch(self) -> None:
        while self._is_changed.wait():
            time.sleep(_LOOK_SECONDS if self._cell_began else _IDLE_LOOK_SECONDS)
            if self._is_capturing:  # It gives a variable up once that has hung for long enough.
                time.sleep(1)
            elif not self._pace.is_due:
                continue
            elif self._cell_began is None:
                self._loop.call_soon_threadsafe(self._capture_if_idle)
                continue
            elif self._sought_at and time.monotonic() < self._sought_at + self._patience():
                continue
            if callable(signal.getsignal(WAKE_SIGNAL)):
                signal.pthread_kill(threading.main_thread().ident or 0, WAKE_SIGNAL)

    def _patience(self) -> float:
        return self._namespace.policy.checkpoint_seconds / _PATIENCE_PER_INTERVAL

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if frame and self._cell_began and self._pace.is_due and not self._is_capturing:
            is_impatient, self._sought_at = self._sought_at is not None, time.monotonic()
            if self._namespace.policy.save_variables:
                self.safe_points.seek(frame, is_impatient)

    def _capture_if_idle(self) -> None:
        if self._cell_began is None and self._is_changed.is_set() and self._pace.is_due:
            self._capture(None)

    def _follow_loop(self) -> None:
        if threading.current_thread() is threading.main_thread() and self._pace.is_due:
            self.safe_points.give_up()
            self._capture(sys._getframe())

    def _capture(self, frame: FrameType | None) -> None:
        """`frame` is where the running cell stands, if one runs."""
        if frame is None:
            self._is_changed.clear()
        self._unsaved_seconds, self._sought_at = 0, None
        if not self._namespace.policy.save_variables:
            return
        self._is_capturing, ticket = True, self._claim()
        try:
            with self._pace.pausing():
                snapshot = self._namespace.snapshot(self._locals(frame) if frame else None)
        except KeyboardInterrupt:
            self._is_changed.set()
            if frame:
                raise
        except Exception as error:
            self._report(None, explain(error))
        else:
            self._pace.write(lambda: self._write(snapshot, ticket))
        finally:
            self._is_capturing = False

    def _write(self, snapshot: Snapshot, ticket: bytes) -> None:
        try:
            snapshot.write()
            with self._desk.answering():
                if not ticket or ticket != self._claim():
                    return snapshot.discard()
                snapshot.commit()
        except (ColabPersistError, OSError) as error:
            self._report(None, str(error))
        else:
            self._report(Variables(**vars(snapshot.report)), None)

    def _claim(self) -> bytes:
        """It changes with a rollback or a restart, which a late write must not undo."""
        own = self._layout.project(self._project)
        with suppress(FileNotFoundError):
            return (own / "generation").read_bytes() + (own / "kernel").read_bytes()
        return b""

    def _report(self, variables: Variables | None, failure: str | None) -> None:
        with logged(ColabPersistError):
            self._link.call(calls.NoteCapture(self._project, variables, failure))

    def _locals(self, innermost: FrameType) -> dict[str, object]:
        found: dict[str, object] = {}
        for frame, _ in traceback.walk_stack(innermost):
            code = frame.f_code
            if code.co_flags & inspect.CO_NEWLOCALS and self._is_users(frame):
                found |= {
                    f"{code.co_name}.{name}": value
                    for name, value in frame.f_locals.items()
                    if name.isidentifier()
                }
        return found

    def _is_users(self, frame: FrameType) -> bool:
        if frame.f_globals is self._namespace.variables:
            return True
        return is_users_file(frame.f_code.co_filename, self._layout.content)
