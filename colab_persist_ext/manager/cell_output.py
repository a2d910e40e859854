"""Delivers a cell's output once and in order, and fills from its journal what Jupyter dropped."""

import itertools
import json
from typing import Any

from colab_persist_ext.events import Listener, Notice, Output, format_bytes
from colab_persist_ext.jupyter.messages import Message
from colab_persist_ext.manager.control import Control
from colab_persist_ext.vm.records import CELL_KEY, OUTPUT_KINDS, CellOutcome

_RATE_WARNINGS = ("IOPub message rate exceeded", "IOPub data rate exceeded")


class CellOutput:
    def __init__(self, control: Control, cell: str, listener: Listener) -> None:
        self._control = control
        self._cell = cell
        self._listener = listener
        self._position = 0
        self._error: Output | None = None

    def add(self, message: Message) -> None:
        if message.kind not in OUTPUT_KINDS:
            return
        if (place := message.metadata.get(CELL_KEY)) is None:
            # From a forked worker, or from a server whose dropping we are about to make good.
            if message.kind != "error" and not message.content.get("text", "").startswith(
                _RATE_WARNINGS
            ):
                self._emit(message.kind, message.content)
            return
        start, end = place
        self.catch_up(start)
        if self._position == start:
            self._position = end
            self._emit(message.kind, message.content)

    def catch_up(self, position: int | None = None) -> None:
        """Read the journal at least up to `position`, or else to its end."""
        while position is None or self._position < position:
            page: str = self._control.call("read_journal", id=self._cell, offset=self._position)
            if not page:
                break
            self._position += len(page.encode(errors="surrogateescape"))
            entries = map(json.loads, page.split("\n")[:-1])
            for stream, run in itertools.groupby(entries, lambda entry: entry[1].get("name")):
                if stream:
                    self._emit(
                        "stream", {"name": stream, "text": "".join(e[1]["text"] for e in run)}
                    )
                else:
                    for kind, content in run:
                        self._emit(kind, content)
        if position is not None and self._position < position:
            lost, self._position = format_bytes(position - self._position), position
            text = (
                f"[About {lost} of output is missing here: it was dropped on its way, and the "
                "runtime's copy is full. A job keeps its whole log in outputs/run.log.]"
            )
            self._listener(Notice(text, warning=True))

    def finish(self, outcome: CellOutcome) -> None:
        self.catch_up(outcome.journal_size)
        if self._error and tuple(self._error.content["traceback"]) != outcome.traceback:
            self._listener(self._error)
        for page in outcome.pages:
            self._listener(Output("page", page))

    def _emit(self, kind: str, content: dict[str, Any]) -> None:
        # The error that ends the cell is raised, so it must not be shown as well.
        if kind != "error":
            self._listener(Output(kind, content))
            return
        if self._error:
            self._listener(self._error)
        self._error = Output(kind, content)
