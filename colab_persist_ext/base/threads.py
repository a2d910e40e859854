"""Bounded parallelism. Hashing, compression and file access all release the GIL."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from typing import TypeVar

from colab_persist_ext.base.logs import logged

T = TypeVar("T")
R = TypeVar("R")

WORKERS = max(2, min(4, os.cpu_count() or 1))
_NICENESS = 10
"""A tenth of a busy core. At 19 a save starves, and files are rewritten before it has read them."""


def map_ahead(
    pool: Executor, work: Callable[[T], R], items: Iterable[T], ahead: int
) -> Iterator[R]:
    """Like `pool.map`, but holds only `ahead` items at a time, which bounds memory."""
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) >= ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        wait([future for future in pending if not future.cancel()])


def at_low_priority(work: Callable[[], R], cancel: Callable[[], None]) -> R:
    """Run `work` in a thread of its own, since a priority once lowered cannot be raised again.

    Threads that it starts inherit the priority. Only Linux has priorities for each thread.
    """
    with ThreadPoolExecutor(1, "checkpoint", initializer=_lower_priority) as pool:
        try:
            return pool.submit(work).result()
        except BaseException:
            cancel()
            raise


def _lower_priority() -> None:
    if sys.platform == "linux":
        with logged(OSError):
            thread = os.PRIO_PROCESS, threading.get_native_id()
            os.setpriority(*thread, os.getpriority(*thread) + _NICENESS)
