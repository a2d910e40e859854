"""Finds a moment in a running cell at which its variables belong together.

That is between two turns of a loop: the loop around an optimizer's step, or else the outermost one
in the user's code that turns soon enough. Outside any loop, it is while the cell's own code waits.
Nothing is in place between two captures.
"""

import dis
import functools
import sys
import traceback
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

_WAITING = ("subprocess", "selectors", "threading")
_monitoring: Any = getattr(sys, "monitoring", None)


class SafePoints:
    """It runs on the cell's thread. `arrive` gets the frame that is at a safe point."""

    def __init__(
        self, is_users: Callable[[FrameType], bool], arrive: Callable[[FrameType], None]
    ) -> None:
        self._is_users, self._arrive = is_users, arrive
        self._watch = _MonitoredJumps() if _monitoring else _TracedJumps()
        self._hook: Any = None
        self._has_stepped = False
        self._depth = 0  # How many loops of this cell have proved too slow.
        self.is_in_command = False

    def begin_cell(self) -> None:
        self._depth, self._has_stepped = 0, False

    def seek(self, frame: FrameType, is_impatient: bool) -> None:
        """Watch from `frame` outwards. `is_impatient` takes the next inner loop as well."""
        self.give_up()
        users = [outer for outer in _stack(frame) if self._is_users(outer)]
        loops = [(outer, start) for outer in users for start in _loops_around(outer)]
        is_waiting = self.is_in_command or frame.f_globals.get("__name__") in _WAITING
        if len(users) == 1 and not loops and (is_waiting or users[0] is frame):
            self._arrive(frame)
            return
        if optimizers := sys.modules.get("torch.optim.optimizer"):
            self._hook = optimizers.register_optimizer_step_post_hook(self._after_step)
        if is_impatient and not self._has_stepped:
            self._depth += 1
        self._watch.start(dict(loops[: self._depth + 1]), self._reach)

    def give_up(self) -> None:
        self._watch.stop()
        if self._hook:
            self._hook.remove()
        self._hook = None

    def _after_step(self, *_: object) -> None:
        """The scheduler and the counters follow the step, so wait for its loop to come round."""
        self._has_stepped = True
        frames = _stack(sys._getframe(1))
        outside = [f for f in frames if not f.f_globals.get("__name__", "").startswith("torch.")]
        own = outside[next((n for n, f in enumerate(outside) if self._is_users(f)), 0) :]
        self._watch.start({frame: frame.f_lasti for frame in own}, self._reach)

    def _reach(self, frame: FrameType) -> None:
        self.give_up()
        self._arrive(frame)


class _MonitoredJumps:
    """Tells when a frame jumps back to its given offset or beyond, from Python 3.12 on."""

    def __init__(self) -> None:
        self._tool: int | None = None
        self._codes: list[CodeType] = []

    def start(self, origins: dict[FrameType, int], reach: Callable[[FrameType], None]) -> None:
        def on_jump(code: CodeType, source: int, target: int) -> None:
            if target < source and target <= origins.get(frame := sys._getframe(1), -1):
                reach(frame)

        self.stop()
        # The lower ids are for debuggers, coverage and profilers.
        self._tool = next((id for id in (4, 3) if not _monitoring.get_tool(id)), None)
        if self._tool:
            _monitoring.use_tool_id(self._tool, "colab-persist")
            _monitoring.register_callback(self._tool, _monitoring.events.JUMP, on_jump)
            self._codes = [frame.f_code for frame in origins]
            self._set_events(_monitoring.events.JUMP)

    def stop(self) -> None:
        if self._tool:
            self._set_events(0)
            _monitoring.register_callback(self._tool, _monitoring.events.JUMP, None)
            _monitoring.free_tool_id(self._tool)
        self._tool, self._codes = None, []

    def _set_events(self, events: int) -> None:
        for code in self._codes:
            _monitoring.set_local_events(self._tool, code, events)


class _TracedJumps:
    """The same on Python 3.11, unless a debugger has the one trace function that there is."""

    def __init__(self) -> None:
        self._frames: list[FrameType] = []

    def start(self, origins: dict[FrameType, int], reach: Callable[[FrameType], None]) -> None:
        def on_line(frame: FrameType, event: str, argument: object) -> None:
            if event == "line" and frame.f_lasti <= origins[frame]:
                reach(frame)

        self.stop()
        if origins and sys.gettrace() is None:
            self._frames = list(origins)
            for frame in origins:
                frame.f_trace = on_line
            sys.settrace(_no_local_trace)

    def stop(self) -> None:
        if sys.gettrace() is _no_local_trace:
            sys.settrace(None)
            for frame in self._frames:
                frame.f_trace = None
        self._frames = []


def _no_local_trace(frame: FrameType, event: str, argument: object) -> None:
    return None


def _stack(frame: FrameType) -> list[FrameType]:
    """Outermost first."""
    return [outer for outer, _ in traceback.walk_stack(frame)][::-1]


def _loops_around(frame: FrameType) -> list[int]:
    """Where each loop starts that the frame is inside, outermost first."""
    jumps = _backward_jumps(frame.f_code)
    return sorted({target for target, source in jumps if target <= frame.f_lasti <= source})


@functools.lru_cache(maxsize=64)
def _backward_jumps(code: CodeType) -> list[tuple[int, int]]:
    steps = [step for step in dis.get_instructions(code) if "BACKWARD" in step.opname]
    # Those that cannot be interrupted return from an exception's handler, or wait in an `await`.
    return [(step.argval, step.offset) for step in steps if "NO_INTERRUPT" not in step.opname]
