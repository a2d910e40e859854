"""Replays a remote kernel's output here, so that the notebook stores what a local cell would."""

import sys
from typing import Any

from IPython.core.page import page

from colab_persist_ext.events import Output


def show(shell: Any, output: Output) -> None:
    content = output.content
    match output.kind:
        case "stream":
            stream, other = sys.stdout, sys.stderr
            if content["name"] == "stderr":
                stream, other = other, stream
            _write(stream, other, content["text"])
        case "display_data" | "update_display_data":
            shell.display_pub.publish(
                content["data"],
                content.get("metadata"),
                transient=content.get("transient"),
                update=output.kind == "update_display_data",
            )
        case "execute_result":
            hook = shell.displayhook
            hook.start_displayhook()
            hook.write_output_prompt()
            hook.write_format_data(content["data"], content.get("metadata"))
            hook.finish_displayhook()
        case "clear_output":
            shell.display_pub.clear_output(content.get("wait", False))
        case "error":  # One that did not end the cell, such as that of a widget's callback.
            _write(sys.stderr, sys.stdout, "\n".join(content["traceback"]) + "\n")
        case "page":
            page(content)


_last_stream: object = None


def _write(stream: Any, other: Any, text: str) -> None:
    # The two are buffered apart. Flushing on every write would flood the notebook instead.
    global _last_stream
    if _last_stream is other:
        other.flush()
    _last_stream = stream
    stream.write(text)
