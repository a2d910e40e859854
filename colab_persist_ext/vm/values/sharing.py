"""Cuts variables into records so that shared objects stay shared and failures stay apart.

One pickle of everything keeps identity but fails as a whole; one pickle for each variable does
the opposite. So objects are grouped by their *owners*, the set of variables that reach them, and
each group is a record. What an object points to has at least its owners, so records never form
a cycle. A record that fails to load costs its owners alone, and each of them did hold the
object that failed.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from io import BufferedReader
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from colab_persist_ext.vm.values.records import (
    Address,
    ReadApart,
    Record,
    RecordLayout,
    read_record,
    write_record,
)
from colab_persist_ext.vm.values.reduction import (
    Attend,
    Receiver,
    Sender,
    UnfitError,
    explain,
    is_importable,
    unattended,
)

Owners = frozenset[str]


class UnsteadyError(UnfitError):
    """What these variables hold could be pickled once but not twice, as when a thread is at it."""

    def __init__(self, owners: Owners, cause: BaseException) -> None:
        super().__init__(f"it changed while it was being copied ({type(cause).__name__})")
        self.owners = owners


@dataclass(frozen=True)
class Survey:
    """A variable pickled on its own, with the objects that this reached, by id."""

    value: object
    record: Record
    reached: dict[int, object]


def survey(value: object, sender: Sender, limit: float = float("inf")) -> Survey:
    reached: dict[int, object] = {}

    def note(found: object) -> None:
        reached[id(found)] = found  # Kept alive, or a later object could take its id.

    return Survey(value, write_record([value], sender, note, limit), reached)


def cut(
    surveys: Mapping[str, Survey], sender: Sender, attend: Attend = unattended
) -> list[tuple[Owners, Record]]:
    """One record for each variable, in order, and then those of the objects that they share."""
    owners_of = _shared_objects(surveys)
    groups = sorted(set(owners_of.values()), key=lambda owners: (len(owners), sorted(owners)))
    numbers = {owners: number for number, owners in enumerate(groups, len(surveys))}
    members: dict[Owners, list[object]] = {owners: [] for owners in groups}
    addresses: dict[int, Address] = {}

    def locate(writing: Owners, found: object) -> Address | None:
        owners = owners_of.get(id(found))
        if owners is None or not owners > writing:
            return None
        if id(found) not in addresses:
            addresses[id(found)] = numbers[owners], len(members[owners])
            members[owners].append(found)
        return addresses[id(found)]

    def write(objects: list[object], owners: Owners) -> Record:
        try:
            with attend(min(owners)):
                return write_record(objects, sender, partial(locate, owners))
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            raise UnsteadyError(owners, error) from error

    records = []
    for name, alone in surveys.items():
        owner = frozenset({name})
        shares = not owners_of.keys().isdisjoint(alone.reached)
        records.append((owner, write([alone.value], owner) if shares else alone.record))
    # Fewest owners first: by its turn, a group has been asked for all that others point to.
    return records + [(owners, write(members[owners], owners)) for owners in groups]


def _shared_objects(surveys: Mapping[str, Survey]) -> dict[int, Owners]:
    first_owner: dict[int, str] = {}
    all_owners: dict[int, list[str]] = defaultdict(list)
    for name, alone in surveys.items():
        for key, found in alone.reached.items():
            if first_owner.setdefault(key, name) != name and _has_identity(found):
                all_owners[key].append(name)
    groups: dict[Owners, Owners] = {}
    shared = ((key, frozenset([first_owner[key], *names])) for key, names in all_owners.items())
    return {key: groups.setdefault(owners, owners) for key, owners in shared}


def _has_identity(found: Any) -> bool:
    """False for what is the same wherever it is pickled, and would only tie records together."""
    kind = type(found)
    if issubclass(kind, type | FunctionType | BuiltinFunctionType):
        return not is_importable(found)
    if kind is tuple:
        return bool(found)
    dtypes = [getattr(sys.modules.get(library), "dtype", ()) for library in ("numpy", "torch")]
    return not issubclass(kind, (ModuleType, CodeType, *dtypes))


class Loader:
    """Reads each record when a variable first needs it."""

    def __init__(
        self,
        layouts: Sequence[RecordLayout],
        open_record: Callable[[int], AbstractContextManager[BufferedReader]],
        namespace: dict[str, Any],
        read_apart: ReadApart | None = None,
    ) -> None:
        self._read_apart = read_apart
        self._layouts, self._open_record = layouts, open_record
        self._receiver = Receiver(namespace)
        self._loaded: dict[int, list[object]] = {}

    def value(self, number: int) -> object:
        return self._objects(number)[0]

    def bind(
        self,
        variables: Iterable[tuple[str, int]],
        attend: Attend = unattended,
        into: dict[str, Any] | None = None,
    ) -> dict[str, str]:
        """Load these variables into the namespace, or else `into`, and say why any are missing.

        Loading can run the notebook's code, such as a `__setstate__`, which may use a variable
        that comes later. So failures are tried again for as long as others succeed.
        """
        pending, target = dict(variables), self._receiver.namespace if into is None else into
        while True:
            failures = {}
            for name, number in pending.items():
                try:
                    with attend(name):
                        target[name] = self.value(number)
                except KeyboardInterrupt:
                    raise
                except BaseException as error:
                    failures[name] = explain(error)
            if len(failures) in (0, len(pending)):
                return failures
            pending = {name: pending[name] for name in failures}

    def _objects(self, number: int) -> list[object]:
        if number not in self._loaded:
            layout = self._layouts[number]
            needed = [self._objects(need) for need in layout["needs"]]
            with self._open_record(number) as file:
                self._loaded[number] = read_record(
                    file, layout, needed, self._receiver, self._read_apart
                )
        return self._loaded[number]
