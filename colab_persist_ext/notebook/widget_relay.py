"""Joins a remote kernel's widgets to the notebook's page, in both directions."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import comm
import ipywidgets
from comm.base_comm import BaseComm

from colab_persist_ext.events import Event, Output
from colab_persist_ext.notebook.widget_states import Data, Translation, translation_for

Send = Callable[[Output], object]
_TARGET = "jupyter.widget"


class WidgetRelay:
    """A listener for one remote kernel. Each remote comm gets a local twin with the same id."""

    def __init__(self, shell: Any, send: Send) -> None:
        self._shell = shell
        self._send = send
        self._twins: dict[str, tuple[BaseComm, Translation]] = {}

    def __call__(self, event: Event) -> None:
        if not isinstance(event, Output):
            return
        id, data = event.content["comm_id"], event.content.get("data", {})
        if event.kind == "comm_open" and event.content.get("target_name") == _TARGET:
            translation = translation_for(data.get("state", {}))
            data, buffers = self._for_page(translation, data, event.buffers)
            metadata = {"version": ipywidgets.__protocol_version__}
            twin = comm.create_comm(
                target_name=_TARGET, comm_id=id, data=data, metadata=metadata, buffers=buffers
            )
            twin.on_msg(functools.partial(self._forward, translation, "comm_msg"))
            twin.on_close(functools.partial(self._forward, translation, "comm_close"))
            self._twins[id] = twin, translation
        elif event.kind == "comm_msg" and id in self._twins:
            twin, translation = self._twins[id]
            data, buffers = self._for_page(translation, data, event.buffers)
            twin.send(data, buffers=buffers)
        elif event.kind == "comm_close" and id in self._twins:
            twin, _ = self._twins.pop(id)
            twin.close(data)

    def _forward(self, translation: Translation, kind: str, message: dict[str, Any]) -> None:
        content = message["content"]
        if "state" in content.get("data", {}):
            content = content | {"data": translation.to_runtime(content["data"])}
        self._send(Output(kind, content, tuple(map(bytes, message.get("buffers") or ()))))

    def _for_page(
        self, translation: Translation, data: Data, buffers: Sequence[bytes]
    ) -> tuple[Data, list[bytes]]:
        if not isinstance(data.get("state"), dict):
            return data, list(buffers)
        data, buffers = translation.to_page(data, buffers)
        state = data["state"]
        if "msg_id" in state:  # An Output widget starts or stops capturing a request's output.
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
            # The page knows only the ids of its own requests, so name the one that runs here.
            state["msg_id"] = (
                state["msg_id"] and self._shell.kernel.get_parent()["header"]["msg_id"]
            )
        return data, list(buffers)
