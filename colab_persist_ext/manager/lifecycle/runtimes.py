"""Finds the runtime for a piece of work, or starts one, and leaves no empty one behind."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from colab_persist_ext.advice import Remedy, remedy
from colab_persist_ext.base.locks import Lock, Rank
from colab_persist_ext.base.logs import logged
from colab_persist_ext.errors import (
    InvalidRequestError,
    NoRuntimeError,
    ProviderError,
    RuntimeLostError,
)
from colab_persist_ext.events import Listener, Progress, Receipt, format_duration, notice, warning
from colab_persist_ext.manager.connection.runtime import Runtime
from colab_persist_ext.manager.connection.stores import Stores
from colab_persist_ext.manager.ledger.database import Ledger, closed_error
from colab_persist_ext.manager.ledger.rows import Allocation
from colab_persist_ext.manager.ledger.states import LIVE, Change, State
from colab_persist_ext.manager.lifecycle.budget import Budget
from colab_persist_ext.manager.lifecycle.machines import Machines
from colab_persist_ext.manager.lifecycle.stock import first_in_stock
from colab_persist_ext.manager.settings import Settings
from colab_persist_ext.protocol.wire import SealedError
from colab_persist_ext.providers.base import Machine
from colab_persist_ext.providers.hardware import Hardware

T = TypeVar("T")


@dataclass(frozen=True)
class Target:
    """Where work goes. With `start`, a runtime is started if none is running."""

    runtime: str
    project: str | None = None
    hardware: Hardware | None = None
    start: bool = False
    kernel: bool = False
    ephemeral: bool = False
    wait: float = 0  # How long to keep asking for hardware that is out of stock.
    hardware_of: str | None = None  # With no `project`, use the hardware that this one last had.
    store: str | None = None  # For a new runtime, in place of the setting.


class CutOffError(RuntimeLostError):
    """The runtime went away under the cell or job with the id `work`, which may have begun."""

    def __init__(self, *parts: object, work: str = "") -> None:
        super().__init__(*parts)
        self.work = work


@dataclass
class Runtimes:
    _settings: Settings
    _ledger: Ledger
    _machines: Machines
    _stores: Stores
    _budget: Budget

    def __post_init__(self) -> None:
        self._lock = Lock(Rank.CONNECTIONS)  # Owns the next two.
        self._connected: dict[str, Runtime] = {}
        self._closed = False

    def with_runtime(self, target: Target, work: Callable[[Runtime], T], listener: Listener) -> T:
        """Do `work`, moving to a new runtime if the old one was gone before it began."""
        for is_last in (False, False, True):
            try:
                runtime = self._acquire(target, listener)
                try:
                    return runtime.retry(partial(work, runtime), listener, target.project or "")
                except SealedError:
                    self._finish_release(runtime, listener)
            except RuntimeLostError as error:
                self.forget_closed()
                if isinstance(error, CutOffError) or is_last or not target.start:
                    raise
        raise NoRuntimeError(
            "New runtimes keep releasing themselves. Raise max_seconds, max_units or budget_units."
        )

    def connect(self, allocation: Allocation, machine: Machine | None = None) -> Runtime:
        with self._lock:
            if (known := self._connected.get(allocation.id)) and not known.has_ended:
                return known
            if known:  # It was thought lost, which listings may since have disproved.
                self._connected.pop(allocation.id).close()
        runtime = Runtime(self._settings, self._machines, self._stores, allocation, machine)
        with self._lock:
            if self._closed:
                raise closed_error()
            return self._connected.setdefault(allocation.id, runtime)

    def reach(self, allocation: Allocation) -> Runtime:
        """The connection to a runtime, with its supervisor ready for calls."""
        runtime = self.connect(allocation)
        runtime.boot()
        return runtime

    def refuse_second_writer(self, name: str, store: str | None, project: str) -> None:
        for other in self._ledger.allocations((State.ACTIVE,), store=store or ""):
            if other.name != name and project in other.projects and self._machines.locate(other):
                raise InvalidRequestError(
                    f"Project {project!r} is in use on runtime {other.name!r}, and two runtimes "
                    f"cannot write one project.",
                    Remedy(
                        "Use {}, stop it, or name another project.", "", {"runtime": other.name}
                    ),
                )

    def forget_closed(self) -> None:
        with self._lock:
            live = {row.id for row in self._ledger.allocations(LIVE)}
            for id in self._connected.keys() - live:
                self._connected.pop(id).close(lost=True)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self._connected:
                _, runtime = self._connected.popitem()
                runtime.close()
                self._ledger.leave(runtime.allocation)

    def _acquire(self, target: Target, listener: Listener) -> Runtime:
        allocation = self._ledger.running(target.runtime)
        if allocation is None or allocation.state == State.GRANTED:
            return self._start(target, listener)
        # Release any machine that came late for an abandoned request. It has no supervisor.
        self._machines.reconcile(listener, states=(State.ABANDONED,))
        self._refuse_other_hardware(allocation, target.hardware)
        runtime = self.connect(allocation)
        runtime.boot(target.project if target.kernel else None)
        self._budget.share_out(self.reach, listener)
        return runtime

    def _start(self, target: Target, listener: Listener) -> Runtime:
        name = target.runtime
        if not target.start and self._ledger.running(name) is None:
            raise not_running(name)
        began, allocation, earlier_stop = time.monotonic(), None, self._ledger.last_stop(name)

        def check_still_wanted() -> None:
            if self._ledger.last_stop(name) != earlier_stop:
                raise _stopped_meanwhile(name)

        try:
            with self._ledger.name_lock(name):
                check_still_wanted()
                allocation, machine = self._obtain(target, check_still_wanted, listener)
                check_still_wanted()
                self._ledger.join(allocation)
                if allocation.state == State.GRANTED and allocation.hourly_rate is None:
                    allocation = self._machines.note_rate(allocation)
                runtime = self.connect(allocation, machine)
                if allocation.state == State.GRANTED:
                    runtime.predecessor = self._ledger.predecessor(name)
                listener(Progress("provision", f"Setting up {allocation.hardware}"))
                runtime.boot(target.project if target.kernel else None)
            self._budget.share_out(self.reach, listener)
            if allocation.state == State.GRANTED:
                runtime.drive.open(listener)
        except BaseException:
            if allocation:
                self._release_if_empty(allocation, listener)
            raise
        ready = self._ledger.apply(allocation, Change.SET_UP, was_ready=True)
        if ready.state != State.ACTIVE:
            raise _stopped_meanwhile(name)
        if allocation.state == State.GRANTED:
            listener(Receipt("provision", self._describe(allocation, time.monotonic() - began)))
        return runtime

    def _obtain(
        self, target: Target, check_still_wanted: Callable[[], None], listener: Listener
    ) -> tuple[Allocation, Machine | None]:
        """The machine that an earlier call left under this name, or else a new one."""
        name = target.runtime
        self._machines.reconcile(listener, held=name)
        if self._ledger.predecessor(name):
            with logged(ProviderError):
                self._machines.listing()
        allocation = self._ledger.running(name)
        if allocation and not _suits(allocation, target.hardware) and allocation.is_unclaimed:
            self._machines.release(allocation, listener)
            allocation = None
        if allocation is None and not target.start:
            raise not_running(name)
        if allocation is None:
            return self._allocate(target, check_still_wanted, listener)
        self._refuse_other_hardware(allocation, target.hardware)
        return allocation, None

    def _allocate(
        self, target: Target, check_still_wanted: Callable[[], None], listener: Listener
    ) -> tuple[Allocation, Machine]:
        store = None if target.ephemeral else target.store or self._settings._store
        if target.project and store:
            self._stores.refuse_foreign(store, target.project)
            self.refuse_second_writer(target.runtime, store, target.project)
        self._stores.at(store).check()
        hardware = target.hardware or self._usual_hardware(target, listener)
        for other in self._ledger.allocations(LIVE) if self._settings.budget_units else ():
            self._machines.locate(other)  # So that one that has gone no longer counts as spending.
        self._budget.admit(hardware)
        if caveats := self._machines.provider.caveats:
            listener(warning("provider_caveats", caveats))
        return first_in_stock(
            hardware,
            target.wait,
            lambda one: self._machines.allocate(target.runtime, one, store, listener),
            check_still_wanted,
            listener,
        )

    def _usual_hardware(self, target: Target, listener: Listener) -> Hardware:
        default = Hardware.parse(self._settings.accelerator)
        project = target.project or target.hardware_of
        predecessor = self._ledger.predecessor(target.runtime)
        earlier = (
            row for row in self._ledger.select(Allocation) if project in row.projects and row.store
        )
        if not self._settings._is_set("accelerator") and (last := next(earlier, None)):
            # One that takes a lost runtime's place is expected to be of its kind.
            if last.hardware not in (default, predecessor and predecessor.hardware):
                text = f"Project {project!r} was last used on {last.hardware}, so it gets that."
                listener(notice("usual_hardware", text))
            return last.hardware
        return predecessor.hardware if predecessor else default

    def _release_if_empty(self, allocation: Allocation, listener: Listener) -> None:
        allocation = self._ledger.apply(allocation, Change.GIVE_BACK_UNUSED)
        if allocation.state == State.RELEASING:
            self._machines.release(allocation, listener)
        self.forget_closed()

    def _finish_release(self, runtime: Runtime, listener: Listener) -> None:
        """The runtime has made its last save, at its own or another client's wish."""
        with self._ledger.name_lock(runtime.allocation.name):
            if self._machines.release(runtime.allocation, listener) == "verified":
                self._ledger.apply(runtime.allocation, Change.LOSE_UNDER_WORK, fate="was released")
        self.forget_closed()

    def _refuse_other_hardware(self, allocation: Allocation, wanted: Hardware | None) -> None:
        if wanted is None or _suits(allocation, wanted):
            return
        if self._machines.locate(allocation) is None:
            raise RuntimeLostError(f"Runtime {allocation.name!r} is gone. Try again.")
        raise InvalidRequestError(
            f"Runtime {allocation.name!r} has {allocation.hardware}, not {wanted}.",
            remedy("Move it with {}.", "switch", hardware=wanted, runtime=allocation.name),
            remedy("Or start another beside it with {}.", runtime="NAME"),
        )

    def _describe(self, allocation: Allocation, seconds: float) -> str:
        ready = f"Runtime {allocation.name!r} is ready after {format_duration(seconds)}"
        if self._machines.provider.runs_here:
            return f"{ready}, on this computer. No {allocation.hardware} was provisioned."
        rate = f", {allocation.hourly_rate:.2f} units an hour" if allocation.hourly_rate else ""
        mounted = ", Drive mounted" if allocation.storage.needs_mount else ""
        return f"{ready}: {allocation.hardware}{rate}{mounted}."


def _suits(allocation: Allocation, wanted: Hardware | None) -> bool:
    return wanted is None or allocation.hardware.satisfies(wanted)


def _stopped_meanwhile(name: str) -> NoRuntimeError:
    return NoRuntimeError(
        f"Runtime {name!r} was stopped while it started, so nothing was run. Start it again."
    )


def not_running(name: str) -> NoRuntimeError:
    return NoRuntimeError(
        f"Runtime {name!r} is not running.", remedy("Start it with {}.", "start", runtime=name)
    )
