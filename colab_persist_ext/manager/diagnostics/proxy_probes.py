"""Finds out what a runtime's proxy carries, beyond what Google's own CLI relies on.

A missing ability is a finding and no failure, since there is a plain route for all that we do.
"""

import queue
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from colab_persist_ext.jupyter.channel import Break, KernelChannel
from colab_persist_ext.jupyter.messages import Message, execute_request
from colab_persist_ext.jupyter.server import JupyterServer

_KERNEL = "content/colab-persist-probes"
_PATIENCE_SECONDS = 10
_LARGE_CHARACTERS = 1 << 20
_NOT_NEEDED = "Nothing depends on that."
_PRELUDE = """
kernel = get_ipython().kernel
request = kernel.get_parent("shell")
def publish(kind, content, **more):
    kernel.session.send(kernel.iopub_socket, kind, content, request, **more)
def show(text, **more):
    publish("display_data", {"data": {"text/plain": str(text)}, "metadata": {}}, **more)
"""
_ADD_A_KEY = """
def send_once(stream, kind, content=None, *args, send=kernel.session.send, **options):
    if kind == "execute_reply":
        kernel.session.send, content = send, {**content, "ours": 1}
    return send(stream, kind, content, *args, **options)
kernel.session.send = send_once
"""


@dataclass(frozen=True)
class Probe:
    """`works` tries an ability. The texts are the findings for either result."""

    works: Callable[[], bool]
    present: str
    absent: str

    def __call__(self) -> str:
        return self.present if self.works() else self.absent


class ProxyProbes:
    """They use a kernel of their own, so that one which goes wrong disturbs no other check."""

    def __init__(self, server: Callable[[], JupyterServer]) -> None:
        self._server = server

    def checks(self) -> dict[str, Probe]:
        return {
            "Pings": Probe(
                self._pongs,
                "The proxy answers a websocket's ping.",
                "The proxy answers no ping, so a cell after a pause takes a round trip more.",
            ),
            "Metadata": Probe(
                self._output_metadata,
                "The proxy keeps a message's metadata on output.",
                f"The proxy drops metadata from output. {_NOT_NEEDED}",
            ),
            "Request metadata": Probe(
                self._request_metadata,
                "The proxy keeps a request's metadata.",
                f"The proxy drops a request's metadata. {_NOT_NEEDED}",
            ),
            "Reply keys": Probe(
                self._reply_keys,
                "The proxy keeps our keys in a reply.",
                f"The proxy drops our keys from a reply. {_NOT_NEEDED}",
            ),
            "Binary frames": Probe(
                self._binary_frames,
                "The proxy carries binary frames.",
                "The proxy carries no binary frames, so uploads are a third larger.",
            ),
            "Control channel": Probe(
                self._control_channel,
                "The proxy carries the control channel.",
                f"The proxy drops the control channel. {_NOT_NEEDED}",
            ),
            "Comms": Probe(
                self._comms,
                "The proxy carries a comm that a kernel opens.",
                "The proxy drops a comm that a kernel opens, so remote widgets do not work.",
            ),
            "Expressions": Probe(
                self._large_expressions,
                "The proxy carries 1 MiB in user_expressions.",
                f"The proxy does not carry 1 MiB in user_expressions. {_NOT_NEEDED}",
            ),
            "File sizes": Probe(
                lambda: any(self._server().file_sizes("content").values()),
                "A folder's listing has sizes.",
                f"A folder's listing has no sizes. {_NOT_NEEDED}",
            ),
        }

    def _pongs(self) -> bool:
        """A socket is pinged as it opens, so a pong would come before a kernel's reply."""
        with closing(self._open()) as channel:
            _exchange(channel, _request(""))
            return channel.has_pongs

    def _output_metadata(self) -> bool:
        heard = self._hear(_request("show('', metadata={'ours': 1})"))
        return any("ours" in message.metadata for message in heard)

    def _request_metadata(self) -> bool:
        request = _request("show('ours' in request['metadata'])")
        return self._shows_true(replace(request, metadata={"ours": 1}))

    def _reply_keys(self) -> bool:
        return any("ours" in message.content for message in self._hear(_request(_ADD_A_KEY)))

    def _binary_frames(self) -> bool:
        request = _request("show([bytes(part) for part in request['buffers']] == [b'ours'])")
        return self._shows_true(replace(request, buffers=[b"ours"]))

    def _control_channel(self) -> bool:
        heard = self._hear(Message("kernel_info_request", {}, "control"))
        return any(message.kind == "kernel_info_reply" for message in heard)

    def _comms(self) -> bool:
        code = "publish('comm_open', {'comm_id': 'ours', 'target_name': 'ours', 'data': {}})"
        return any(message.kind == "comm_open" for message in self._hear(_request(code)))

    def _large_expressions(self) -> bool:
        request = execute_request("", user_expressions={"ours": f"'x' * {_LARGE_CHARACTERS}"})
        replies = (message.content.get("user_expressions") for message in self._hear(request))
        return any(len(str(reply)) > _LARGE_CHARACTERS for reply in replies)

    def _shows_true(self, request: Message) -> bool:
        shown = (message.content.get("data") for message in self._hear(request))
        return {"text/plain": "True"} in shown

    def _hear(self, request: Message) -> list[Message]:
        with closing(self._open()) as channel:
            return _exchange(channel, request)

    def _open(self) -> KernelChannel:
        channel = KernelChannel(self._server(), _KERNEL, lambda channel, message: None)
        channel.start_for(channel.connect)
        return channel


def _exchange(channel: KernelChannel, request: Message) -> list[Message]:
    """All that comes back, until the request has ended, its socket breaks, or patience ends."""
    heard, awaited = [], {"idle", request.kind.replace("_request", "_reply")}
    deadline = time.monotonic() + _PATIENCE_SECONDS
    with channel.request(request) as inbox, suppress(queue.Empty):
        while awaited:
            message = inbox.get(timeout=max(deadline - time.monotonic(), 0))
            if isinstance(message, Break):
                break
            heard.append(message)
            awaited -= {message.kind, message.state}
    return heard


def _request(code: str) -> Message:
    return execute_request(_PRELUDE + code, silent=True)
