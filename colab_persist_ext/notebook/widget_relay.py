"""Joins a remote kernel's widgets to the notebook's page, in both directions."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import comm
import ipywidgets
from comm.base_comm import BaseComm

from colab_persist_ext.events import Event, Output

Send = Callable[[Output], object]
_TARGET = "jupyter.widget"
# Colab has ipywidgets 7, whose models a notebook with 8 will draw if they carry its versions.
_LOCAL_VERSIONS = {
    "@jupyter-widgets/base": ipywidgets._version.__jupyter_widgets_base_version__,
    "@jupyter-widgets/controls": ipywidgets._version.__jupyter_widgets_controls_version__,
    "@jupyter-widgets/output": ipywidgets._version.__jupyter_widgets_output_version__,
}


class WidgetRelay:
    """A listener for one remote kernel. Each remote comm gets a local twin with the same id."""

    def __init__(self, shell: Any, send: Send) -> None:
        self._shell = shell
        self._send = send
        self._twins: dict[str, BaseComm] = {}

    def __call__(self, event: Event) -> None:
        if not isinstance(event, Output):
            return
        id, data = event.content["comm_id"], event.content.get("data", {})
        buffers = list(event.buffers)
        if isinstance(state := data.get("state"), dict):
            data = data | {"state": self._translate(state)}
        if event.kind == "comm_open" and event.content.get("target_name") == _TARGET:
            metadata = {"version": ipywidgets.__protocol_version__}
            self._twins[id] = twin = comm.create_comm(
                target_name=_TARGET, comm_id=id, data=data, metadata=metadata, buffers=buffers
            )
            twin.on_msg(functools.partial(self._forward, "comm_msg"))
            twin.on_close(functools.partial(self._forward, "comm_close"))
        elif event.kind == "comm_msg" and id in self._twins:
            self._twins[id].send(data, buffers=buffers)
        elif event.kind == "comm_close" and id in self._twins:
            self._twins.pop(id).close(data)

    def _forward(self, kind: str, message: dict[str, Any]) -> None:
        self._send(
            Output(kind, message["content"], tuple(map(bytes, message.get("buffers") or ())))
        )

    def _translate(self, state: dict[str, Any]) -> dict[str, Any]:
        state = dict(state)
        for side in ("_model", "_view"):
            if version := _LOCAL_VERSIONS.get(state.get(f"{side}_module", "")):
                state[f"{side}_module_version"] = version
        if "description_tooltip" in state:
            state["tooltip"] = state.pop("description_tooltip")
        if "msg_id" in state:  # An Output widget starts or stops capturing a request's output.
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
            # The page knows only the requests that it made, which are to this kernel.
            state["msg_id"] = (
                state["msg_id"] and self._shell.kernel.get_parent()["header"]["msg_id"]
            )
        return state
