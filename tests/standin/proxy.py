"""The proxy in front of a VM's Jupyter server. A stale token and a dead VM look alike here."""

import asyncio
import contextlib
import json
import struct
import time

import psutil
from tornado import httpclient, websocket
from tornado.web import HTTPError

from tests.standin.rewriting import Rewriter
from tests.standin.web import MAX_BODY, Handler

_PONG = 0xA
_REQUEST_HEADERS = ("Content-Type", "Range")
_REPLY_HEADERS = ("Accept-Ranges", "Content-Range", "Content-Type", "Last-Modified", "Location")


class Proxy(Handler):
    service = "proxy"

    @property
    def vm(self):
        return self.settings["vm"]

    async def prepare(self):
        await super().prepare()
        in_query = self.get_query_argument("colab-runtime-proxy-token", None)
        token = self.request.headers.get("X-Colab-Runtime-Proxy-Token", in_query)
        if self.vm.fate or self.colab.proxy_tokens.subject(token) != self.vm.endpoint:
            raise HTTPError(self.faults.stale_token_status)
        if self.faults.proxy_down or not self.vm.server:
            raise HTTPError(502)
        if len(self.request.body) > self.faults.body_limit:
            raise HTTPError(400)


class Forward(Proxy):
    async def get(self):
        request, server = self.request, self.vm.server
        headers = {
            name: request.headers[name] for name in _REQUEST_HEADERS if name in request.headers
        }
        try:
            reply = await self.colab.network.client.fetch(
                f"http://{server.address}{request.uri}",
                method=request.method,
                headers=headers | server.headers,
                body=request.body or None,
                allow_nonstandard_methods=True,
                follow_redirects=False,
                request_timeout=0,
                raise_error=False,
            )
        except (OSError, httpclient.HTTPClientError) as error:
            raise HTTPError(502) from error
        self.set_status(reply.code)
        for name in _REPLY_HEADERS:
            if name in reply.headers:
                self.set_header(name, reply.headers[name])
        if request.method == "HEAD":
            self.set_header("Content-Length", reply.headers.get("Content-Length", 0))
        self.finish(self.edit(reply.body) if reply.body else None)

    head = post = put = patch = delete = get

    def edit(self, body):
        return body


class Files(Forward):
    async def prepare(self):
        await super().prepare()
        if self.faults.files_route:
            raise HTTPError(self.faults.files_route)


class Contents(Forward):
    async def put(self):
        if self.faults.strict_uploads:
            model = json.loads(self.request.body)
            if model.get("type") != "directory" and not model.keys() >= {"name", "path", "chunk"}:
                raise HTTPError(400)
        await super().put()

    def edit(self, body):
        is_listing = self.get_status() == 200 and b'"type": "directory"' in body
        if not (is_listing and self.faults.strip_sizes):
            return body
        model = json.loads(body)
        for item in model["content"] or ():
            del item["size"]
        return json.dumps(model)


class Resources(Proxy):
    def get(self):
        memory, disk = psutil.virtual_memory(), psutil.disk_usage(self.vm.disk)
        gpu = {
            "name": self.vm.accelerator,
            "memoryUsedBytes": 0,
            "memoryTotalBytes": 16 * 2**30,
            "gpuUtilization": 0,
            "memoryUtilization": 0,
            "everUsed": False,
        }
        filesystem = {"label": "kernel", "totalBytes": disk.total, "usedBytes": disk.used}
        self.reply(
            {
                "memory": {"totalBytes": memory.total, "freeBytes": memory.available},
                "disks": [{"filesystem": filesystem}],
                "gpus": [gpu] if self.vm.endpoint.startswith("gpu") else [],
            }
        )


class Channels(Proxy, websocket.WebSocketHandler):
    """A kernel's websocket. The token is checked at the handshake only."""

    is_deaf = False

    async def get(self):
        if "Sec-WebSocket-Protocol" in self.request.headers:
            raise HTTPError(404)
        self._unanswered = []
        server = self.vm.server
        # Jupyter replays only to the id that it last saw, so another suffix gets nothing.
        session = f"{self.get_query_argument('session_id', '')}-{self.vm.replay_epoch}"
        url = f"ws://{server.address}{self.request.path}?session_id={session}"
        self._to_client = DelayLine(self.faults, self._send_to_client)
        self._rewriter = Rewriter(self.faults, self._to_client.put)
        try:
            self._upstream = await websocket.websocket_connect(
                httpclient.HTTPRequest(url, headers=server.headers, request_timeout=120),
                on_message_callback=self._rewriter.put,
                max_message_size=MAX_BODY,
            )
        except httpclient.HTTPClientError as error:
            raise HTTPError(error.code if error.code < 599 else 502) from error
        except (OSError, websocket.WebSocketError) as error:
            raise HTTPError(502) from error
        self._to_kernel = DelayLine(self.faults, self._send_to_kernel)
        self._to_kernel.start()
        try:
            await super().get()
        finally:
            self.on_close()

    def check_origin(self, origin):
        return True

    def open(self):
        self.set_nodelay(True)
        self._upstream.protocol.set_nodelay(True)
        self.vm.websockets.add(self)
        self._to_client.start()
        write = self.ws_connection._write_frame  # Tornado answers a ping before it tells us of it.

        def write_unless_pong(fin, opcode, *args, **kwargs):
            if not (opcode == _PONG and self.faults.drop_pongs):
                return write(fin, opcode, *args, **kwargs)
            return asyncio.gather()  # It is done at once.

        self.ws_connection._write_frame = write_unless_pong

    @property
    def kernel(self):
        return self.request.path.split("/")[3]

    def on_message(self, message):
        self.vm.binary_frames += isinstance(message, bytes)
        if self.is_deaf or (message := self._rewriter.from_client(message)) is None:
            return
        if isinstance(message, str):
            kind = json.loads(message)["header"]["msg_type"]
            if kind.endswith(("_reply", "_request")):
                self._unanswered.append((kind, time.monotonic()))
        elif self.faults.binary_frames == "refused":
            self.close()
            return
        elif self.faults.binary_frames == "dropped":
            return
        else:
            self._unanswered.append(("buffers", time.monotonic()))
            if self.faults.binary_frames == "emptied":
                _, start, end = struct.unpack_from("!3I", message)
                message = message[start:end].decode()
        self._to_kernel.put(message)

    def on_close(self):
        self.vm.websockets.discard(self)
        if hasattr(self, "_to_kernel"):
            self._to_kernel.put(None)

    def drop(self):
        """Cut the connection as a network would, with no closing handshake."""
        if self.ws_connection:
            self.ws_connection.stream.close()

    def _note_answer(self, message):
        """A kernel answers in order, with a reply or with a question of its own."""
        if self._unanswered and isinstance(message, str):
            kind = json.loads(message)["header"]["msg_type"]
            if kind.endswith(("_reply", "_request")):
                self.note_exchange(*self._unanswered.pop(0))

    async def _send_to_client(self, message):
        if message is None:
            self.close()
        elif not self.is_deaf:
            self._note_answer(message)
            await self.write_message(message, binary=isinstance(message, bytes))

    async def _send_to_kernel(self, message):
        if message is None:
            self._upstream.close()
        else:
            await self.announce(message)
            await self._upstream.write_message(message, binary=isinstance(message, bytes))


class DelayLine:
    """Delivers frames in order, each half a round trip late, up to and including a `None`."""

    def __init__(self, faults, deliver):
        self._faults = faults
        self._deliver = deliver
        self._frames = asyncio.Queue()

    def put(self, frame):
        self._frames.put_nowait((time.monotonic() + self._faults.latency / 2, frame))

    def start(self):
        self._task = asyncio.create_task(self._run())

    async def _run(self):
        while True:
            due, frame = await self._frames.get()
            await asyncio.sleep(due - time.monotonic())
            with contextlib.suppress(websocket.WebSocketClosedError, OSError):
                await self._deliver(frame)
            if frame is None:
                return


ROUTES = [
    ("/api/kernels/[^/]+/channels", Channels),
    ("/api/colab/resources", Resources),
    ("/api/contents/.*", Contents),
    ("/files/.*", Files),
    ("/.*", Forward),
]
