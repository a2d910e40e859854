"""The tunnel's ping, by which a client tells Colab that a VM is in use."""

import asyncio

from tornado.web import HTTPError

from tests.standin.control_plane import Tunnel


class KeepAlive(Tunnel):
    """It gets no answer: a read timeout is the usual success."""

    async def get(self, endpoint):
        if self.request.headers.get("X-Colab-Tunnel") != "Google":
            raise HTTPError(400)
        self.live_vm(endpoint).pings += 1
        self._hung_up = asyncio.Event()
        await self._hung_up.wait()

    def on_connection_close(self):
        if hasattr(self, "_hung_up"):
            self._hung_up.set()


ROUTES = [("/tun/m/([^/]+)/keep-alive/", KeepAlive)]
