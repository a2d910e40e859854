"""Works out, from the ledger, how long each runtime lived, who kept it busy, and what that cost."""

import itertools
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta

from colab_persist_ext.events import format_duration
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.ledger.rows import Allocation, Spell
from colab_persist_ext.manager.ledger.states import GONE, State
from colab_persist_ext.manager.results import SpendingRow
from colab_persist_ext.protocol.records import Policy

_LONGEST_LIFE_SECONDS = 24 * 3600  # Colab's own limit.


@dataclass(frozen=True)
class Life:
    """A runtime's time. It `is_estimate` if nobody saw its end, or its rate is guessed."""

    allocation: Allocation
    ended_at: float
    rate: float | None
    is_estimate: bool
    spells: Sequence[Spell]

    def units_since(self, moment: float) -> float:
        return (
            (self.rate or 0)
            * max(self.ended_at - max(self.allocation.requested_at, moment), 0)
            / 3600
        )


def lives(ledger: Ledger, since: float, at_most: bool = False) -> list[Life]:
    """With `at_most`, work whose end nobody has learned lasted for as long as it could have."""
    rows = [row for row in ledger.select(Allocation) if row.endpoint]
    rates = {row.hardware: row.hourly_rate for row in reversed(rows) if row.hourly_rate}
    recent = [
        row
        for row in rows
        if row.state not in GONE or row.requested_at > since - _LONGEST_LIFE_SECONDS
    ]
    spells = defaultdict(list)
    for spell in ledger.select(Spell):
        spells[spell.allocation].append(spell)
    return [_life(row, spells[row.id], rates.get(row.hardware), at_most) for row in recent]


def cost_of(ledger: Ledger, allocation: Allocation) -> str:
    (life,) = (
        each
        for each in lives(ledger, allocation.requested_at)
        if each.allocation.id == allocation.id
    )
    length = format_duration(life.ended_at - allocation.requested_at)
    up = f"It was up {'about ' * life.is_estimate}{length}"
    return (
        f"{up}, at an unknown cost."
        if life.rate is None
        else f"{up}, which cost about {life.units_since(0):.2f} units."
    )


def tally(ledger: Ledger, since: float, bills: bool) -> tuple[SpendingRow, ...]:
    """Projects that work at once share the time, as all those on a runtime share its idle time."""
    rows: dict[tuple[str, str, str], SpendingRow] = {}
    for life in lives(ledger, since):
        rate, hardware = life.rate if bills else 0, str(life.allocation.hardware)
        for start, end, working in _stretches(life, since):
            projects = working or set(life.allocation.projects or ("",))
            for project in projects:
                key, seconds = (
                    (str(date.fromtimestamp(start)), project, hardware),
                    (end - start) / len(projects),
                )
                row = rows.get(key, SpendingRow(*key))
                rows[key] = replace(
                    row,
                    working_seconds=row.working_seconds + seconds * bool(working),
                    idle_seconds=row.idle_seconds + seconds * (not working),
                    units=None
                    if rate is None or row.units is None
                    else row.units + rate * seconds / 3600,
                    is_estimate=row.is_estimate or life.is_estimate,
                )
    return tuple(rows[key] for key in sorted(rows))


def _life(
    allocation: Allocation, spells: Sequence[Spell], usual_rate: float | None, at_most: bool
) -> Life:
    rate, born = allocation.hourly_rate or usual_rate, allocation.requested_at
    is_borrowed = rate != allocation.hourly_rate
    if allocation.state not in GONE:
        return Life(allocation, time.time(), rate, is_borrowed, spells)
    if allocation.state == State.RELEASED and allocation.seen_gone_at:
        return Life(allocation, allocation.seen_gone_at, rate, is_borrowed, spells)
    signs = [born, allocation.alive_at, allocation.limited_at]
    last_sign = max(signs + [spell.ended_at or spell.began_at for spell in spells])
    last = max(spells, key=lambda spell: spell.ended_at or math.inf, default=None)
    if any(spell.was_cut_off for spell in spells) or (last and not (last.ended_at or at_most)):
        return Life(allocation, last_sign, rate, True, spells)
    # It left unwatched: after its last work and the idle time, and before it was missed.
    policy = allocation.policy or Policy()
    rested = (last.ended_at or math.inf) if last else born
    limits = [
        policy.max_seconds,
        allocation.budget_seconds,
        rate and policy.max_units and policy.max_units / rate * 3600,
    ]
    ended_at = min(
        rested + (0 if last and last.stops else policy.idle_seconds),
        born + min(filter(None, [*limits, _LONGEST_LIFE_SECONDS])),
        allocation.seen_gone_at or time.time(),
    )
    return Life(allocation, max(ended_at, last_sign), rate, True, spells)


def _stretches(life: Life, since: float) -> Iterator[tuple[float, float, set[str]]]:
    """The life, cut at each midnight and wherever work began or ended, with who worked."""
    start, end = max(life.allocation.requested_at, since), life.ended_at
    changes = [(start, "", 0), (end, "", 0)]
    for spell in life.spells:
        changes += [(spell.began_at, spell.project, 1), (spell.ended_at or end, spell.project, -1)]
    midnight = datetime.fromtimestamp(start).replace(hour=0, minute=0, second=0, microsecond=0)
    while (midnight := midnight + timedelta(days=1)).timestamp() < end:
        changes.append((midnight.timestamp(), "", 0))
    running: Counter[str] = Counter()
    for (moment, project, change), (then, _, _) in itertools.pairwise(sorted(changes)):
        running[project] += change
        if start <= moment < then <= end:
            yield moment, then, set(+running)
