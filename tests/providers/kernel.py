"""The least that a test needs to run code on a machine, independent of the product's client."""

import json
import uuid

import requests
import websocket


class Kernel:
    def __init__(self, machine):
        self._machine = machine
        self._session = uuid.uuid4().hex
        reply = requests.post(
            f"{machine.url}/api/sessions",
            headers=machine.headers,
            json={"path": f"content/{self._session}", "type": "console", "kernel": {}},
            timeout=60,
        )
        reply.raise_for_status()
        self.id = reply.json()["kernel"]["id"]
        self.connect()

    def connect(self, **options):
        url = f"{self._machine.url}/api/kernels/{self.id}/channels?session_id={self._session}"
        self.socket = websocket.create_connection(
            url.replace("http", "ws", 1), header=dict(self._machine.headers), timeout=60, **options
        )

    def send(self, channel, kind, content):
        header = {"msg_id": uuid.uuid4().hex, "msg_type": kind, "session": self._session}
        message = {"header": {**header, "version": "5.3"}, "parent_header": {}, "metadata": {}}
        self.socket.send(json.dumps({**message, "channel": channel, "content": content}))
        return header["msg_id"]

    def start(self, code):
        request = {"code": code, "silent": False, "stop_on_error": False}
        return self.send("shell", "execute_request", request)

    def run(self, code, answer=True):
        """Return what the code printed, then the name and text of its exception, if any."""
        return self.collect(self.start(code), answer)

    def collect(self, request, answer=True):
        output = ""
        for message in self.messages(request, answer):
            kind, content = message["msg_type"], message["content"]
            if kind == "stream":
                output += content["text"]
            elif kind == "error":
                output += f"{content['ename']}: {content['evalue']}"
        return output.strip()

    def messages(self, request, answer=True):
        """A request's messages, and every `colab_request`. A dict in `answer` joins the replies."""
        while True:
            message = json.loads(self.socket.recv())
            if answer and (number := message["metadata"].get("colab_msg_id")):
                value = {"type": "colab_reply", "colab_msg_id": number}
                value |= {} if answer is True else answer
                self.send("stdin", "input_reply", {"value": value})
            if message["msg_type"] == "colab_request":
                yield message
            elif message["parent_header"].get("msg_id") == request:
                if message["content"].get("execution_state") == "idle":
                    return
                yield message
