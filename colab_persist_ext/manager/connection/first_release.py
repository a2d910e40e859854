"""Speaks to a runtime that the first release started, in version 1 of the protocol.

This is the one place that knows how that version differs, and the one that reads its prose.
"""

import sys
from dataclasses import replace
from typing import Any, Protocol, TypeVar, cast

from colab_persist_ext.advice import remedy
from colab_persist_ext.errors import InvalidRequestError
from colab_persist_ext.protocol import calls
from colab_persist_ext.protocol.records import (
    Attachment,
    JobRecord,
    Preparation,
    Trouble,
    Variables,
)
from colab_persist_ext.protocol.wire import Request

R = TypeVar("R")
_TROUBLES: dict[Trouble, str] = {
    "reclaimed": "Its runtime went away while it ran.",
    "not_saved": "The checkpoint after job",
}


class Send(Protocol):
    def __call__(self, request: Request[R], /) -> R: ...


class _Attach(calls.AgentRequest[Variables | None]):
    project: str


class _Prepare(Request[Preparation]):
    project: str
    client: str
    was_durable: bool


class _LookAtJob(Request[dict[str, Any] | None]):
    id: str
    offset: int


class _SpareJob(Request[None]):
    id: str


def adapt(request: Request[R], send: Send, runtime: str) -> R:
    answer: Any
    match request:
        case calls.CheckKernel() | calls.Leave():
            answer = None
        case calls.InterruptVariables():
            answer = ()
        case calls.Attach(project):  # It loads the variables at once.
            answer = Attachment(variables=send(_Attach(project)))
        case calls.JudgeStop(job, others_alive):
            answer = _objection(job, others_alive, send)
            if job and answer:
                send(_SpareJob(job))
        case calls.StartJob() if request.request.is_shared:
            answer = send(
                calls.StartJob(replace(request.request, stop_after=False), request.generation)
            )
        case calls.LookAtJob(id, offset):
            news = send(calls.LookAtJob(id, offset))
            answer = news and replace(news, record=_with_troubles(news.record))
        case calls.StoredJob(project, id):
            record = send(calls.StoredJob(project, id))
            answer = record and _with_troubles(record)
        case calls.Prepare(in_content=True):
            raise _too_old(runtime, "work in /content")
        case calls.Prepare(project, client, was_durable):
            answer = send(_Prepare(project, client, was_durable))
        case _ if request.since > 1:
            raise _too_old(runtime, request.wire_name.replace("_", " "))
        case _:
            answer = send(request)
    return cast(R, answer)


def _too_old(runtime: str, action: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"Runtime {runtime!r} was started by an older release, which cannot {action}.",
        remedy("Run {}: the next runtime can, and has your work.", "stop", runtime=runtime),
    )


def _with_troubles(record: JobRecord) -> JobRecord:
    """That release put them only into words."""
    worded = tuple(trouble for trouble, words in _TROUBLES.items() if words in record.detail)
    return replace(record, troubles=worded)


def _objection(job: str | None, others_alive: bool, send: Send) -> str | None:
    if job and (send(_LookAtJob(job, sys.maxsize)) or {}).get("moved_on"):
        return "It has been used again."
    if others_alive:
        return "Another client is using it."
    return None
