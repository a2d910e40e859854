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
_LONG_SECONDS = 60  # By then, one turn is enough.


class SafePoints:
    """It runs on the cell's thread. `arrive` gets the frame that is at a safe point."""

    def __init__(
        self, is_users: Callable[[FrameType], bool], arrive: Callable[[FrameType], None]
    ) -> None:
        self._is_users, self._arrive = is_users, arrive
        self._watch = new_watch(self._on_turn)
        self._unhook: list[Callable[[], None]] = []
        self._slow: set[CodeLoop] = set()  # This cell's loops that have given way to an inner one.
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
        """Watch the loops around `frame`. `is_impatient` says that the last try found no moment."""
        if any(outer.f_globals is globals() for outer in stack_of(frame)):
            return  # It has cut into one of our own hooks, which may be changing the watch.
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
        # The loops around a step stand until the cell is seen to be in another.
        if not (self._are_around_steps and (self._loops[:1] == loops[:1] or not loops)):
            self._aim(loops, are_around_steps=False)

    def give_up(self) -> None:
        self._watch.stop()
        while self._unhook:
            self._unhook.pop()()
        self._begin_search()

    def _begin_search(self) -> None:
        self._began = time.monotonic()
        self._loops: list[CodeLoop] = []  # Outermost first. A turn of the first few will do.
        self._accepted = 0
        self._on_trial = 0  # How many more are watched, to count their turns.
        self._turns: Counter[CodeLoop] = Counter()  # Each one's, since an outer loop last turned.
        self._are_around_steps = False
        self._library_loops: set[CodeLoop] = set()

    def _lower_demands(self) -> None:
        is_late = time.monotonic() > self._began + _LONG_SECONDS
        loop = next((loop for loop in self._loops if self._turns[loop]), None)
        if loop is None:
            self._on_trial += 1
            self._are_around_steps &= not is_late
        elif is_late or self._turns[loop] >= _MANY_TURNS or loop in self._library_loops:
            self._slow.update(self._loops[: self._loops.index(loop)])
            self._aim(self._loops, self._are_around_steps)
            del self._turns[loop]  # If it has ended meanwhile, the next in line gets its chance.

    def _after_step(self) -> None:
        """An optimizer has stepped. The scheduler and the counters follow within the same turn."""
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
        """From the cell's inwards. Those before it are the kernel's."""
        frames = stack_of(frame)
        return frames[next((n for n, f in enumerate(frames) if self._is_users(f)), len(frames)) :]
