"""Delivers a cell's output once and in order, and fills from its journal what Jupyter dropped."""

import itertools
import json
from collections.abc import Callable
from typing import Any

from colab_persist_ext.events import Listener, Output, format_bytes, warning
from colab_persist_ext.jupyter.messages import Message
from colab_persist_ext.manager.connection.control import Control
from colab_persist_ext.protocol import calls, envelopes
from colab_persist_ext.protocol.records import OUTPUT_KINDS, CellOutcome, JobRecord

_RATE_WARNINGS = ("IOPub message rate exceeded", "IOPub data rate exceeded")


class CellOutput:
    def __init__(self, control: Control, cell: str, listener: Listener) -> None:
        self._read: Callable[[int], str] = lambda offset: control.call(
            calls.ReadJournal(cell, offset)
        )
        self._listener = listener
        self._position = 0
        self._error: Output | None = None
        self._release = control.release
        self._may_lack_places = control.release.announces_places  # Until the announcement comes.

    def add(self, message: Message) -> None:
        kind, content, place = message.kind, message.content, self._release.place_in(message)
        self._may_lack_places &= place is None
        if entry := envelopes.json_in(kind, content, envelopes.ENTRY):
            start, end, (kind, content) = json.loads(entry)
            place = start, end
        if place:
            start, end = place
            self.catch_up(start)
            if self._position == start < end:
                self._position = end
                self._emit(kind, content)
        elif kind in OUTPUT_KINDS and self._may_lack_places:
            self.catch_up()
        elif kind in OUTPUT_KINDS - {"error"} and not _is_rate_warning(content):
            self._emit(kind, content)  # From a forked worker, which has no journal.

    def catch_up(self, position: int | None = None) -> None:
        """Read the journal at least up to `position`, or else to its end."""
        while (position is None or self._position < position) and (
            page := self._read(self._position)
        ):
            self._position += len(page.encode(errors="surrogateescape"))
            entries = map(json.loads, page.split("\n")[:-1])
            for stream, run in itertools.groupby(entries, lambda entry: entry[1].get("name")):
                if stream:
                    text = "".join(content["text"] for _, content in run)
                    self._emit("stream", {"name": stream, "text": text})
                else:
                    for kind, content in run:
                        self._emit(kind, content)
        if position is not None and self._position < position:
            lost, self._position = format_bytes(position - self._position), position
            text = (
                f"[About {lost} of output is missing here: it was dropped on its way, and the "
                "runtime kept no copy of so much. A job keeps its whole log in outputs/run.log.]"
            )
            self._listener(warning("output_dropped", text))

    def finish(self, outcome: CellOutcome) -> None:
        self.catch_up(outcome.journal_size)
        if self._error and tuple(self._error.content["traceback"]) != outcome.traceback:
            self._listener(self._error)
        for page in outcome.pages:
            self._listener(Output("page", page))

    def read_from(self, record: JobRecord) -> None:
        """The runtime is gone, and its checkpoint has the end of the journal."""
        tail, start = record.journal_tail.encode(errors="surrogateescape"), record.journal_start
        self._read = lambda at: tail[at - start :].decode(errors="surrogateescape") * (at >= start)
        self.catch_up(start)

    def _emit(self, kind: str, content: dict[str, Any]) -> None:
        # The error that ends the cell is raised, so it must not be shown as well.
        if kind != "error":
            self._listener(Output(kind, content))
            return
        if self._error:
            self._listener(self._error)
        self._error = Output(kind, content)


def _is_rate_warning(content: dict[str, Any]) -> bool:
    """Jupyter says that it has dropped output, which we are about to make good."""
    return bool(content.get("text", "").startswith(_RATE_WARNINGS))
