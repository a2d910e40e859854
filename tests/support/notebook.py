"""A real kernel, driven as a notebook would drive it, and what that notebook would store."""

import re
from contextlib import contextmanager
from dataclasses import dataclass, field

from jupyter_client.manager import start_new_kernel
from nbformat.v4 import output_from_msg

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


@dataclass
class Cell:
    reply: dict = field(default_factory=dict)
    outputs: list = field(default_factory=list)
    messages: list = field(default_factory=list)

    @property
    def ok(self):
        return self.reply["status"] == "ok"

    @property
    def text(self):
        """All that it shows, as an export to plain text would have it."""
        pieces = []
        for output in self.outputs:
            if output.output_type == "stream":
                pieces.append(output.text)
            elif output.output_type == "error":
                pieces.append("\n".join(output.traceback) + "\n")
            elif output.data:
                pieces.append(output.data["text/plain"] + "\n")
        return _COLOURS.sub("", "".join(pieces))

    def contents(self, kind):
        return [message["content"] for message in self.messages if message["msg_type"] == kind]


class Notebook:
    def __init__(self, manager, client):
        self.kernel = manager
        self._client = client

    def run(self, code, on_output=None, answers=None, timeout=180):
        """`on_output` gets the cell so far after each message. `answers` are by prompt."""
        cell, displays, clearing = Cell(), {}, False

        def store(message):
            nonlocal clearing
            cell.messages.append(message)
            kind, content = message["msg_type"], message["content"]
            display_id = content.get("transient", {}).get("display_id")
            if kind == "clear_output":
                clearing = content["wait"]
                if not clearing:
                    cell.outputs.clear()
            elif kind == "update_display_data":
                displays.get(display_id, {}).update(
                    data=content["data"], metadata=content["metadata"]
                )
            elif kind in ("stream", "display_data", "execute_result", "error"):
                if clearing:
                    cell.outputs.clear()
                clearing, output = False, output_from_msg(message)
                if (
                    kind == "stream"
                    and cell.outputs
                    and cell.outputs[-1].get("name") == output.name
                ):
                    cell.outputs[-1].text += output.text
                else:
                    cell.outputs.append(output)
                displays[display_id] = output
            if on_output:
                on_output(cell)

        def answer(request):
            cell.messages.append(request)
            self._client.input(answers[request["content"]["prompt"]])

        cell.reply = self._client.execute_interactive(
            code,
            allow_stdin=answers is not None,
            stop_on_error=False,
            output_hook=store,
            stdin_hook=answer,
            timeout=timeout,
        )["content"]
        return cell

    def check(self, code, **options):
        cell = self.run(code, **options)
        assert cell.ok, cell.text
        return cell

    def begin(self, code, until_printed):
        """Leave a cell running, as a person does who walks away."""
        self._client.execute(code)
        while until_printed not in self._client.get_iopub_msg(timeout=120)["content"].get(
            "text", ""
        ):
            pass

    def await_widgets(self, condition):
        """Between cells, until `condition(comm_id, state)` holds for a change of some widget."""
        while True:
            content = self._client.get_iopub_msg(timeout=120)["content"]
            if "comm_id" in content and condition(
                content["comm_id"], content["data"].get("state", {})
            ):
                return

    def restart(self):
        self.kernel.restart_kernel()
        self._client.wait_for_ready(timeout=120)

    def complete(self, code):
        return self._client.complete(code, reply=True, timeout=60)["content"]["matches"]

    def inspect(self, code):
        reply = self._client.inspect(code, reply=True, timeout=60)["content"]
        return _COLOURS.sub("", reply["data"].get("text/plain", ""))

    def run_hidden(self, code):
        """As an editor runs code of its own."""
        return self._client.execute(code, store_history=False, reply=True, timeout=60)["content"]

    def send_to_widget(self, comm_id, data, buffers=()):
        """Act as the page does on a click or a drag. Returns the messages that this causes."""
        request = self._client.session.msg("comm_msg", {"comm_id": comm_id, "data": data})
        self._client.shell_channel.send(request | {"buffers": list(buffers)})
        caused = Cell()
        while True:
            message = self._client.get_iopub_msg(timeout=120)
            caused.messages.append(message)
            ours = message["parent_header"].get("msg_id") == request["header"]["msg_id"]
            if ours and message["content"].get("execution_state") == "idle":
                return caused


@contextmanager
def open_notebook(site, folder, environment=None, kernel="python3", **settings):
    env = site.environment(**settings) | (environment or {})
    manager, client = start_new_kernel(kernel_name=kernel, env=env, cwd=str(folder))
    try:
        notebook = Notebook(manager, client)
        if kernel == "python3":
            notebook.check("%load_ext colab_persist_ext")
        yield notebook
    finally:
        client.stop_channels()
        if manager.has_kernel:
            manager.shutdown_kernel(now=True)
