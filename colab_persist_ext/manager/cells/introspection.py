"""Completion and help from a project's kernel. They are no work, so they delay no release."""

import queue
import threading
from contextlib import suppress
from typing import Any

from colab_persist_ext.base.logs import logged
from colab_persist_ext.errors import ColabPersistError, RuntimeBusyError
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.ledger.states import State
from colab_persist_ext.manager.lifecycle.runtimes import Runtimes
from colab_persist_ext.protocol import calls, wire
from colab_persist_ext.protocol.records import VARIABLES_QUERY, VariableInfo

_PATIENCE_SECONDS = 1.5
_LISTING_SECONDS = 30


def list_variables(
    ledger: Ledger, runtimes: Runtimes, name: str, project: str
) -> tuple[VariableInfo, ...]:
    asked = {"code": VARIABLES_QUERY, "cursor_pos": 0}
    reply = introspect(ledger, runtimes, name, project, "inspect", asked, _LISTING_SECONDS)
    if not (reply and "variables" in reply):
        raise RuntimeBusyError(
            "The kernel did not list its variables. Try again, or run %whos in a cell."
        )
    return tuple(wire.decode(VariableInfo, fields) for fields in reply["variables"])


def introspect(
    ledger: Ledger,
    runtimes: Runtimes,
    name: str,
    project: str,
    kind: str,
    content: dict[str, Any],
    patience: float = _PATIENCE_SECONDS,
) -> dict[str, Any] | None:
    """The reply's content, or `None` if there is no kernel, or no answer in time."""
    allocation = ledger.running(name)
    if not (allocation and allocation.state == State.ACTIVE and project in allocation.projects):
        return None
    answers = queue.SimpleQueue[dict[str, Any] | None]()

    def ask() -> None:
        answer, asked = None, calls.Introspect(project, kind, content, patience)
        with logged(ColabPersistError):
            runtime = runtimes.reach(allocation)
            control = runtime.control
            answer = control.release.introspect(asked, control.call, runtime.kernel(project))
        answers.put(answer)

    threading.Thread(target=ask, daemon=True).start()
    with suppress(queue.Empty):
        return answers.get(timeout=patience)
    return None
