"""Requests from a kernel to whichever client is attached: out on iopub, and back on stdin."""

import itertools
import math
import time

from google.colab import _ipython, errors

_ids = itertools.count(1)


class MessageError(errors.Error):
    """The client answered with an error."""


def blocking_request(request_type, request="", timeout_sec=5, parent=None):
    return read_reply_from_input(send_request(request_type, request, parent=parent), timeout_sec)


def send_request(request_type, request_body, parent=None, expect_reply=True):
    kernel = _ipython.get_kernel()
    metadata = {"colab_request_type": request_type}
    if expect_reply:
        metadata["colab_msg_id"] = next(_ids)
    if parent is None and (cell := kernel.shell.parent_header):
        # As on Colab, there is no `msg_id` here to tie the request to its cell.
        parent = {"header": {"session": cell["header"]["session"]}}
    content = {"request": request_body}
    message = kernel.session.msg("colab_request", content, parent=parent, metadata=metadata)
    kernel.session.send(kernel.iopub_socket, message)
    return metadata.get("colab_msg_id")


def read_reply_from_input(message_id, timeout_sec=None):
    """Return the `data` of the client's answer, or `None` if none came in time."""
    return (await_reply(message_id, timeout_sec) or {}).get("data")


def await_reply(message_id, seconds):
    """Return the whole answer. Whatever else arrives on stdin meanwhile is lost."""
    deadline = time.monotonic() + (seconds or math.inf)
    while time.monotonic() < deadline:
        answer = next_input()
        if answer is None:
            time.sleep(0.005)
        elif is_reply(answer) and answer.get("colab_msg_id") == message_id:
            if "error" in answer:
                raise MessageError(answer["error"])
            return answer
    return None


def is_reply(value):
    return isinstance(value, dict) and value.get("type") == "colab_reply"


def next_input():
    """The value of a message that waits on stdin. Like Colab, this only ever calls `recv`."""
    import zmq

    kernel = _ipython.get_kernel()
    try:
        _, message = kernel.session.recv(kernel.stdin_socket, zmq.NOBLOCK)
    except Exception:
        return None
    return message and message["content"].get("value", "")
