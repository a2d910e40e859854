"""Looks at the requests that wait behind the running one, and leaves them in their order.

ipykernel has no call for this. Its sockets cannot be read without taking a message, so they are
first emptied into the kernel's own queue, as its event loop would do once this cell has ended.
"""

import asyncio
import hashlib
import threading
from collections.abc import Iterator
from typing import Any

import zmq

from colab_persist_ext.base.logs import logged


def requests_behind(kernel: Any) -> list[dict[str, Any]]:
    """The waiting `execute_request`s. None, if this release of ipykernel keeps them elsewhere."""
    with logged(AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        if threading.current_thread() is threading.main_thread():  # A subshell has its own queue.
            return _parse(kernel, _waiting_messages(kernel))
    return []


def key_of(request: dict[str, Any]) -> str:
    """A short name for a request. Its own id is any text that a front end has chosen."""
    return hashlib.sha256(str(request["header"]["msg_id"]).encode()).hexdigest()[:10]


def _waiting_messages(kernel: Any) -> Iterator[list[zmq.Frame]]:
    if not getattr(kernel, "shell_channel_thread", None):  # ipykernel 6
        kernel.shell_stream.flush(zmq.POLLIN)
        yield from (arguments[0] for _, _, arguments in kernel.msg_queue._queue if arguments)
        return
    # ipykernel 7 gives each message a task. The tasks are numbered, and take a lock in turn.
    subshells = kernel.shell_channel_thread.manager
    subshells._shell_channel_to_main.to_stream.flush(zmq.POLLIN)
    tasks = (task for task in asyncio.all_tasks() if task.get_name().startswith("Task-"))
    for task in sorted(tasks, key=lambda task: int(task.get_name().removeprefix("Task-"))):
        frame = getattr(task.get_coro(), "cr_frame", None)
        if frame and frame.f_code.co_name == "shell_main":
            yield frame.f_locals["msg"]
        elif frame and frame.f_code.co_name == "run_in_context":  # It goes on to call `shell_main`.
            yield from frame.f_locals["args"][:1]


def _parse(kernel: Any, messages: Iterator[list[zmq.Frame]]) -> list[dict[str, Any]]:
    # A session accepts each signature once, so the kernel's own must not see these yet.
    session, found = kernel.session.clone(), {}
    for frames in messages:
        with logged(ValueError):  # The kernel will refuse it too.
            _, signed = session.feed_identities(frames, copy=False)
            if signed[0].bytes in session.digest_history:  # It is running, or has been seen here.
                continue
            message = session.deserialize(signed, copy=False)
            found[message["msg_id"]] = message
    found.pop(kernel.get_parent("shell")["header"]["msg_id"], None)  # If nothing is signed.
    return [message for message in found.values() if message["msg_type"] == "execute_request"]
