"""Answers what `google.colab` asks of Colab's web page. A job has no client that could."""

from typing import Any

import zmq

from colab_persist_ext.protocol.records import CONSENTS, NEEDS_COLABS_PAGE

_DELIVERY_MILLISECONDS = 5000


class ColabRequests:
    def __init__(self, kernel: Any) -> None:
        self._session = kernel.session
        self._send = kernel.session.send  # The original, from before `OutputTap` wraps it.
        self._context = kernel.stdin_socket.context
        self._address = kernel.stdin_socket.last_endpoint.decode()
        self.has_client = False

    def answer(self, message: dict[str, Any]) -> bool:
        """Answer a request, or return False if it needs consent, which only a client can get."""
        request = message["content"].get("request")
        asked = request if isinstance(request, dict) else {}
        reply = {"type": "colab_reply", "colab_msg_id": message["metadata"]["colab_msg_id"]}
        if asked.get("authType") not in CONSENTS:
            reply["error"] = NEEDS_COLABS_PAGE
        elif self.has_client:
            return False
        with self._context.socket(zmq.DEALER) as socket:
            socket.linger = _DELIVERY_MILLISECONDS
            socket.connect(self._address)
            self._send(socket, self._session.msg("input_reply", {"value": reply}))
        return True
