"""The event loop that serves all the stand-in's ports, and what their handlers share."""

import asyncio
import json
import threading
import time
from dataclasses import dataclass, field

from tornado import httpclient, httpserver, netutil, web

XSSI_PREFIX = ")]}'\n"
MAX_BODY = 2**32


@dataclass(frozen=True)
class Request:
    """A line of the request log. `service` is "control", "oauth", "proxy" or "runtime"."""

    service: str
    method: str
    path: str
    query: dict
    headers: dict = field(repr=False)  # With names in lower case.
    form: dict = field(repr=False)
    size: int


@dataclass(frozen=True)
class Exchange:
    """One round trip of a client's, from its arrival to its answer, on `time.monotonic`."""

    label: str
    began: float
    ended: float


class Network:
    """Serves Tornado routes on loopback, from a thread of its own."""

    def __init__(self):
        self._servers = []
        ready = threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=[self._run(ready)], daemon=True)
        self._thread.start()
        ready.wait()

    async def _run(self, ready):
        self._loop = asyncio.get_running_loop()
        self._closing = asyncio.Event()
        self.client = httpclient.AsyncHTTPClient(
            force_instance=True, max_clients=256, max_buffer_size=MAX_BODY
        )
        ready.set()
        await self._closing.wait()
        for server in self._servers:
            server.stop()
            await server.close_all_connections()
        self.client.close()

    def serve(self, routes, **settings):
        """Open a new port and return its address, as `host:port`."""
        sockets = netutil.bind_sockets(0, "127.0.0.1")
        application = web.Application(
            routes, log_function=lambda _: None, websocket_max_message_size=MAX_BODY, **settings
        )
        server = httpserver.HTTPServer(application, max_buffer_size=MAX_BODY)
        self._servers.append(server)
        self._loop.call_soon_threadsafe(server.add_sockets, sockets)
        return "{}:{}".format(*sockets[0].getsockname())

    def soon(self, function):
        """Run a function on the event loop, from any thread."""
        self._loop.call_soon_threadsafe(function)

    def call(self, function):
        """Run a function on the event loop and wait for it. For other threads only."""

        async def run():
            return function()

        return asyncio.run_coroutine_threadsafe(run(), self._loop).result()

    def close(self):
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()


class Handler(web.RequestHandler):
    """Logs each request, and delays those that would cross the internet."""

    service: str

    def initialize(self):
        self.colab = self.settings["colab"]
        self.faults = self.colab.faults
        self._began = time.monotonic()

    async def prepare(self):
        request = self.request
        logged = Request(
            self.service,
            request.method,
            request.path,
            _decoded(request.query_arguments),
            {name.lower(): value for name, value in request.headers.items()},
            _decoded(request.body_arguments),
            len(request.body),
        )
        self.colab.requests.append(logged)
        await self.announce(logged)
        if self.service != "runtime":
            await asyncio.sleep(self.faults.latency)

    async def announce(self, message):
        if observer := self.colab.on_message:
            await asyncio.to_thread(observer, message)

    def finish(self, chunk=None):
        is_lossy = self.service != "runtime" and self.get_status() != 101
        if is_lossy and self.faults.occurs("replies_lost"):
            self.request.connection.stream.close()
        return super().finish(chunk)

    def on_finish(self):
        if self.service != "runtime":
            self.note_exchange(f"{self.request.method} {self.request.path}", self._began)

    def note_exchange(self, label, began):
        self.colab.exchanges.append(Exchange(label, began, time.monotonic()))

    def reply(self, body):
        self.set_header("Content-Type", "application/json")
        self.finish(XSSI_PREFIX + json.dumps(body))

    async def wait_while(self, flag):
        while getattr(self.faults, flag):
            await asyncio.sleep(0.01)

    def compute_etag(self):
        return None

    def log_exception(self, kind, error, traceback):
        if not isinstance(error, web.HTTPError | asyncio.CancelledError):
            super().log_exception(kind, error, traceback)


def _decoded(arguments):
    return {name: values[-1].decode() for name, values in arguments.items()}
