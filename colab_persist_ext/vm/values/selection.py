"""Chooses the variables that a save can take, and says why it cannot take the others."""

import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from itertools import chain
from typing import NamedTuple

from colab_persist_ext.events import format_bytes
from colab_persist_ext.vm.values.arrays import viewable_arrays
from colab_persist_ext.vm.values.records import Record, TooLargeError
from colab_persist_ext.vm.values.reduction import (
    Attend,
    RawBytes,
    Sender,
    UnfitError,
    explain,
    message_of,
)
from colab_persist_ext.vm.values.sharing import Owners, Survey, UnsteadyError, cut, survey

_SEARCH_WINDOW = 1 << 20
_HOLDS_SECRET = "it holds a secret"


class TooMuch(str):
    """A reason for leaving a variable out that a higher limit would remove."""


class Selection(NamedTuple):
    names: list[str]
    records: list[Record]
    skipped: dict[str, str]


def select(
    variables: Mapping[str, object],
    limit: float,
    secrets: Collection[str],
    attend: Attend,
    is_free: Callable[[RawBytes], bool] = Sender.is_free,
) -> Selection:
    """Pickle what can be, holds none of `secrets`, and fits in `limit` bytes all together."""
    secrets = [secret for secret in secrets if secret]
    sender = Sender(sys.version_info[:2], viewable_arrays(variables.values()), is_free=is_free)
    surveys: dict[str, Survey] = {}
    skipped: dict[str, str] = {}
    for name, value in variables.items():
        try:
            surveys[name] = _examine(value, sender, limit, secrets, attend(name))
        except UnfitError as error:
            skipped[name] = error.args[0]
    records = _fit(surveys, skipped, sender, limit, attend)
    # A small view may have failed only for the array behind it. Without that, it is a copy.
    wholes = {id(arrays[0]) for arrays in sender.arrays.values()}
    lost = {name: why for name, why in skipped.items() if id(variables[name]) in wholes}
    if 0 < len(lost) < len(skipped):
        others = {name: value for name, value in variables.items() if name not in lost}
        rest = select(others, limit, secrets, attend, is_free)
        return rest._replace(skipped=rest.skipped | lost)
    return Selection([name for name in surveys if name not in skipped], records, skipped)


def _examine(
    value: object,
    sender: Sender,
    limit: float,
    secrets: Collection[str],
    attendance: AbstractContextManager[object],
) -> Survey:
    try:
        with attendance:
            alone = survey(value, sender, limit)
        if not secrets or not _holds_any(alone.record, secrets):
            return alone
    except TooLargeError:
        raise UnfitError(TooMuch(f"it is larger than the limit of {format_bytes(limit)}")) from None
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        if not any(secret in message_of(error) for secret in secrets):
            raise UnfitError(explain(error)) from None
    raise UnfitError(_HOLDS_SECRET)


def _fit(
    surveys: Mapping[str, Survey],
    skipped: dict[str, str],
    sender: Sender,
    limit: float,
    attend: Attend,
) -> list[Record]:
    """The records of as many variables as fit. Those that do not are added to `skipped`."""
    while True:
        remaining = {name: alone for name, alone in surveys.items() if name not in skipped}
        try:
            records = cut(remaining, sender, attend)
        except UnsteadyError as error:
            skipped |= dict.fromkeys(sorted(error.owners), str(error))
            continue
        excess = _excess(remaining, records, limit)
        if not excess:
            return [record for _, record in records]
        skipped |= dict.fromkeys(
            excess, TooMuch(f"the total would pass the limit of {format_bytes(limit)}")
        )


def _excess(
    surveys: Mapping[str, Survey], records: list[tuple[Owners, Record]], room: float
) -> list[str]:
    """The variables that do not fit when the smallest go first. Shared data counts once."""
    needs: dict[str, list[int]] = {name: [] for name in surveys}
    for number, (owners, _) in enumerate(records):
        for name in owners:
            needs[name].append(number)
    admitted: set[str] = set()
    paid: set[int] = set()
    for name in sorted(surveys, key=lambda name: surveys[name].record.size):
        cost = sum(records[number][1].size for number in needs[name] if number not in paid)
        if cost <= room:
            admitted.add(name)
            paid.update(needs[name])
            room -= cost
    return [name for name in surveys if name not in admitted]


def _holds_any(record: Record, secrets: Collection[str]) -> bool:
    # NumPy keeps text as UTF-32.
    needles = [s.encode(code, "surrogatepass") for s in secrets for code in ("utf-8", "utf-32-le")]
    overlap = max(map(len, needles))
    windows = (
        bytes(part[start : start + _SEARCH_WINDOW + overlap])
        for part in chain((b.read() for b in record.blobs if b.may_hold_text), record.chunks)
        for start in range(0, len(part), _SEARCH_WINDOW)
    )
    return any(needle in window for window in windows for needle in needles)
