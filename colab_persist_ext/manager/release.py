"""Asks for a machine to go, and believes it only when two listings agree."""

import time
from contextlib import suppress

from colab_persist_ext.errors import ProviderError, SignInError
from colab_persist_ext.events import Listener, Progress, Receipt
from colab_persist_ext.manager.context import ClientContext
from colab_persist_ext.manager.ledger.database import OPEN, Allocation
from colab_persist_ext.manager.results import Cleanup
from colab_persist_ext.providers.base import Machine

_PROOFS = 2
_PAUSE_SECONDS = 0.25
_ASK_AGAIN_SECONDS = 10


def cleanup_of(allocation: Allocation | None) -> Cleanup:
    if allocation is None or allocation.state == "not_allocated":
        return "not_allocated"
    if allocation.state in ("released", "lost"):
        return "verified"
    unidentified = allocation.state == "abandoned" and allocation.store is None
    return "unverified" if unidentified or allocation.state == "unverified" else "pending"


def locate(context: ClientContext, allocation: Allocation) -> Machine | None:
    """The allocation's machine. `None` once it is proven gone, which the ledger then records."""
    for attempt in range(_PROOFS):
        time.sleep(attempt * _PAUSE_SECONDS)
        if machine := _look_up(context, allocation):
            return machine
    context.ledger.move(allocation, ("granted", "active"), state="lost")
    context.ledger.move(allocation, ("releasing", "unverified"), state="released")
    return None


def release(context: ClientContext, allocation: Allocation, listener: Listener) -> Cleanup:
    """The caller has made sure that the machine holds nothing that is still wanted."""
    allocation = context.ledger.move(allocation, OPEN, state="releasing")
    if allocation.state != "releasing":
        return cleanup_of(allocation)
    name, proven = allocation.name, False
    try:
        proven = _prove_gone(context, allocation, listener)
    finally:
        state = "released" if proven else "unverified"
        allocation = context.ledger.move(allocation, ("releasing", "unverified"), state=state)
    cleanup = cleanup_of(allocation)
    if cleanup == "verified":
        text = f"Released runtime {name!r} ({allocation.hardware}). Cleanup verified."
    else:
        text = f"Cleanup unverified: runtime {name!r} was not seen to be gone, and may still bill."
    listener(Receipt("cleanup", text, ok=cleanup == "verified"))
    return cleanup


def _look_up(context: ClientContext, allocation: Allocation) -> Machine | None:
    for machine in context.provider.machines():
        if machine.endpoint == allocation.endpoint:
            return machine
    context.require_owner(allocation)
    return None


def _prove_gone(context: ClientContext, allocation: Allocation, listener: Listener) -> bool:
    assert allocation.endpoint is not None
    with suppress(ProviderError):
        context.require_owner(allocation)
    deadline = time.monotonic() + context.settings.release_seconds
    proofs, ask_at, pause = 0, 0.0, _PAUSE_SECONDS
    while True:
        if not proofs and time.monotonic() >= ask_at:
            listener(Progress("cleanup", f"Releasing runtime {allocation.name!r}"))
            ask_at = time.monotonic() + _ASK_AGAIN_SECONDS
            with suppress(ProviderError, SignInError):  # The listing decides, either way.
                context.provider.release(allocation.endpoint)
        listener(Progress("cleanup", "Checking that it is gone", proofs, _PROOFS))
        answered = False
        with suppress(ProviderError, SignInError):
            proofs, answered = 0 if _look_up(context, allocation) else proofs + 1, True
        if proofs == _PROOFS:
            return True
        if time.monotonic() > deadline and not (proofs and answered):
            return False
        time.sleep(_PAUSE_SECONDS if proofs else pause)
        pause = min(pause * 1.5, 3)
