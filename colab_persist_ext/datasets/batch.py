"""Works on many files in parallel, and reports progress from the caller's own thread."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import TypeVar

from colab_persist_ext.events import Listener, Progress

Item = TypeVar("Item")
Result = TypeVar("Result")
Advance = Callable[[int], None]

_REPORT_SECONDS = 0.2


def run_batch(
    work: Callable[[Item, Advance], Result],
    items: Sequence[Item],
    start: Progress,
    listener: Listener,
    threads: int,
) -> list[Result]:
    """Call `work` on each item, with a function to which it reports the bytes that it has done.

    After a failure or an interrupt that function raises, so no thread first finishes a huge file.
    """
    pending = enumerate(items)
    results: dict[int, Result] = {}
    bytes_done = 0
    mutex = threading.Lock()
    stopped = threading.Event()

    def advance(count: int) -> None:
        nonlocal bytes_done
        if stopped.is_set():
            raise CancelledError
        with mutex:
            bytes_done += count

    def drain() -> None:
        while not stopped.is_set():
            with mutex:
                entry = next(pending, None)
            if entry is None:
                return
            results[entry[0]] = work(entry[1], advance)

    listener(start)
    with ThreadPoolExecutor(threads) as pool:
        try:
            running = {pool.submit(drain) for _ in range(threads)}
            while running:
                finished, running = wait(running, _REPORT_SECONDS, FIRST_EXCEPTION)
                for future in finished:
                    future.result()
                listener(replace(start, files_done=len(results), bytes_done=bytes_done))
        finally:
            stopped.set()
    return [results[index] for index in range(len(items))]
