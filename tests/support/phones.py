"""Where notifications go in tests: a real ntfy server, and a plain webhook. Both are on loopback.

Give `address` as the setting `notify`, and wait with `until(phone.messages)`.
"""

import json
import os
import shutil
import socket
import subprocess
import threading
import uuid
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import requests

from tests.support.environments import unavailable
from tests.support.waiting import until


class Topic:
    def __init__(self, server):
        self.name = f"night-{uuid.uuid4().hex}"
        self.address = f"{server}/{self.name}"

    def messages(self):
        """What a phone has got, oldest first. Each has a `title` and a `message`."""
        return self._poll()

    def titles(self):
        return [message["title"] for message in self.messages()]

    def postponed(self):
        """What the server still holds back."""
        everything = self._poll(scheduled=1)
        delivered = {message["id"] for message in self._poll()}
        return [message for message in everything if message["id"] not in delivered]

    def _poll(self, **more):
        answer = requests.get(f"{self.address}/json", {"poll": 1, **more}, timeout=60)
        answer.raise_for_status()
        events = map(json.loads, answer.text.splitlines())
        return [event for event in events if event["event"] == "message"]


@contextmanager
def running_ntfy(folder, *options):
    """Yields its address. It has no upstream, so it tells no other server of a message."""
    program = shutil.which("ntfy") or unavailable("needs ntfy")
    (config := folder / "server.yml").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as free:
        host = f"127.0.0.1:{free.getsockname()[1]}"
    command = [program, "serve", "--config", config, "--listen-http", host, "--log-level", "error"]
    command += ["--visitor-request-limit-burst", "1000000", *options]
    environment = {name: value for name, value in os.environ.items() if "NTFY" not in name}

    def is_up():
        assert server.poll() is None, "ntfy did not start"
        with suppress(requests.ConnectionError):
            return requests.get(f"http://{host}/v1/health", timeout=60).ok

    with subprocess.Popen(command, env=environment) as server:
        try:
            until(is_up)
            yield f"http://{host}"
        finally:
            server.kill()


@pytest.fixture(scope="session")
def ntfy_server(sandbox, tmp_path_factory):
    with running_ntfy(tmp_path_factory.mktemp("ntfy")) as address:
        yield address


@pytest.fixture
def ntfy(ntfy_server):
    """A topic of this test's own."""
    return Topic(ntfy_server)


class Webhook(ThreadingHTTPServer):
    """It answers with each of `statuses` and then with 200, and hangs while `is_open` is clear."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Receiver)
        self.origin = f"http://127.0.0.1:{self.server_port}"
        self.address = f"{self.origin}/hooks/{uuid.uuid4().hex}"
        self.statuses, self.requests, self._taken = [], [], []
        self.is_open = threading.Event()
        self.is_open.set()

    def messages(self):
        """The JSON that it has accepted, oldest first."""
        return list(self._taken)

    def titles(self):
        return [message["text"].splitlines()[0] for message in self.messages()]


class _Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        hook, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        hook.requests.append((self.path, self.headers))
        hook.is_open.wait()
        if (status := hook.statuses.pop(0) if hook.statuses else 200) == 200:
            hook._taken.append(json.loads(body))
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Location", f"{hook.origin}/elsewhere")
            self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def webhook():
    with Webhook() as hook:
        threading.Thread(target=hook.serve_forever, args=(0.02,), daemon=True).start()
        yield hook
        hook.is_open.set()
        hook.shutdown()
