"""The one way to try something again: after growing pauses, and within a total deadline."""

import itertools
import logging
import math
import random
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TypeVar

from colab_persist_ext.base import waits

T = TypeVar("T")
Sleep = Callable[[float], object]
_outer_deadline = ContextVar("outer_deadline", default=math.inf)
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Backoff:
    """Pauses double from `first` to `longest`, for `seconds` in all and `tries` at most."""

    first: float
    longest: float
    seconds: float = math.inf
    tries: float = math.inf
    deadline: float = math.inf  # On `time.monotonic`.

    def until(self, deadline: float) -> "Backoff":
        return replace(self, deadline=deadline)

    def attempts(self, sleep: Sleep | None = None) -> Iterator[float]:
        """Yields at once, and again after each pause. What it yields is the deadline.

        The seconds count from the end of the first attempt, since a sound one may take any time.
        """
        yield _outer_deadline.get()
        deadline = min(time.monotonic() + self.seconds, self.deadline, _outer_deadline.get())
        pause = self.first
        for made in itertools.count(1):
            if made >= self.tries or (left := deadline - time.monotonic()) <= 0:
                return
            (sleep or time.sleep)(min(pause * random.uniform(0.8, 1.2), left))
            pause = min(2 * pause, self.longest)
            yield deadline

    def retry(
        self,
        attempt: Callable[[], T],
        passing: type[Exception] | tuple[type[Exception], ...],
        awaited: str,
        sleep: Sleep | None = None,
    ) -> T:
        """Repeat `attempt` while it raises a `passing` error, and then raise the last one.

        Retries inside `attempt` end by this one's deadline too, so nesting multiplies nothing.
        `awaited` names who is to answer, for the log and for the caller.
        """
        failure: Exception
        began = time.monotonic()
        with waits.Wait() as wait:
            for number, deadline in enumerate(self.attempts(sleep), 1):
                token = _outer_deadline.set(deadline)
                try:
                    return attempt()
                except passing as error:
                    failure, seconds = error, time.monotonic() - began
                    _log.info("Try %d at %s failed, %.1f s in: %s", number, awaited, seconds, error)
                    if seconds > waits.QUIET_SECONDS:
                        wait.say(f"Waiting for {awaited} to answer")
                finally:
                    _outer_deadline.reset(token)
        raise failure
