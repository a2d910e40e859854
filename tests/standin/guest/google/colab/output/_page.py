"""What works only in Colab's own page."""

import json

from google.colab import _ipython, _message


def eval_js(script, ignore_result=False, timeout_sec=None):
    cell = _ipython.get_ipython().parent_header
    number = _message.send_request("cell_javascript_eval", {"script": script}, parent=cell)
    return None if ignore_result else _message.read_reply_from_input(number, timeout_sec)


def serve_kernel_port_as_iframe(
    port, path="/", width="100%", height="400", cache_in_notebook=False
):
    values = ", ".join(map(json.dumps, (path, width, height, cache_in_notebook)))
    function = "async (port) => { await google.colab.kernel.proxyPort(port); }"
    _ipython.show("application/javascript", f"({function})({port}, {values}, window.element)")
