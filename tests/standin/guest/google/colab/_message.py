"""Requests from a kernel to whichever client is attached."""

import itertools
import time

_ids = itertools.count(1)


class MessageError(Exception):
    """The client answered with an error."""


def blocking_request(request_type, request="", timeout_sec=5, parent=None):
    """Return the `data` of the client's answer, or `None` if none came in time."""
    return (exchange(request_type, request, timeout_sec) or {}).get("data")


def exchange(request_type, request, timeout):
    """Ask on iopub, and return the whole answer that comes on stdin, if any does."""
    from IPython import get_ipython

    shell = get_ipython()
    kernel, number = shell.kernel, next(_ids)
    metadata = {"colab_request_type": request_type, "colab_msg_id": number}
    message = kernel.session.msg("colab_request", {"request": request}, metadata=metadata)
    # As on Colab, there is no `msg_id` here to tie the request to its cell.
    message["parent_header"] = {"session": shell.parent_header["header"]["session"]}
    kernel.session.send(kernel.iopub_socket, message)

    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    while time.monotonic() < deadline:
        if not kernel.stdin_socket.poll(50):
            continue
        _, reply = kernel.session.recv(kernel.stdin_socket)
        answer = reply["content"].get("value")
        if not isinstance(answer, dict) or answer.get("type") != "colab_reply":
            continue
        if answer.get("colab_msg_id") == number:
            if "error" in answer:
                raise MessageError(answer["error"])
            return answer
    return None
