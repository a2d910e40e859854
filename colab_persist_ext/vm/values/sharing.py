"""Cuts variables into records so that shared objects stay shared and failures stay apart.

One pickle of everything keeps identity but fails as a whole; one pickle for each variable does
the opposite. So objects are grouped by their *owners*, the set of variables that reach them, and
each group is a record. What an object points to has at least its owners, so records never form
a cycle. A record that fails to load is read again, with placeholders for the parts that fail. If
that fails too, it costs its owners alone, and each of them did hold the object that failed.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from io import BufferedReader
from typing import Any

from colab_persist_ext.base.logs import logged
from colab_persist_ext.vm.reduction import (
    Guard,
    Receiver,
    Sender,
    UnfitError,
    explain,
    has_identity,
    unguarded,
)
from colab_persist_ext.vm.values.placeholders import Placeholder
from colab_persist_ext.vm.values.records import (
    Address,
    ReadApart,
    Record,
    RecordLayout,
    RecordReader,
    write_record,
)

Owners = frozenset[str]


class UnsteadyError(UnfitError):
    """These variables pickled once and failed the second time, as when a thread changes them."""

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
    surveys: Mapping[str, Survey], sender: Sender, guard: Guard = unguarded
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
            with guard(min(owners)):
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
    # Groups with fewer owners go first, since writing one adds members to those with more.
    return records + [(owners, write(members[owners], owners)) for owners in groups]


def _shared_objects(surveys: Mapping[str, Survey]) -> dict[int, Owners]:
    first_owner: dict[int, str] = {}
    all_owners: dict[int, list[str]] = defaultdict(list)
    for name, alone in surveys.items():
        for key, found in alone.reached.items():
            if first_owner.setdefault(key, name) != name and has_identity(found):
                all_owners[key].append(name)
    groups: dict[Owners, Owners] = {}
    shared = ((key, frozenset([first_owner[key], *names])) for key, names in all_owners.items())
    return {key: groups.setdefault(owners, owners) for key, owners in shared}


class Loader:
    """Reads each record when a variable first needs it."""

    def __init__(
        self,
        layouts: Sequence[RecordLayout],
        open_record: Callable[[int], AbstractContextManager[BufferedReader]],
        receiver: Receiver,
        read_apart: ReadApart | None = None,
    ) -> None:
        self._read_apart = read_apart
        self._layouts, self._open_record = layouts, open_record
        self.receiver = receiver
        self._loaded: dict[int, list[object]] = {}
        self._failed: set[int] = set()
        self._lacking: dict[int, str] = {}  # Why some data of these records was not there.
        self.partly_loaded: dict[str, object] = {}
        """What could be read of the variables that `bind_forgivingly` did not bind."""
        self.stand_ins: dict[str, Placeholder] = {}
        """Placeholders for whole variables, which hold all their data and can be saved again."""

    def value(self, number: int) -> object:
        return self._objects(number, forgiving=False)[0]

    def bind(
        self, variables: Mapping[str, int], into: dict[str, Any], guard: Guard = unguarded
    ) -> dict[str, str]:
        """Load these variables, and say why any are missing.

        Loading can run the notebook's code, such as a `__setstate__`, which may use a variable
        that comes later. So failures are tried again for as long as others succeed.
        """
        while True:
            failures = _bind_each(variables, into, guard, lambda _, number: self.value(number))
            if len(failures) in (0, len(variables)):
                return failures
            variables = {name: variables[name] for name in failures}

    def bind_forgivingly(
        self, variables: Mapping[str, int], into: dict[str, Any], guard: Guard = unguarded
    ) -> dict[str, str]:
        """Like `bind`, but a part that fails becomes a placeholder, and the rest still loads."""
        failed = {name: variables[name] for name in self.bind(variables, into, guard)}
        return _bind_each(failed, into, guard, self._load_forgivingly)

    def _load_forgivingly(self, name: str, number: int) -> object:
        value, why = self._objects(number, forgiving=True)[0], self._lacking.get(number)
        if type(value) is Placeholder and not why:
            self.stand_ins[name], why = value, value._why
        if why:
            self.partly_loaded[name] = value
            raise UnfitError(why)
        return value

    def _objects(self, number: int, forgiving: bool) -> list[object]:
        if number not in self._loaded:
            needs = self._layouts[number]["needs"]
            needed = [self._objects(need, forgiving) for need in needs]
            if forgiving and number not in self._failed:
                with logged(Exception):
                    self._read(number, needed, forgiving=False)
            if number not in self._loaded:
                self._read(number, needed, forgiving)
            for need in self._lacking.keys() & needs:
                self._lacking.setdefault(number, self._lacking[need])
        return self._loaded[number]

    def _read(self, number: int, needed: list[list[object]], forgiving: bool) -> None:
        receiver, lacking = self.receiver, None
        counts = [(remarks, len(remarks)) for remarks in (receiver.placeholders, receiver.caveats)]
        try:
            with self._open_record(number) as file:
                layout = self._layouts[number]
                reader = RecordReader(file, layout, needed, receiver, self._read_apart)
                objects, lacking = reader.read_forgivingly() if forgiving else (reader.read(), None)
        except BaseException:
            self._failed.add(number)
            for remarks, count in counts:
                while len(remarks) > count:  # Drop the remarks about objects of the failed read.
                    remarks.popitem()
            raise
        self._loaded[number] = objects
        if lacking:
            self._lacking[number] = lacking


def _bind_each(
    variables: Mapping[str, int],
    into: dict[str, Any],
    guard: Guard,
    load: Callable[[str, int], object],
) -> dict[str, str]:
    failures = {}
    for name, number in variables.items():
        try:
            with guard(name):
                into[name] = load(name, number)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            failures[name] = explain(error)
    return failures
