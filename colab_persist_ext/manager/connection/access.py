"""A machine's address and token, renewed for as long as the machine lasts."""

import threading
import time
from typing import Any, Protocol

from colab_persist_ext.base.logs import logged
from colab_persist_ext.errors import (
    ProviderError,
    RuntimeLostError,
    RuntimeUnreachableError,
    SignInError,
)
from colab_persist_ext.manager.ledger.database import closed_error
from colab_persist_ext.manager.ledger.notifier import Notifier
from colab_persist_ext.manager.ledger.rows import Allocation
from colab_persist_ext.providers.base import Machine, Provider

_EARLY_SECONDS = 300

_RETRY_SECONDS = 20


class Locator(Protocol):
    """What a connection needs of whoever keeps the books on its machine."""

    notifier: Notifier

    @property
    def provider(self) -> Provider: ...

    def locate(self, allocation: Allocation) -> Machine | None: ...

    def is_live(self, allocation: Allocation) -> bool: ...

    def note_limits(self, allocation: Allocation, changes: dict[str, Any]) -> None: ...

    def note_ability(self, allocation: Allocation, ability: str, works: bool) -> None: ...


class MachineAccess:
    """Implements `jupyter.server.Access`. Once it has ended, nothing reaches the machine."""

    def __init__(self, machines: Locator, allocation: Allocation, machine: Machine | None) -> None:
        self._machines = machines
        self._allocation = allocation
        self._ended = threading.Event()
        self._lost = False
        self._renew_at = 0.0
        self._adopt(machine or self._locate())

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set()

    def current(self) -> Machine:
        self.pause(0)
        if time.time() > self._renew_at:
            self._renew_at = time.time() + _RETRY_SECONDS
            with logged(SignInError):  # The token that we have may still work.
                self.renew()
        return self._machine

    def renew(self) -> bool:
        self.pause(0)
        try:
            self._adopt(self._locate())
        except ProviderError:  # It proves nothing.
            return False
        return True

    def pause(self, seconds: float) -> None:
        if self._ended.wait(seconds):
            raise self._ending()

    def end(self, lost: bool) -> None:
        self._lost |= lost
        self._ended.set()

    def _locate(self) -> Machine:
        machine = self._machines.locate(self._allocation)
        if machine is None:
            self.end(lost=True)
            raise self._ending()
        return machine

    def _ending(self) -> RuntimeLostError | RuntimeUnreachableError:
        if not self._lost:
            return closed_error()
        return RuntimeLostError(
            f"Runtime {self._allocation.name!r} is gone: it released itself or was reclaimed. "
            "The next cell resumes from the newest checkpoint."
        )

    def _adopt(self, machine: Machine) -> None:
        self._machine, self._renew_at = machine, float("inf")
        if machine.expires_at is not None:
            lifetime = machine.expires_at - time.time()
            self._renew_at = machine.expires_at - min(_EARLY_SECONDS, lifetime / 2)
