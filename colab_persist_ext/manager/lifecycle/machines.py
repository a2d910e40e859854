"""Gets machines and gives them back, and never loses track of one.

The ledger hears of each before the provider does, and one is gone only when two listings agree.
"""

import functools
import logging
import time
import uuid
from dataclasses import replace
from typing import Any

from colab_persist_ext.advice import remedy
from colab_persist_ext.base.backoff import Backoff
from colab_persist_ext.base.logs import logged, timed
from colab_persist_ext.errors import (
    AllocationRefusedError,
    ColabPersistError,
    InvalidRequestError,
    ProviderError,
    ReleaseUnverifiedError,
    SignInError,
)
from colab_persist_ext.events import Listener, Progress, Receipt, notice, warning
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.ledger.notifier import Notifier
from colab_persist_ext.manager.ledger.rows import Allocation
from colab_persist_ext.manager.ledger.spending import cost_of
from colab_persist_ext.manager.ledger.states import GONE, LEAVING, LIVE, UNANSWERED, Change, State
from colab_persist_ext.manager.lifecycle.handover import LATE_GRANTS, Handover
from colab_persist_ext.manager.results import END_BY_HAND, Cleanup
from colab_persist_ext.manager.settings import Settings
from colab_persist_ext.protocol.records import Policy
from colab_persist_ext.providers.base import Machine, Provider
from colab_persist_ext.providers.hardware import Hardware

INTENT_SECONDS = 15 * 60  # A machine has appeared ten minutes after a request without an answer.
_PROOFS = 2
_PAUSE_SECONDS = 0.25
_ASK_AGAIN_SECONDS = 10
_log = logging.getLogger(__name__)


class Machines:
    def __init__(self, settings: Settings, ledger: Ledger) -> None:
        self._settings, self._ledger = settings, ledger
        self.handover = Handover(settings, ledger)
        self.notifier = Notifier(settings, ledger)
        self._type, self._options = settings._provider_type, settings._provider_options

    @functools.cached_property
    def provider(self) -> Provider:
        return self._type.create(self._options)

    def allocate(
        self, name: str, hardware: Hardware, store: str | None, listener: Listener
    ) -> tuple[Allocation, Machine]:
        """The caller holds the lock of `name`, and has seen that no runtime has that name."""
        ledger, provider = self._ledger, self.provider
        provider.check(hardware)
        intent, is_retry = self._record_intent(name, hardware, store, provider.usage().hourly_rate)
        try:
            self.watch_for_late_grants(listener)
            listener(Progress("provision", f"Asking for {hardware}"))
            with timed(_log, f"Asking for {hardware}"):
                machine = provider.allocate(intent.id, hardware, self._settings.provision_seconds)
            allocation = self._record_grant(intent, machine, listener)
        except (AllocationRefusedError, SignInError):
            if not is_retry:  # The earlier request may yet bring a machine.
                ledger.apply(intent, Change.NEVER_CAME)
            raise
        except ProviderError as error:
            raise ProviderError(
                error,
                "A runtime may still appear in the next 15 minutes.",
                remedy(
                    "The request is on record, so a new try or {} finds it.", "stop", runtime=name
                ),
            ) from None
        except BaseException:  # Nobody wants it now, and it has no supervisor to release it.
            ledger.apply(intent, Change.ABANDON)
            try:
                with logged(ColabPersistError):
                    self._resolve(ledger.apply(intent, Change.GIVE_BACK_UNUSED), listener)
            finally:
                self.watch_for_late_grants(listener)
            raise
        if allocation.state != State.GRANTED:
            raise AllocationRefusedError(
                f"Colab granted {machine.hardware} instead of {hardware}, so it was given back "
                f"(cleanup {allocation.cleanup}).",
                remedy("Try again later, or ask for {}.", hardware=machine.hardware),
            )
        return allocation, machine

    def check(self, hardware: Hardware) -> None:
        """Raise if it is known that none of its candidates can be had."""
        for candidate in hardware.candidates[:0:-1]:
            with logged(AllocationRefusedError):
                return self.provider.check(candidate)
        return self.provider.check(hardware.candidates[0])

    def require_paid_balance(self, what: str) -> None:
        if self.provider.bills and self.provider.is_paid() is False:
            raise InvalidRequestError(
                f"Colab's usage policy allows {what} only with a paid balance. Add compute units."
            )

    def note_rate(self, allocation: Allocation) -> Allocation:
        """Colab gives only the account's rate, so a runtime's is the rise in it."""
        with logged(ColabPersistError):
            rise = (self.provider.usage().hourly_rate or 0) - (allocation.rate_before or 0)
            if rise > 0:
                return self._ledger.update(allocation, hourly_rate=rise)
        return allocation

    def locate(self, allocation: Allocation) -> Machine | None:
        """The allocation's machine. `None` once it is proven gone, which the ledger records."""
        if (machine := self._find(allocation)) is None:
            self._ledger.apply(allocation, Change.SEE_GONE)
        return machine

    def is_live(self, allocation: Allocation) -> bool:
        return self._ledger.reread(allocation).state in LIVE

    def note_limits(self, allocation: Allocation, changes: dict[str, Any]) -> None:
        """Record changed limits, from which we can tell when it left if nobody saw it go."""
        with self._ledger.transaction():
            policy = replace(self._ledger.reread(allocation).policy or Policy(), **changes)
            self._ledger.update(allocation, policy=policy, limited_at=time.time())

    def note_ability(self, allocation: Allocation, ability: str, works: bool) -> None:
        with self._ledger.transaction():
            found = self._ledger.reread(allocation).abilities
            self._ledger.update(allocation, abilities=found | {ability: works})

    def release(self, allocation: Allocation, listener: Listener) -> Cleanup:
        """The caller has made sure that the machine holds nothing that is still wanted."""
        allocation = self._ledger.apply(allocation, Change.RELEASE)
        if allocation.state != State.RELEASING:
            return allocation.cleanup
        name, is_gone = allocation.name, False
        try:
            is_gone = self._prove_gone(allocation, listener)
        finally:
            change = Change.SEE_GONE if is_gone else Change.FAIL_TO_PROVE
            allocation = self._ledger.apply(allocation, change)
        if is_verified := allocation.cleanup == "verified":
            text = f"Released runtime {name!r} ({allocation.hardware}). Cleanup verified."
            if self.provider.bills:
                text += f" {cost_of(self._ledger, allocation)}"
        else:
            text = (
                f"Cleanup unverified: runtime {name!r} was not seen to be gone, and may still bill."
            )
        listener(Receipt("cleanup", text, ok=is_verified))
        return allocation.cleanup

    def release_unclaimed(self, listener: Listener) -> None:
        """Give back the empty runtimes whose clients died while starting them."""
        for allocation in self._ledger.allocations((State.GRANTED,)):
            with self._ledger.name_lock(allocation.name):
                if self._ledger.reread(allocation).is_unclaimed:
                    self.release(allocation, listener)

    def reconcile(
        self,
        listener: Listener,
        held: str | None = None,
        states: tuple[State, ...] = UNANSWERED + LEAVING,
    ) -> None:
        """Finish what crashes and outages left open. `held` names a lock that the caller holds."""
        for allocation in self._ledger.allocations(states):
            lock = self._ledger.name_lock(allocation.name)
            with logged(ProviderError, SignInError), lock.if_free() as is_free:
                if is_free or allocation.name == held:  # Else another client is seeing to it.
                    self._resolve(self._ledger.reread(allocation), listener)

    def listing(self) -> list[Machine]:
        """The account's machines. Any that two listings wrongly left out is back on the books."""
        ledger, machines = self._ledger, self.provider.machines()
        endpoints = tuple(machine.endpoint for machine in machines)
        with ledger.transaction():
            for row in ledger.select(Allocation, state=GONE, endpoint=endpoints):
                is_taken = row.state == State.LOST and ledger.running(row.name)
                name = f"{row.name[:55]}-{row.id[:8]}" if is_taken else row.name
                ledger.apply(row, Change.SEE_AGAIN, name=name)
        return machines

    def unverified(self) -> list[Allocation]:
        return [row for row in self._ledger.allocations() if row.cleanup == "unverified"]

    def verify_again(self, listener: Listener) -> None:
        """Try once more to prove each release. It waits for any other client that is trying."""
        for allocation in self.unverified():
            with logged(ProviderError, SignInError), self._ledger.name_lock(allocation.name):
                self._resolve(self._ledger.reread(allocation), listener)

    def refuse_while_unverified(self) -> None:
        for row in self.unverified():
            raise ReleaseUnverifiedError(
                f"Runtime {row.name!r} ({row.endpoint or 'not yet identified'}) has not been seen "
                f"to be gone, so no other is started. Try again in a few minutes, or {END_BY_HAND}."
            )

    def watch_for_late_grants(self, listener: Listener) -> None:
        """Hand the requests that nobody wants any more to the watcher."""
        if not (abandoned := self._ledger.allocations((State.ABANDONED,))):
            return
        step = "Run {} again then; any call that finds it releases it."
        if self.handover.hand(LATE_GRANTS):
            step = "This computer watches for it, and releases it; if it sleeps first, run {}."
        for row in abandoned:
            text = (
                f"The request for runtime {row.name!r} ({row.hardware}) got no answer, so one may "
                "still appear for 15 minutes."
            )
            listener(warning("late_grant", text, remedy(step, "stop", runtime=row.name)))

    def _resolve(self, allocation: Allocation, listener: Listener) -> None:
        if allocation.state in LEAVING:
            self.release(allocation, listener)
        elif allocation.state in UNANSWERED:
            if allocation.store is None:  # The job that it was meant for is not coming back.
                allocation = self._ledger.apply(allocation, Change.ABANDON)
            if machine := self.provider.find(allocation.id, allocation.hardware):
                if self._record_grant(allocation, machine, listener).state == State.GRANTED:
                    text = f"Found runtime {allocation.name!r}, from an unanswered request."
                    listener(notice("found_runtime", text))
            elif time.time() > allocation.requested_at + INTENT_SECONDS:
                self._require_owner(allocation)
                self._ledger.apply(allocation, Change.NEVER_CAME)

    def _record_intent(
        self, name: str, hardware: Hardware, store: str | None, rate: float | None
    ) -> tuple[Allocation, bool]:
        ledger, owner = self._ledger, self.provider.owner()
        terms: dict[str, Any] = {"store": store, "policy": self._settings._policy}
        with ledger.transaction():
            self.refuse_while_unverified()
            earlier = [
                ledger.apply(row, Change.ABANDON)
                for row in ledger.allocations(UNANSWERED, name=name)
            ]
            for row in earlier:
                if (row.hardware, row.owner) == (hardware, owner):
                    return ledger.apply(
                        row, Change.ASK_AGAIN, requested_at=time.time(), **terms
                    ), True
            terms |= {"owner": owner, "rate_before": rate}
            intent = Allocation(str(uuid.uuid4()), ledger.provider, name, hardware, **terms)
            return ledger.add(intent), False

    def _record_grant(self, intent: Allocation, machine: Machine, listener: Listener) -> Allocation:
        suits = machine.hardware.satisfies(intent.hardware)
        allocation = self._ledger.apply(
            intent,
            Change.GRANT if suits else Change.GRANT_OTHER_HARDWARE,
            endpoint=machine.endpoint,
            hardware=machine.hardware,
        )
        if allocation.state == State.RELEASING:
            self.release(allocation, listener)
        return self._ledger.reread(allocation)

    def _prove_gone(self, allocation: Allocation, listener: Listener) -> bool:
        assert allocation.endpoint is not None
        with logged(ProviderError):
            self._require_owner(allocation)
        ask_at = 0.0
        for _ in Backoff(_PAUSE_SECONDS, 3, self._settings.release_seconds).attempts():
            if time.monotonic() >= ask_at:
                listener(Progress("cleanup", f"Releasing runtime {allocation.name!r}"))
                ask_at = time.monotonic() + _ASK_AGAIN_SECONDS
                with logged(ProviderError, SignInError):  # The listing decides, either way.
                    self.provider.release(allocation.endpoint)
            listener(Progress("cleanup", "Checking that it is gone"))
            with logged(ProviderError, SignInError):
                if self._find(allocation) is None:
                    return True
        return False

    def _find(self, allocation: Allocation) -> Machine | None:
        """`None` only if it is missing from two listings in a row."""
        for attempt in range(_PROOFS):
            time.sleep(attempt * _PAUSE_SECONDS)
            if machine := self._look_up(allocation):
                return machine
        return None

    def _look_up(self, allocation: Allocation) -> Machine | None:
        for machine in self.provider.machines():
            if machine.endpoint == allocation.endpoint:
                return machine
        self._require_owner(allocation)
        return None

    def _require_owner(self, allocation: Allocation) -> None:
        """Another account's listing lacks our machine too, so its absence there proves nothing."""
        if allocation.owner and self.provider.owner() not in (None, allocation.owner):
            raise SignInError(
                f"Runtime {allocation.name!r} was started under another Google account, and may "
                "still bill it.",
                remedy("Sign in to that account with {} and stop it.", "login"),
                "Or set another `home` for this account.",
            )
