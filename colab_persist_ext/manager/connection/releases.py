"""All that differs between the versions of the protocol.

A runtime keeps the code that it started with, so a client may meet that of any earlier release.
Each class here speaks one version, and overrides what the next one does differently.
"""

import hashlib
import json
import math
import queue
import sys
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol, TypeVar, cast

from colab_persist_ext.advice import remedy
from colab_persist_ext.errors import InvalidRequestError
from colab_persist_ext.jupyter.channel import Break, KernelChannel
from colab_persist_ext.jupyter.messages import Message, execute_request
from colab_persist_ext.protocol import blobs, calls, envelopes, wire
from colab_persist_ext.protocol.files import BATCH_BYTES
from colab_persist_ext.protocol.records import (
    Attachment,
    Blob,
    CellRequest,
    JobRecord,
    Preparation,
    Trouble,
    Variables,
)
from colab_persist_ext.protocol.wire import Request

R = TypeVar("R")
Place = tuple[int, int]  # Where an output starts and ends in its cell's journal.


class Send(Protocol):
    def __call__(self, request: Request[R], /) -> R: ...


class Release:
    """The present version."""

    version = calls.VERSION
    inline_bytes: float = blobs.INLINE_BYTES  # An input up to this size travels with its cell.
    blob_part_bytes: float = BATCH_BYTES  # A larger blob can be read in parts of this size.
    has_binary_uploads = takes_queues = True
    lacks_library_support = False  # Whether it cannot load what `vm.libraries` has pickled.
    announces_places = False  # Whether a cell's first message shows that metadata gets through.

    def __init__(self, runtime: str) -> None:
        self._runtime = runtime

    def require(self, request: type[Request[Any]]) -> None:
        if request.since > self.version:
            raise self._cannot(request.wire_name.replace("_", " "))

    def call(self, request: Request[R], send: Send) -> R:
        self.require(type(request))
        return send(request)

    def cell_message(self, cell: CellRequest, allow_stdin: bool) -> Message:
        return execute_request(envelopes.cell_code(cell), silent=True, allow_stdin=allow_stdin)

    def outcome_in(self, message: Message) -> str | None:
        """How a cell ended, as JSON, if this message says so."""
        return envelopes.json_in(message.kind, message.content, envelopes.ANSWER)

    def place_in(self, message: Message) -> Place | tuple[()] | None:
        """What an output's metadata says of its place. Empty for the announcement of places."""
        return None

    def introspect(
        self, asked: calls.Introspect, send: Send, kernel: KernelChannel
    ) -> dict[str, Any] | None:
        return send(asked)

    def wrap(self, name: str, data: blobs.Data) -> tuple[Blob, blobs.Data | None]:
        """The blob, and what must be uploaded for it."""
        return blobs.wrap(name, data)

    def trusted_inputs(self, sent: dict[str, str]) -> dict[str, str]:
        """The inputs to assume are still there. The runtime refuses the cell if one has gone."""
        return sent

    def _cannot(self, action: str) -> InvalidRequestError:
        name = self._runtime
        return InvalidRequestError(
            f"Runtime {name!r} was started by an older release, which cannot {action}.",
            remedy(
                "Run {}. The next runtime has this release, and your work.", "stop", runtime=name
            ),
        )


class SecondRelease(Release):
    """It uses metadata and the control channel, which Colab's proxy may not carry."""

    version = 2
    lacks_library_support = announces_places = True
    takes_queues = False
    _KEY = "colab_persist"  # Our part of a message's metadata, and of a cell's reply.

    def call(self, request: Request[R], send: Send) -> R:
        if isinstance(request, calls.SaveBeforeWork):  # A retry there has only the timed saves.
            return cast(R, None)
        return super().call(request, send)

    def cell_message(self, cell: CellRequest, allow_stdin: bool) -> Message:
        unattached = "raise RuntimeError('this kernel is not attached to a project')"
        return execute_request(unattached, {self._KEY: wire.encode(cell)}, allow_stdin=allow_stdin)

    def outcome_in(self, message: Message) -> str | None:
        is_it = message.kind == "execute_reply" and self._KEY in message.content
        return json.dumps(message.content[self._KEY]) if is_it else None

    def place_in(self, message: Message) -> Place | tuple[()] | None:
        if not (mark := message.metadata.get(self._KEY)):
            return None if mark is None else ()
        start, end, *length = mark
        # Text that the proxy has joined to other text has no place, and is read from the journal.
        is_whole = length in ([], [len(message.content.get("text", ""))])
        return (start, end) if is_whole else (end, end)

    def introspect(
        self, asked: calls.Introspect, send: Send, kernel: KernelChannel
    ) -> dict[str, Any] | None:
        if not kernel.is_open:  # A running cell may be using it.
            kernel.connect()
        request = Message(f"{asked.kind}_request", asked.content, "control")
        with kernel.request(request) as inbox, suppress(queue.Empty):
            while not isinstance(reply := inbox.get(timeout=asked.seconds), Break):
                if reply.kind == f"{asked.kind}_reply":
                    return reply.content
        return None


class _Attach(calls.AgentRequest[Variables | None]):
    project: str


class _Prepare(Request[Preparation]):
    project: str
    client: str
    was_durable: bool


class _LookAtJob(Request[dict[str, Any] | None], routine=True):
    id: str
    offset: int


class _SpareJob(Request[None]):
    id: str


class FirstRelease(SecondRelease):
    """It lacks many calls, and the private requests above are its forms of some others."""

    version = 1
    inline_bytes, blob_part_bytes = -1, math.inf
    has_binary_uploads = announces_places = False

    def __init__(self, runtime: str) -> None:
        super().__init__(runtime)
        self._reinstalled: set[str] = set()  # Projects whose kernel predates their packages.

    def call(self, request: Request[R], send: Send) -> R:
        answer: Any
        match request:
            case calls.CheckKernel() | calls.Leave():
                answer = None
            case calls.InterruptVariables():
                answer = ()
            case calls.ChunkFiles():  # So each file is sent whole.
                answer = {}
            case calls.Attach() if (
                request.project in self._reinstalled and not request.was_restarted
            ):
                answer = Attachment(needs_restart=True)
            case calls.Attach(project):  # It loads the variables at once.
                self._reinstalled.discard(project)
                answer = Attachment(variables=send(_Attach(project)))
            case calls.JudgeStop(job, others_alive):
                answer = _objection(job, others_alive, send)
                if job and answer:
                    send(_SpareJob(job))
            case calls.StartJob() if request.request.is_shared:
                spared = replace(request.request, stop_after=False)
                answer = send(calls.StartJob(spared, request.generation))
            case calls.LookAtJob(id, offset):
                news = send(calls.LookAtJob(id, offset))
                answer = news and replace(news, record=_with_troubles(news.record))
            case calls.StoredJob(project, id):
                record = send(calls.StoredJob(project, id))
                answer = record and _with_troubles(record)
            case calls.Prepare(in_content=True):
                raise self._cannot("work in /content")
            case calls.Prepare(project, client, was_durable):
                answer = send(_Prepare(project, client, was_durable))
                if answer.packages:
                    self._reinstalled.add(project)
            case _:
                answer = super().call(request, send)
        return cast(R, answer)

    def wrap(self, name: str, data: blobs.Data) -> tuple[Blob, blobs.Data | None]:
        return Blob(name, len(data), hashlib.sha256(data).hexdigest()), data

    def trusted_inputs(self, sent: dict[str, str]) -> dict[str, str]:
        return {}


def release_of(version: int, runtime: str) -> Release:
    return {1: FirstRelease, 2: SecondRelease}.get(version, Release)(runtime)


def _with_troubles(record: JobRecord) -> JobRecord:
    """The first release put a job's troubles only into words, which can no longer change."""
    wording: dict[Trouble, str] = {
        "reclaimed": "Its runtime went away while it ran.",
        "not_saved": "The checkpoint after job",
    }
    return replace(
        record, troubles=tuple(k for k, words in wording.items() if words in record.detail)
    )


def _objection(job: str | None, others_alive: bool, send: Send) -> str | None:
    if job and (send(_LookAtJob(job, sys.maxsize)) or {}).get("moved_on"):
        return "It has been used again."
    return "Another client is using it." if others_alive else None
