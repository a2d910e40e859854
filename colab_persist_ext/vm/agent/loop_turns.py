"""Finds the loops that a thread is inside, and tells when one of them comes round."""

import dis
import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable, Collection
from types import CodeType, FrameType
from typing import Any, NamedTuple

_monitoring: Any = getattr(sys, "monitoring", None)


class CodeLoop(NamedTuple):
    """A loop, by its code and offset. Holding a frame would keep a function's locals alive."""

    code: CodeType
    start: int


OnTurn = Callable[[CodeLoop, FrameType], None]


def stack_of(frame: FrameType) -> list[FrameType]:
    """`frame` and its callers, outermost first."""
    return [outer for outer, _ in traceback.walk_stack(frame)][::-1]


def loops_in(frames: list[FrameType]) -> list[CodeLoop]:
    """The loops that these frames are inside, outermost first."""
    return [CodeLoop(frame.f_code, start) for frame in frames for start in _starts_around(frame)]


def new_watch(on_turn: OnTurn) -> "_MonitoredTurns | _TracedTurns":
    """A watch on loops in the calling thread only, and not in processes forked from it."""
    owner = os.getpid(), threading.get_ident()

    def on_own_turn(loop: CodeLoop, frame: FrameType) -> None:
        if (os.getpid(), threading.get_ident()) == owner:
            on_turn(loop, frame)

    return _MonitoredTurns(on_own_turn) if _monitoring else _TracedTurns(on_own_turn)


class _MonitoredTurns:
    """Watches loops with `sys.monitoring`, from Python 3.12 on.

    It watches each loop's first instruction and not the jump back to it, because an interrupt
    during a jump's callback would skip every `except`, `finally` and `with` of the frame.
    """

    def __init__(self, on_turn: OnTurn) -> None:
        self._on_turn = on_turn
        self._tool: int | None = None
        self._starts: dict[int, dict[int, CodeLoop]] = {}  # By the id of their code.

    def start(self, loops: Collection[CodeLoop]) -> None:
        self.stop()
        # The lower ids are for debuggers, coverage and profilers.
        self._tool = next((id for id in (4, 3) if not _monitoring.get_tool(id)), None)
        if self._tool:
            _monitoring.use_tool_id(self._tool, "colab-persist")
            _monitoring.register_callback(
                self._tool, _monitoring.events.INSTRUCTION, self._on_instruction
            )
            self._starts = _by_code(loops)
            self._set_events(_monitoring.events.INSTRUCTION)

    def stop(self) -> None:
        if self._tool:
            self._set_events(0)
            _monitoring.register_callback(self._tool, _monitoring.events.INSTRUCTION, None)
            _monitoring.free_tool_id(self._tool)
        self._tool, self._starts = None, {}

    def _on_instruction(self, code: CodeType, offset: int) -> object:
        if (loop := self._starts.get(id(code), {}).get(offset)) is None:
            return _monitoring.DISABLE
        self._on_turn(loop, sys._getframe(1))
        return None

    def _set_events(self, events: int) -> None:
        for loops in self._starts.values():
            _monitoring.set_local_events(self._tool, next(iter(loops.values())).code, events)


class _TracedTurns:
    """Watches loops with `sys.settrace`, on Python 3.11, unless a debugger is using that."""

    def __init__(self, on_turn: OnTurn) -> None:
        self._on_turn = on_turn
        self._starts: dict[int, dict[int, CodeLoop]] = {}

    def start(self, loops: Collection[CodeLoop]) -> None:
        self.stop()
        if loops and sys.gettrace() is None:
            self._starts = _by_code(loops)
            for frame in stack_of(sys._getframe()):
                if id(frame.f_code) in self._starts:
                    frame.f_trace = self._on_line
            sys.settrace(self._on_call)

    def stop(self) -> None:
        if (tracer := sys.gettrace()) == self._on_call or (self._starts and tracer is None):
            sys.settrace(None)
            for frame in stack_of(sys._getframe()):
                frame.f_trace = None
        self._starts = {}

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        return self._on_line if id(frame.f_code) in self._starts else None

    def _on_line(self, frame: FrameType, event: str, argument: object) -> None:
        if event == "line" and (loop := self._starts.get(id(frame.f_code), {}).get(frame.f_lasti)):
            self._on_turn(loop, frame)


def _by_code(loops: Collection[CodeLoop]) -> dict[int, dict[int, CodeLoop]]:
    starts: dict[int, dict[int, CodeLoop]] = {}
    for loop in loops:
        starts.setdefault(id(loop.code), {})[loop.start] = loop
    return starts


def _starts_around(frame: FrameType) -> list[int]:
    jumps = _backward_jumps(frame.f_code)
    return sorted({target for target, source in jumps if target <= frame.f_lasti <= source})


@functools.lru_cache(maxsize=256)
def _backward_jumps(code: CodeType) -> list[tuple[int, int]]:
    steps = [step for step in dis.get_instructions(code) if "BACKWARD" in step.opname]
    # A NO_INTERRUPT jump is no loop: it returns from an exception handler or waits in an `await`.
    return [(step.argval, step.offset) for step in steps if "NO_INTERRUPT" not in step.opname]
