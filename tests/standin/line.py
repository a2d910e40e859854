"""The user's internet connection: a TCP relay in front of each of the stand-in's public ports."""

import asyncio
import contextlib
import socket
import time

BUFFER = 32 * 1024


class Line:
    """`rate` is in bytes a second each way, shared by all connections. `None` is no limit."""

    def __init__(self, network):
        self.rate = None
        self.carried = {"up": 0, "down": 0}  # In bytes.
        self._network = network
        self._down = False
        self._ports = []
        self._connections = set()
        self._free_at = {"up": 0, "down": 0}

    @property
    def down(self):
        """While set, new connections are refused. Open ones go on."""
        return self._down

    @down.setter
    def down(self, value):
        self._down = value
        self._network.call(self._open_or_shut_ports)

    def go_dead(self):
        """Lose every open connection without a word to its client, as a laptop's nap does."""
        self._network.call(lambda: [each.go_dead() for each in self._connections])

    def lead_to(self, address):
        """Return a new `host:port` that leads to this one."""
        port = _Port(self, address)
        if not self._down:
            port.listen()
        self._ports.append(port)
        self._network.soon(self._open_or_shut_ports)
        return "{}:{}".format(*port.address)

    def close(self):
        def close():
            for each in (*self._ports, *self._connections):
                each.close()

        self.down = True
        self._network.call(close)

    def connect(self, client, target):
        connection = _Connection(self, client, target)
        self._connections.add(connection)
        connection.task.add_done_callback(lambda _: self._connections.discard(connection))

    async def carry(self, direction, size):
        """Wait for as long as these bytes, and those ahead of them, occupy the line."""
        self.carried[direction] += size
        if rate := self.rate:
            now = time.monotonic()
            # Some credit for the time just past makes up for sleeps that end late.
            self._free_at[direction] = max(self._free_at[direction], now - 0.02) + size / rate
            await asyncio.sleep(self._free_at[direction] - now)

    def _open_or_shut_ports(self):
        for port in self._ports:
            port.shut() if self._down else port.open()


class _Port:
    def __init__(self, line, target):
        host, number = target.split(":")
        self._line, self._target = line, (host, int(number))
        self._reservation = _bound((host, 0))  # Keeps the number ours while nothing listens.
        self._listener = None
        self.address = self._reservation.getsockname()

    def listen(self):
        self._listener = self._listener or _bound(self.address)
        self._listener.listen(128)

    def open(self):
        self.listen()
        asyncio.get_running_loop().add_reader(self._listener, self._accept)

    def shut(self):
        if self._listener:
            asyncio.get_running_loop().remove_reader(self._listener)
            self._listener.close()
            self._listener = None

    def close(self):
        self._reservation.close()

    def _accept(self):
        with contextlib.suppress(BlockingIOError, ConnectionError):
            self._line.connect(self._listener.accept()[0], self._target)


class _Connection:
    def __init__(self, line, client, target):
        self._line = line
        self._loop = asyncio.get_running_loop()
        self._is_dead = False
        self._relaying = None
        self.task = asyncio.create_task(self._run(client, target))

    def go_dead(self):
        self._is_dead = True
        if self._relaying:
            self._relaying.cancel()

    def close(self):
        self.task.cancel()

    async def _run(self, client, target):
        with _tuned(client), contextlib.suppress(OSError):
            with _tuned(socket.socket()) as server:
                if not self._is_dead:
                    self._relaying = asyncio.create_task(self._relay(client, server, target))
                    await asyncio.gather(self._relaying, return_exceptions=True)
            if self._is_dead:
                while await self._loop.sock_recv(client, BUFFER):
                    pass
                await asyncio.Event().wait()  # Even the client's own goodbye gets no answer.

    async def _relay(self, client, server, target):
        await self._loop.sock_connect(server, target)
        async with asyncio.TaskGroup() as both:
            both.create_task(self._pump(client, server, "up"))
            both.create_task(self._pump(server, client, "down"))

    async def _pump(self, source, sink, direction):
        while data := await self._loop.sock_recv(source, BUFFER // 4):
            await self._line.carry(direction, len(data))
            await self._loop.sock_sendall(sink, data)
            await asyncio.sleep(0)  # Neither call yields while its socket is ready.
        sink.shutdown(socket.SHUT_WR)


def _bound(address):
    port = _tuned(socket.socket())
    port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    port.bind(address)
    return port


def _tuned(end):
    """With a small buffer, a sender feels the line's rate instead of filling memory here."""
    end.setblocking(False)
    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, BUFFER * 2)
    return end
