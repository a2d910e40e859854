"""Gets machines, and never loses track of one: the ledger hears of each before the provider."""

import json
import subprocess
import sys
import time
import uuid
from contextlib import suppress

from filelock import Timeout

from colab_persist_ext.errors import (
    AllocationRefusedError,
    ColabPersistError,
    ProviderError,
    ReleaseUnverifiedError,
    SignInError,
)
from colab_persist_ext.events import Listener, Notice, Progress
from colab_persist_ext.manager.context import ClientContext
from colab_persist_ext.manager.ledger.database import Allocation, State
from colab_persist_ext.manager.release import cleanup_of, release
from colab_persist_ext.providers.base import Machine
from colab_persist_ext.providers.hardware import Hardware

INTENT_SECONDS = 15 * 60  # A machine has appeared ten minutes after a request without an answer.
_UNANSWERED: tuple[State, ...] = ("requested", "abandoned")
_UNSETTLED: tuple[State, ...] = (*_UNANSWERED, "releasing", "unverified")


def allocate(
    context: ClientContext, name: str, hardware: Hardware, store: str | None, listener: Listener
) -> tuple[Allocation, Machine]:
    """The caller holds the lock of `name`, under which nothing is running."""
    context.provider.check(hardware)
    rate = context.provider.usage().hourly_rate
    intent, is_retry = _record_intent(context, name, hardware, store, rate)
    try:
        watch_for_late_grants(context, listener)
        listener(Progress("provision", f"Asking for {hardware}"))
        machine = context.provider.allocate(intent.id, hardware, context.settings.provision_seconds)
        allocation = _record_grant(context, intent, machine, listener)
    except (AllocationRefusedError, SignInError):
        if not is_retry:  # The earlier request may yet bring a machine.
            context.ledger.update(intent, state="not_allocated")
        raise
    except ProviderError as error:
        raise ProviderError(
            f"{error} A runtime may still appear in the next 15 minutes. The request is on "
            "record, so trying again, %colab_status and %colab_stop all find it."
        ) from None
    except BaseException:  # Nobody wants it now, and it has no supervisor to release it.
        intent = context.ledger.move(intent, ("requested",), state="abandoned")
        try:
            with suppress(ColabPersistError):
                _resolve(
                    context, context.ledger.move(intent, ("granted",), state="releasing"), listener
                )
        finally:
            watch_for_late_grants(context, listener)
        raise
    if allocation.state != "granted":
        raise AllocationRefusedError(
            f"Colab granted {machine.hardware} instead of {hardware}, so it was given back "
            f"(cleanup {cleanup_of(allocation)}). Try again later, or ask for "
            f"{machine.hardware.flags}."
        )
    return allocation, machine


def watch_for_late_grants(context: ClientContext, listener: Listener) -> None:
    """Hand the requests that nobody wants any more to a process that outlives this one."""
    if not (abandoned := context.allocations(("abandoned",))):
        return
    names = ("provider", "credentials", "colab_url", "release_seconds")
    settings = {name: getattr(context.settings, name) for name in names}
    settings |= {"home": str(context.home), "credentials": context.credentials}
    try:
        subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                f"{__package__}.late_grants",
                json.dumps(settings, default=str),
            ],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            creationflags=getattr(subprocess, "DETACHED_PROCESS", 0),
        )
        remedy = (
            "This computer watches for it, and releases it; if it sleeps first, run %colab_stop."
        )
    except OSError:
        remedy = "Run %colab_stop again then; any call that finds it releases it."
    for row in abandoned:
        text = (
            f"The request for runtime {row.name!r} ({row.hardware}) got no answer, so one may "
            f"still appear for 15 minutes. {remedy}"
        )
        listener(Notice(text, warning=True))


def note_rate(context: ClientContext, allocation: Allocation) -> Allocation:
    """Colab gives only the account's rate, so a runtime's is the rise in it."""
    with suppress(ColabPersistError):
        rise = (context.provider.usage().hourly_rate or 0) - (allocation.rate_before or 0)
        if rise > 0:
            return context.ledger.update(allocation, hourly_rate=rise)
    return allocation


def reconcile(
    context: ClientContext,
    listener: Listener,
    held: str | None = None,
    states: tuple[State, ...] = _UNSETTLED,
) -> None:
    """Finish what crashes and outages left open. `held` names a lock that the caller holds."""
    for allocation in context.allocations(states):
        with suppress(Timeout, ProviderError, SignInError):
            if allocation.name == held:
                _resolve(context, allocation, listener)
                continue
            with context.lock(allocation.name).acquire(timeout=0):  # Else someone is at it.
                _resolve(context, context.ledger.reread(allocation), listener)


def reclaim_strays(context: ClientContext, machines: list[Machine]) -> None:
    """Take back on the books any machine that two listings wrongly left out."""
    endpoints = tuple(machine.endpoint for machine in machines)
    with context.ledger.transaction():
        for row in context.ledger.select(
            Allocation, state=("released", "lost"), endpoint=endpoints
        ):
            if row.state == "released":
                context.ledger.update(row, state="unverified")
            else:
                name = f"{row.name[:55]}-{row.id[:8]}" if context.running(row.name) else row.name
                context.ledger.update(row, state="active", name=name)


def _resolve(context: ClientContext, allocation: Allocation, listener: Listener) -> None:
    if allocation.state in ("releasing", "unverified"):
        release(context, allocation, listener)
    elif allocation.state in _UNANSWERED:
        if allocation.store is None:  # The job that it was meant for is not coming back.
            allocation = context.ledger.update(allocation, state="abandoned")
        if machine := context.provider.find(allocation.id, allocation.hardware):
            if _record_grant(context, allocation, machine, listener).state == "granted":
                listener(Notice(f"Found runtime {allocation.name!r}, from an unanswered request."))
        elif time.time() > allocation.requested_at + INTENT_SECONDS:
            context.require_owner(allocation)
            context.ledger.update(allocation, state="not_allocated")


def _record_intent(
    context: ClientContext, name: str, hardware: Hardware, store: str | None, rate: float | None
) -> tuple[Allocation, bool]:
    ledger, owner = context.ledger, context.provider.owner()
    with ledger.transaction():
        if stuck := [row for row in context.allocations() if cleanup_of(row) == "unverified"]:
            raise ReleaseUnverifiedError(
                f"Runtime {stuck[0].name!r} ({stuck[0].endpoint or 'not yet identified'}) has not "
                "been seen to be gone, so no other is started. Try again in a few minutes, or end "
                "it on Colab's site under Runtime > Manage sessions."
            )
        earlier = context.allocations(_UNANSWERED, name=name)
        for intent in earlier:
            ledger.update(intent, state="abandoned")
        for intent in earlier:
            if (intent.hardware, intent.owner) == (hardware, owner):
                changes = {"state": "requested", "requested_at": time.time(), "store": store}
                changes["policy"] = context.settings._policy
                return ledger.update(intent, **changes), True
        key = str(uuid.uuid4())
        intent = Allocation(
            key,
            context.provider_name,
            name,
            hardware,
            store,
            owner=owner,
            rate_before=rate,
            policy=context.settings._policy,
        )
        return ledger.add(intent), False


def _record_grant(
    context: ClientContext, intent: Allocation, machine: Machine, listener: Listener
) -> Allocation:
    wanted = intent.state == "requested" and machine.hardware.satisfies(intent.hardware)
    allocation = context.ledger.update(
        intent,
        state="granted" if wanted else "releasing",
        endpoint=machine.endpoint,
        hardware=machine.hardware,
    )
    if not wanted:
        release(context, allocation, listener)
    return context.ledger.reread(allocation)
