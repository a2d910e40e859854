"""Finds a moment in a running cell at which its variables belong together.

That is between two turns of the outermost loop that turns soon enough. An inner loop takes its
place only after many turns in a row: a few, such as those of a GAN's critic, are part of one step.
Outside any loop, it is while the cell's own code runs or waits.

Hooks are installed only while a capture is due, so the cell runs at full speed otherwise.
"""

import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from types import FrameType

from colab_persist_ext.vm import libraries
from colab_persist_ext.vm.agent.loop_turns import CodeLoop, loops_in, new_watch, stack_of

_WAITING = ("subprocess", "selectors", "threading")
_MANY_TURNS = 16
_LONG_SECONDS = 60  # After a search this long, one turn of an inner loop is enough.


class SafePoints:
    """Searches for a safe point, on the cell's thread. `arrive` gets the frame that is at one."""

    def __init__(
        self, is_users: Callable[[FrameType], bool], arrive: Callable[[FrameType], None]
    ) -> None:
        self._is_users, self._arrive = is_users, arrive
        self._watch = new_watch(self._on_turn)
        self._unhook: list[Callable[[], None]] = []
        # This cell's loops that turned too slowly, so that an inner loop was used instead.
        self._slow: set[CodeLoop] = set()
        self.is_in_command = False
        self._begin_search()

    def begin_cell(self) -> None:
        self._slow.clear()

    def is_outside_loops(self, frame: FrameType) -> bool:
        """Whether the cell's own top-level code runs or waits here."""
        users = [outer for outer in stack_of(frame) if self._is_users(outer)]
        is_waiting = self.is_in_command or frame.f_globals.get("__name__") in _WAITING
        return len(users) == 1 and not loops_in(users) and (is_waiting or users[0] is frame)

    def seek(self, frame: FrameType, is_impatient: bool) -> None:
        """Watch the loops around `frame`. `is_impatient` means that the last try found no point."""
        if any(outer.f_globals is globals() for outer in stack_of(frame)):
            # This call has interrupted one of our own hooks, which may be changing the watch.
            return
        if self.is_outside_loops(frame):
            self.give_up()
            self._arrive(frame)
            return
        if is_impatient:
            self._lower_demands()
        else:
            self.give_up()
        frames = self._own_frames(frame)
        while frames and not self._is_users(frames[-1]):
            frames.pop()
        loops = loops_in(frames)
        self._unhook = self._unhook or libraries.after_each_step(self._after_step)
        # Keep watching the loops around an optimizer's step, unless the cell has moved to another.
        if not (self._are_around_steps and (self._loops[:1] == loops[:1] or not loops)):
            self._aim(loops, are_around_steps=False)

    def give_up(self) -> None:
        self._watch.stop()
        while self._unhook:
            self._unhook.pop()()
        self._begin_search()

    def _begin_search(self) -> None:
        self._began = time.monotonic()
        # The loops that the cell is in, outermost first. A turn of one of the first `_accepted` is
        # a safe point.
        self._loops: list[CodeLoop] = []
        self._accepted = 0
        self._on_trial = 0  # How many further loops are watched, only to count their turns.
        # The turns of each loop since a loop around it last turned.
        self._turns: Counter[CodeLoop] = Counter()
        self._are_around_steps = False
        self._library_loops: set[CodeLoop] = set()

    def _lower_demands(self) -> None:
        """No accepted loop has turned in time, so watch one more inner loop, or accept one."""
        is_late = time.monotonic() > self._began + _LONG_SECONDS
        loop = next((loop for loop in self._loops if self._turns[loop]), None)
        if loop is None:
            self._on_trial += 1
            self._are_around_steps &= not is_late
        elif is_late or self._turns[loop] >= _MANY_TURNS or loop in self._library_loops:
            self._slow.update(self._loops[: self._loops.index(loop)])
            self._aim(self._loops, self._are_around_steps)
            del self._turns[loop]  # If this loop has ended meanwhile, the next try picks another.

    def _after_step(self) -> None:
        """Watch the loops around an optimizer's step. By their next turn the step is complete."""
        if threading.current_thread() is threading.main_thread():
            frames = self._own_frames(sys._getframe(1))
            frames = [f for f in frames if not f.f_globals.get("__name__", "").startswith("torch.")]
            # A turn of a library's own training loop is a whole step.
            self._library_loops.update(loops_in([f for f in frames if not self._is_users(f)]))
            if (loops := loops_in(frames)) != self._loops or not self._are_around_steps:
                self._aim(loops, are_around_steps=True)

    def _aim(self, loops: list[CodeLoop], are_around_steps: bool) -> None:
        self._loops, self._are_around_steps = loops, are_around_steps
        quick = (number for number, loop in enumerate(loops, 1) if loop not in self._slow)
        self._accepted = next(quick, len(loops))
        self._watch.start(loops if are_around_steps else loops[: self._accepted + self._on_trial])

    def _on_turn(self, loop: CodeLoop, frame: FrameType) -> None:
        depth = self._loops.index(loop)
        if depth < self._accepted:
            self._slow.discard(loop)
            self.give_up()
            self._arrive(frame)
            return
        self._turns[loop] += 1
        for inner in self._turns.keys() - self._loops[: depth + 1]:
            del self._turns[inner]

    def _own_frames(self, frame: FrameType) -> list[FrameType]:
        """The stack from the cell's own frame inwards, without the kernel's frames around it."""
        frames = stack_of(frame)
        return frames[next((n for n, f in enumerate(frames) if self._is_users(f)), len(frames)) :]
