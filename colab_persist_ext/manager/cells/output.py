"""Delivers a cell's output once and in order, and fills from its journal what Jupyter dropped.

Each message names its place in the journal. Colab's proxy joins messages, and may drop that mark.
"""

import itertools
import json
from collections import Counter
from collections.abc import Callable
from typing import Any

from colab_persist_ext.events import Listener, Output, format_bytes, warning
from colab_persist_ext.jupyter.messages import Message
from colab_persist_ext.manager.connection.control import Control
from colab_persist_ext.protocol import calls
from colab_persist_ext.protocol.records import CELL_KEY, OUTPUT_KINDS, CellOutcome, JobRecord

_RATE_WARNINGS = ("IOPub message rate exceeded", "IOPub data rate exceeded")
_AHEAD_CHARACTERS = 4 << 20


class CellOutput:
    def __init__(self, control: Control, cell: str, listener: Listener) -> None:
        self._read: Callable[[int], str] = lambda offset: control.call(
            calls.ReadJournal(cell, offset)
        )
        self._listener = listener
        self._position = 0
        self._error: Output | None = None
        self._keeps_marks = False  # Whether the proxy has been seen to.
        # What has been read from the journal, and is yet to arrive: text, and the other kinds.
        self._ahead = {"stdout": "", "stderr": ""}
        self._kinds_ahead = Counter[str]()

    def add(self, message: Message) -> None:
        if message.kind not in OUTPUT_KINDS:
            return
        place = message.metadata.get(CELL_KEY)
        self._keeps_marks |= place is not None
        text = message.content.get("text", "")
        if place is None:
            # From a forked worker, or from a server whose dropping we are about to make good.
            is_journaled = not self._keeps_marks and self._find_in_journal(message)
            if not (is_journaled or message.kind == "error" or text.startswith(_RATE_WARNINGS)):
                self._emit(message.kind, message.content)
            return
        start, end, *length = place
        self.catch_up(start if length in ([], [len(text)]) else end)
        if self._position == start:
            self._position = end
            self._emit(message.kind, message.content)

    def catch_up(self, position: int | None = None) -> None:
        """Read the journal at least up to `position`, or else to its end."""
        while (position is None or self._position < position) and self._read_page():
            pass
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

    def _read_page(self) -> bool:
        """False at the journal's end."""
        page = self._read(self._position)
        self._position += len(page.encode(errors="surrogateescape"))
        entries = map(json.loads, page.split("\n")[:-1])
        for stream, run in itertools.groupby(entries, lambda entry: entry[1].get("name")):
            if stream:
                text = "".join(content["text"] for _, content in run)
                self._ahead[stream] = (self._ahead.get(stream, "") + text)[-_AHEAD_CHARACTERS:]
                self._emit("stream", {"name": stream, "text": text})
            else:
                for kind, content in run:
                    self._kinds_ahead[kind] += 1
                    self._emit(kind, content)
        return bool(page)

    def _find_in_journal(self, message: Message) -> bool:
        """Output is journaled before it is sent, so the journal has it by now, or never will."""
        while not (is_found := self._tick_off(message)) and self._read_page():
            pass
        return is_found

    def _tick_off(self, message: Message) -> bool:
        """Whether this message is among what has been read ahead."""
        if message.kind != "stream":
            is_found = self._kinds_ahead[message.kind] > 0
            self._kinds_ahead[message.kind] -= is_found
            return is_found
        stream, text = message.content["name"], message.content["text"]
        if (start := self._ahead.get(stream, "").find(text)) >= 0 and text:
            self._ahead[stream] = self._ahead[stream][start + len(text) :]
        return start >= 0

    def _emit(self, kind: str, content: dict[str, Any]) -> None:
        # The error that ends the cell is raised, so it must not be shown as well.
        if kind != "error":
            self._listener(Output(kind, content))
            return
        if self._error:
            self._listener(self._error)
        self._error = Output(kind, content)
