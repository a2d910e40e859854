"""Replays a remote kernel's output here, so that the notebook stores what a local cell would."""

import sys
from html import escape
from typing import Any, TextIO
from urllib.parse import quote

import comm
from IPython.core.page import page

from colab_persist_ext.errors import ColabPersistError
from colab_persist_ext.events import Output
from colab_persist_ext.manager.results import Forward
from colab_persist_ext.manager.session import SessionManager
from colab_persist_ext.presentation import style
from colab_persist_ext.protocol.records import PORT_MIME

_FLUSHED_CHARACTERS = 1 << 18
_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"


class Replay:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._stream: TextIO | None = None

    def show(self, output: Output) -> None:
        content = output.content
        match output.kind:
            case "stream":
                self._write(
                    sys.stderr if content["name"] == "stderr" else sys.stdout, content["text"]
                )
            case "display_data" | "update_display_data":
                self._shell.display_pub.publish(
                    _without_absent_widget(content["data"]),
                    content.get("metadata"),
                    transient=content.get("transient"),
                    update=output.kind == "update_display_data",
                )
            case "execute_result":
                hook = self._shell.displayhook
                hook.start_displayhook()
                hook.write_output_prompt()
                data = _without_absent_widget(content["data"])
                hook.write_format_data(data, content.get("metadata"))
                hook.finish_displayhook()
            case "clear_output":
                self._shell.display_pub.clear_output(content.get("wait", False))
            case "error":  # An error that did not end the cell, such as a widget callback's.
                self._write(sys.stderr, "\n".join(content["traceback"]) + "\n")
            case "page":
                page(content)

    def flush(self) -> None:
        if self._stream:
            self._stream.flush()

    def _write(self, stream: TextIO, text: str) -> None:
        # stdout and stderr have separate buffers, so a flush between them keeps their order.
        if stream is not self._stream:
            self.flush()
        self._stream = stream
        stream.write(text)
        if len(text) > _FLUSHED_CHARACTERS:  # Or heavy output would pile up into one huge message.
            stream.flush()


def _without_absent_widget(data: dict[str, Any]) -> dict[str, Any]:
    """The page would show an error for a widget that never reached it, so it gets the text."""
    view = data.get(_WIDGET_VIEW)
    if isinstance(view, dict) and view.get("model_id") not in comm.get_comm_manager().comms:
        return {kind: value for kind, value in data.items() if kind != _WIDGET_VIEW}
    return data


def framed(manager: SessionManager, runtime: str, data: dict[str, Any]) -> dict[str, Any]:
    """The display of a page that the runtime serves, through a port that is forwarded here."""
    try:
        page = data[PORT_MIME]
        return page_bundle(
            manager.forward(int(page["port"]), runtime=runtime),
            str(page["path"]),
            int(page["height"]),
        )
    except (ColabPersistError, LookupError, TypeError, ValueError) as error:
        return {"text/plain": f"A page of the runtime cannot be shown: {error}"}


def page_bundle(forward: Forward, path: str = "", height: int = 0) -> dict[str, Any]:
    path = quote(path.lstrip("/"), safe="/?&=%#")
    start = f"Port {forward.port} of runtime {forward.runtime!r} is at "
    source, shown = escape(forward.entrance + path), forward.url + path
    link = f'<a href="{source}" target="_blank" style="color: {style.ACCENT}">{escape(shown)}</a>'
    html = f'<div style="{style.TEXT}">{escape(start)}{link}</div>'
    if height:
        html += f'<iframe src="{source}" width="100%" height="{height}" style="border: 0"></iframe>'
    return {"text/plain": start + shown, "text/html": html}
