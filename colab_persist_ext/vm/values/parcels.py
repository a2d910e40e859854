"""One variable on its way to another interpreter, with the globals that its code uses.

The wire form is a line of JSON followed by records.
"""

import json
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from io import BufferedReader, BytesIO, FileIO
from itertools import accumulate
from pathlib import Path
from types import FunctionType
from typing import Any, TypedDict

from colab_persist_ext.errors import TransferError
from colab_persist_ext.vm.reduction import Receiver, Sender, UnfitError, explain
from colab_persist_ext.vm.values.arrivals import belongs_to_ipython, names_to_bind, note_arrival
from colab_persist_ext.vm.values.records import RecordLayout, record_size, sha256_of
from colab_persist_ext.vm.values.sharing import Loader, Survey, cut, survey


@dataclass(frozen=True)
class Parcel:
    """A packed variable. `parts` are views of the live value, so send them before it changes."""

    name: str
    parts: Sequence[memoryview | bytes] = field(repr=False)

    @property
    def size(self) -> int:
        return sum(map(len, self.parts))

    def digest(self) -> str:
        return sha256_of(self.parts)


class _Header(TypedDict):
    names: list[str]  # The variable, then its globals. Name n is stored in record n.
    digests: dict[str, str]
    records: list[RecordLayout]


def pack(
    name: str, value: object, python: tuple[int, int] | None, is_for_older_release: bool = False
) -> Parcel:
    """Serialise `value` for a receiver on that version of Python, or on any if it is None."""
    try:
        sender = Sender(python, is_for_older_release=is_for_older_release, variables=[value])
        surveys = _survey_with_globals(name, value, sender)
        records = [record for _, record in cut(surveys, sender)]
        # Digests let a later parcel update a global or a definition. Data that was sent by name
        # belongs to the receiver from then on, so it gets none.
        tracked = list(surveys)[0 if isinstance(value, type | FunctionType) else 1 :]
        header = _Header(
            names=list(surveys),
            digests={key: surveys[key].record.digest() for key in tracked},
            records=[record.layout() for record in records],
        )
        parts = [part for record in records for part in record.parts()]
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        raise TransferError(f"The variable {name} cannot be sent: {explain(error)}.") from error
    return Parcel(name, [json.dumps(header).encode() + b"\n", *parts])


def unpack(source: Path | bytes, name: str, namespace: dict[str, Any]) -> object:
    """The value of the parcel in `source`. Its globals are bound in `namespace`; `name` is not."""
    try:
        raw: Any = FileIO(source) if isinstance(source, Path) else BytesIO(source)
        with BufferedReader(raw) as file:
            header, loader = _open(file, namespace)
            return _receive(header, loader, name, namespace)
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        raise TransferError(f"The variable {name} cannot be loaded: {explain(error)}.") from error


def _survey_with_globals(name: str, value: object, sender: Sender) -> dict[str, Survey]:
    surveys = {name: survey(value, sender)}
    while pending := [
        (key, used)
        for key, used in sender.uses.items()
        if key not in surveys and not belongs_to_ipython(key, used)
    ]:
        for key, used in pending:
            try:
                surveys[key] = survey(used, sender)
            except Exception as error:
                raise UnfitError(f"it uses {key}, and {explain(error)}") from error
    return surveys


def _open(file: BufferedReader, namespace: dict[str, Any]) -> tuple[_Header, Loader]:
    try:
        header: _Header = json.loads(file.readline())
        *starts, end = accumulate(map(record_size, header["records"]), initial=file.tell())
    except (ValueError, LookupError, TypeError):
        raise UnfitError("its data is damaged") from None
    if file.seek(0, 2) != end:
        raise UnfitError("its data is damaged")

    def open_record(number: int) -> nullcontext[BufferedReader]:
        file.seek(starts[number])
        return nullcontext(file)

    return header, Loader(header["records"], open_record, Receiver(namespace))


def _receive(header: _Header, loader: Loader, name: str, namespace: dict[str, Any]) -> object:
    names, digests = header["names"], header["digests"]
    # Last found first, so that what a global uses is usually there before it.
    wanted = names_to_bind(
        {key: digests[key] for key in reversed(names[1:]) if key != name}, namespace
    )
    replaced = {key: namespace[key] for key in wanted if key in namespace}
    try:
        failures = loader.bind({key: names.index(key) for key in wanted}, namespace)
        value = loader.value(0)
        for key, reason in failures.items():
            raise UnfitError(f"it uses {key}, and {reason}")
    except BaseException:
        for key in wanted:
            namespace.pop(key, None)
        namespace.update(replaced)
        raise
    for key in wanted:
        note_arrival(key, namespace[key], digests[key])
    if names[0] in digests:
        note_arrival(name, value, digests[names[0]])
    return value
