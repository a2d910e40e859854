"""Asks for each kind of hardware that would do, and waits for one to come into stock."""

import time
from collections.abc import Callable
from typing import TypeVar

from colab_persist_ext.advice import remedy
from colab_persist_ext.base.backoff import Backoff
from colab_persist_ext.errors import AllocationRefusedError
from colab_persist_ext.events import Listener, Progress, format_duration, notice
from colab_persist_ext.providers.hardware import Hardware

T = TypeVar("T")

_FIRST_PAUSE_SECONDS = 2
_LONGEST_PAUSE_SECONDS = 60


def first_in_stock(
    wanted: Hardware,
    wait: float,
    allocate: Callable[[Hardware], T],
    check_still_wanted: Callable[[], None],
    listener: Listener,
) -> T:
    """Only a refusal leads to another request, and a refusal leaves no machine behind."""
    deadline = time.monotonic() + wait
    refusals: dict[Hardware, AllocationRefusedError] = {}

    def pause(seconds: float) -> None:
        ask_at = time.monotonic() + seconds
        while (left := ask_at - time.monotonic()) > 0:
            still = format_duration(deadline - time.monotonic())
            listener(Progress("provision", f"No {wanted} is in stock. Asking for {still} more"))
            time.sleep(min(left, 1))
            check_still_wanted()

    for _ in Backoff(_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS, wait).attempts(pause):
        for hardware in wanted.candidates:
            if hardware in refusals and not refusals[hardware].may_pass:
                continue
            try:
                granted = allocate(hardware)
            except AllocationRefusedError as error:
                refusals[hardware] = error
                continue
            if passed := wanted.candidates[: wanted.candidates.index(hardware)]:
                names = " or ".join(map(str, passed))
                listener(
                    notice("next_in_stock", f"No {names} was in stock, so this is {hardware}.")
                )
            return granted
        if not (may_pass := any(error.may_pass for error in refusals.values())):
            break
    step = remedy("{} keeps asking.", wait="10m") if may_pass and not wait else None
    failure = AllocationRefusedError(*refusals.values(), step)
    failure.may_pass = may_pass
    raise failure
