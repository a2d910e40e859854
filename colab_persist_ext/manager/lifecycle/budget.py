"""Turns `budget_units` into a moment at which each runtime releases itself, with no client."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta

from colab_persist_ext.advice import Advice, remedy
from colab_persist_ext.errors import (
    AllocationRefusedError,
    ColabPersistError,
    InvalidRequestError,
    RuntimeLostError,
)
from colab_persist_ext.events import Listener, Notice, warning
from colab_persist_ext.manager.connection.runtime import Runtime
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.ledger.rows import Allocation
from colab_persist_ext.manager.ledger.spending import lives
from colab_persist_ext.manager.ledger.states import LIVE
from colab_persist_ext.manager.settings import Settings
from colab_persist_ext.protocol import calls
from colab_persist_ext.providers.hardware import Hardware

_WARNING_SHARE = 0.8
_SLACK_SECONDS = 5


@dataclass
class Budget:
    _settings: Settings
    _ledger: Ledger
    _has_warned: bool = False

    def spent(self) -> float:
        """The units spent in this calendar month."""
        start = _month()[0]
        return sum(life.units_since(start) for life in lives(self._ledger, start, at_most=True))

    def warnings(self) -> list[str]:
        cap = self._settings.budget_units
        if cap is None or (spent := self.spent()) < _WARNING_SHARE * cap:
            return []
        text = f"About {spent:.1f} of this month's budget of {cap:g} units are spent."
        return [Advice(text, "At the cap, runtimes save and release themselves.", kind="budget")]

    def admit(self, hardware: Hardware) -> None:
        cap, provider = self._settings.budget_units, self._settings._provider_type
        if cap is None or not provider.bills:
            return
        if not provider.reports_units:
            raise InvalidRequestError(
                "This provider gives no rates, so budget_units cannot hold. Use max_seconds."
            )
        if self.spent() >= cap * 0.999:  # A runtime that left at the cap may fall just short of it.
            raise AllocationRefusedError(
                f"This month's budget of {cap:g} units is spent, so no {hardware} was started.",
                remedy("See {}.", "spending"),
                "Only the account's owner may raise budget_units.",
            )

    def share_out(self, reach: Callable[[Allocation], Runtime], listener: Listener) -> None:
        """Tell each runtime when the budget runs out. They share it, so all get one deadline."""
        if (cap := self._settings.budget_units) is None or not self._settings._provider_type.bills:
            return
        if not self._has_warned:
            for text in self.warnings():
                self._has_warned = True
                listener(Notice(text, warning=True))
        now, (start, end) = time.time(), _month()
        month = lives(self._ledger, start, at_most=True)
        running = [life for life in month if life.allocation.state in LIVE]
        spent, pace = (
            sum(life.units_since(start) for life in month),
            sum(life.rate or 0 for life in running) / 3600,
        )

        def reaching(units: float) -> float:
            moment = now + (units - spent) / pace if pace else math.inf
            return moment if moment < end or not pace else end + units / pace

        for life in running:
            allocation, born = life.allocation, life.allocation.requested_at
            if life.rate is None:
                text = f"The budget leaves out runtime {allocation.name!r}, whose rate is unknown."
                listener(warning("no_rate", text, "Set max_seconds."))
            elif (
                abs(reaching(cap) - born - (allocation.budget_seconds or -math.inf))
                > _SLACK_SECONDS
            ):
                terms = {
                    "budget_seconds": reaching(cap) - born,
                    "budget_warning_seconds": reaching(_WARNING_SHARE * cap) - born,
                }
                try:
                    reach(allocation).control.call(calls.Configure(terms))
                    self._ledger.update(
                        allocation, budget_seconds=terms["budget_seconds"], limited_at=now
                    )
                except RuntimeLostError:
                    continue  # The next call gives its share to the others.
                except ColabPersistError as error:
                    text = f"Runtime {allocation.name!r} was not told its share of the budget."
                    listener(warning("budget", text, error))


def _month() -> tuple[float, float]:
    """Its start and its end, in this computer's time zone."""
    first = datetime.fromtimestamp(time.time()).replace(
        day=1, hour=0, minute=0, second=0, microsecond=0
    )
    return first.timestamp(), (first + timedelta(days=32)).replace(day=1).timestamp()
