"""Keeps a runtime's proxy token fresh, and tells an expired token from a dead machine."""

import time

from colab_persist_ext.errors import ProviderError, RuntimeLostError
from colab_persist_ext.manager.context import Context
from colab_persist_ext.manager.ledger import Allocation
from colab_persist_ext.manager.release import locate
from colab_persist_ext.providers.base import Machine

_EARLY_SECONDS = 300


class MachineAccess:
    """Implements `jupyter.server.Access`."""

    def __init__(self, context: Context, allocation: Allocation, machine: Machine | None) -> None:
        self._context = context
        self._allocation = allocation
        self._lost = False
        self._adopt(machine or self._locate())

    def current(self) -> Machine:
        if self._lost or time.time() > self._renew_at:
            self.renew()
        return self._machine

    def renew(self) -> bool:
        try:
            self._adopt(self._locate())
        except ProviderError:  # It proves nothing, and the token that we have may still work.
            return False
        return True

    def _locate(self) -> Machine:
        machine = None if self._lost else locate(self._context, self._allocation)
        if machine is None:
            self._lost = True
            raise RuntimeLostError(
                f"Runtime {self._allocation.name!r} is gone: it released itself or was reclaimed. "
                "The next cell resumes from the newest checkpoint."
            )
        return machine

    def _adopt(self, machine: Machine) -> None:
        self._machine, self._renew_at = machine, float("inf")
        if machine.expires_at is not None:
            lifetime = machine.expires_at - time.time()
            self._renew_at = machine.expires_at - min(_EARLY_SECONDS, lifetime / 2)
