"""How calls, cells and their answers ride in Jupyter's messages.

A request is the `code` of an `execute_request`, and all that comes back is a `display_data`.
Google's own CLI relies on those two. Nothing says that Colab's proxy keeps anything else of ours.
"""

import json
from typing import Any

from colab_persist_ext.protocol import wire
from colab_persist_ext.protocol.records import CellRequest

ANSWER = "application/vnd.colab-persist.answer"  # To the request that is the message's parent.
ENTRY = "application/vnd.colab-persist.entry"  # A cell's output: [start, end, its journal's line].
TURN = "application/vnd.colab-persist.turn"  # How a long call stands, by its id.
CALL_HEADING = "# colab-persist: call\n"
_CELL_HEADING = "# colab-persist: cell\n# "


def call_code(call: wire.KernelRequest[Any], archive: str) -> str:
    """It publishes the answer itself, so it suits a runtime of any release."""
    content = f"{{'data': {{{ANSWER!r}: repr({call.expression(archive)})}}, 'metadata': {{}}}}"
    send = f"k.session.send(k.iopub_socket, 'display_data', {content}, k.get_parent('shell'))"
    return f"{CALL_HEADING}(lambda k: {send})(__import__('IPython').get_ipython().kernel)"


def cell_code(cell: CellRequest) -> str:
    """A comment, so that a kernel without our agent runs nothing unsupervised."""
    return _CELL_HEADING + wire.dumps(cell)


def cell_in(code: str) -> CellRequest | None:
    if not code.startswith(_CELL_HEADING):
        return None
    return wire.decode(CellRequest, json.loads(code.removeprefix(_CELL_HEADING)))


def display_of(mime: str, value: object) -> dict[str, Any]:
    """The content of a `display_data`."""
    return {"data": {mime: wire.dumps(value)}, "metadata": {}}


def display_of_entry(start: int, end: int, line: bytes) -> dict[str, Any]:
    entry = f"[{start},{end},{line.decode(errors='surrogateescape')}]"
    return {"data": {ENTRY: entry}, "metadata": {}}


def json_in(kind: str, content: dict[str, Any], mime: str) -> str | None:
    """What a message of this kind and content carries for us under `mime`, if anything."""
    return content.get("data", {}).get(mime) if kind == "display_data" else None
