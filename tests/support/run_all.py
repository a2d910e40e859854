"""Run All as JupyterLab does it: every request is sent at once, and an error drops the rest."""

from contextlib import contextmanager

import psutil
from nbformat.v4 import output_from_msg

from tests.support.notebook import Cell

_SHOWN = ("stream", "display_data", "execute_result", "error")


class RunAll:
    def __init__(self, notebook, *codes):
        self._notebook, self._client = notebook, notebook._client
        self._cells, self._idle = {}, set()
        self.add(*codes)

    def add(self, *codes):
        self._cells |= {self._client.execute(code, allow_stdin=True): Cell() for code in codes}

    def until_shown(self, text):
        while not any(text in cell.text for cell in self._cells.values()):
            assert self._idle < self._cells.keys(), [cell.text for cell in self._cells.values()]
            self._take_message()

    def answer(self, text):
        self._client.get_stdin_msg(timeout=120)
        self._client.input(text)

    def finish(self):
        """Each cell, once all have ended or been dropped."""
        while self._idle < self._cells.keys():
            self._take_message()
        while not all(cell.reply for cell in self._cells.values()):
            reply = self._client.get_shell_msg(timeout=120)
            if cell := self._cells.get(reply["parent_header"]["msg_id"]):
                cell.reply = reply["content"]
        return list(self._cells.values())

    @contextmanager
    def lid_closed(self):
        process = psutil.Process(self._notebook.kernel.provisioner.pid)
        process.suspend()
        try:
            yield
        finally:
            process.resume()

    def _take_message(self):
        message = self._client.get_iopub_msg(timeout=120)
        if (id := message["parent_header"].get("msg_id")) not in self._cells:
            return
        self._cells[id].messages.append(message)
        if message["msg_type"] in _SHOWN:
            self._cells[id].outputs.append(output_from_msg(message))
        elif message["content"].get("execution_state") == "idle":
            self._idle.add(id)
