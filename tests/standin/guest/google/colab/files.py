"""Transfers between the VM and Colab's own page."""

import base64
import json
import os
import uuid

from google.colab import _ipython, output


def download(filename):
    """Only display a script, which would fetch the file over a comm."""
    size, target = os.path.getsize(filename), f"download_{uuid.uuid4()}"
    values = ", ".join(map(json.dumps, (target, os.path.basename(filename), size)))
    fetch = "async function download(id, filename, size) { google.colab.kernel.comms.open(id); }"
    _ipython.show("application/javascript", fetch)
    _ipython.show("application/javascript", f"download({values})")


def upload(target_dir=""):
    key = uuid.uuid4()
    picker, log = f"files-{key}", f"result-{key}"
    _ipython.show("text/html", f'<input type="file" id="{picker}" disabled><output id="{log}">')
    received = {}
    step = output.eval_js(f'google.colab._files._uploadFiles("{picker}", "{log}")')
    while step["action"] != "complete":
        step = output.eval_js(f'google.colab._files._uploadFilesContinue("{log}")')
        if step["action"] == "append":
            path = os.path.join(target_dir, step["file"])
            received[path] = received.get(path, b"") + base64.b64decode(step["data"])
    os.makedirs(target_dir or ".", exist_ok=True)
    for path, data in received.items():
        with open(path, "wb") as file:
            file.write(data)
    return received
