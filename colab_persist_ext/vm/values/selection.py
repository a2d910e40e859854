"""Chooses the variables that a save can take, and says why it cannot take the others."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import chain

from colab_persist_ext.events import format_bytes
from colab_persist_ext.vm.reduction import (
    Guard,
    Remark,
    Remarks,
    Routine,
    Sender,
    UnfitError,
    UnreadableError,
    explain,
    message_of,
)
from colab_persist_ext.vm.values.arrays import viewable_arrays
from colab_persist_ext.vm.values.data import HOLDS_SECRET
from colab_persist_ext.vm.values.parts import arrays_in, by_path, texts_of
from colab_persist_ext.vm.values.records import Record, TooLargeError
from colab_persist_ext.vm.values.sharing import Owners, Survey, UnsteadyError, cut, survey

SALVAGE_PREFIX = "the tensors of "
"""Begins the name under which the arrays of a lost variable or part are saved."""
_SEARCH_WINDOW = 1 << 20


class TooMuch(str):
    """A reason for leaving a variable out that a higher limit would remove."""


class Unreadable(str):
    """A reason for leaving a variable out that lets the save keep its previous version."""


class _ResizedError(Exception):
    """Another thread has resized a container while it was being pickled."""


@dataclass
class Selection:
    names: list[str]
    records: list[tuple[Owners, Record]]
    skipped: dict[str, str]
    template: Sender
    """The sender with which the same values would give the same records again."""
    missing_parts: dict[str, str]
    caveats: dict[str, str]


def select(
    variables: Mapping[str, object], limit: float, template: Sender, guard: Guard
) -> Selection:
    """Pickle what can be, holds no secret, and fits in `limit` bytes all together."""
    values = list(variables.values())
    sender = replace(template, variables=values, arrays=viewable_arrays(values))
    try:
        surveys, skipped = _survey_all(variables, sender, limit, guard)
    except _ResizedError:
        careful = replace(template, copies_containers=True)
        return select(variables, limit, careful, guard)
    parts = _about(surveys, sender.left_out)
    lost = {name: variables[name] for name, why in skipped.items() if type(why) in (str, Routine)}
    lost |= {path: remark.about for path, remark in parts.items()}
    salvage = {SALVAGE_PREFIX + k: found for k, v in lost.items() if (found := arrays_in(v))}
    surveys |= _survey_all(salvage, sender, limit, guard)[0]
    records = _fit(surveys, skipped, sender, limit, guard)
    # A view may have been skipped only because its base array was. Try again without that array, so
    # that the view is saved as a copy.
    wholes = {id(arrays[0]) for arrays in sender.arrays.values()}
    gone = {name: why for name, why in skipped.items() if id(variables.get(name)) in wholes}
    if 0 < len(gone) < len(skipped):
        others = {name: value for name, value in variables.items() if name not in gone}
        rest = select(others, limit, template, guard)
        return replace(rest, skipped=rest.skipped | gone)
    kept = {name: alone for name, alone in surveys.items() if name not in skipped}
    caveats = {
        name: f"it names {path}, which is not saved"
        for name, alone in kept.items()
        if (path := alone.record.unsaved_path) and is_variable(name)
    }
    caveats |= texts_of(_about(kept, sender.caveats))
    return Selection(list(kept), records, skipped, template, texts_of(parts), caveats)


def _about(surveys: Mapping[str, Survey], remarks: Remarks) -> dict[str, Remark]:
    """The remarks about parts of these variables, by path. Running functions' locals get none."""
    named = {name: alone for name, alone in surveys.items() if is_variable(name)}
    reached = {k: remarks[k] for alone in named.values() for k in remarks.keys() & alone.reached}
    return by_path(reached, {name: alone.value for name, alone in named.items()})


def is_variable(name: str) -> bool:
    """Whether a saved name is a variable, and not a local, a library's state or salvage."""
    return "." not in name and " " not in name


def _survey_all(
    variables: Mapping[str, object], sender: Sender, limit: float, guard: Guard
) -> tuple[dict[str, Survey], dict[str, str]]:
    surveys, skipped = {}, {}
    for name, value in variables.items():
        try:
            surveys[name] = _examine(name, value, sender, limit, guard)
        except UnfitError as error:
            skipped[name] = error.args[0]
    return surveys, skipped


def _examine(name: str, value: object, sender: Sender, limit: float, guard: Guard) -> Survey:
    try:
        with guard(name):
            alone = survey(value, sender, limit)
        if whole := sender.left_out.get(id(value)):
            raise UnfitError(whole.text)
        if not sender.secrets or not _holds_any(alone.record, sender.secrets):
            return alone
    except TooLargeError:
        raise UnfitError(TooMuch(f"it is larger than the limit of {format_bytes(limit)}")) from None
    except UnreadableError as error:
        raise UnfitError(Unreadable(error)) from None
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        message = message_of(error)
        if "during iteration" in message and not sender.copies_containers:
            raise _ResizedError from None
        if not any(secret in message for secret in sender.secrets):
            raise UnfitError(explain(error)) from None
    raise UnfitError(HOLDS_SECRET)


def _fit(
    surveys: Mapping[str, Survey],
    skipped: dict[str, str],
    sender: Sender,
    limit: float,
    guard: Guard,
) -> list[tuple[Owners, Record]]:
    """The records of as many variables as fit. Those that do not are added to `skipped`."""
    while True:
        remaining = {name: alone for name, alone in surveys.items() if name not in skipped}
        try:
            records = cut(remaining, sender, guard)
        except UnsteadyError as error:
            skipped |= dict.fromkeys(sorted(error.owners), str(error))
            continue
        excess = _excess(remaining, records, limit)
        if not excess:
            return records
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
