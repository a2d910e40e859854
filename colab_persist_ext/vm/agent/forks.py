"""Keeps a kernel's sockets out of the processes that it forks, such as a DataLoader's workers.

Such a child can outlive the kernel. If it held the sockets, Jupyter would go on sending requests
to it, where nobody reads them, and the next kernel could not listen on the same ports.
"""

import os
import socket
from functools import partial

from ipykernel.connect import get_connection_info

# Without this flag, merely looking at a socket could switch it to non-blocking, for the parent too.
_UNTOUCHED = socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0)


def keep_sockets_from_forks() -> None:
    info = get_connection_info(unpack=True)
    assert isinstance(info, dict)
    ports = [port for key, port in info.items() if key.endswith("_port")]
    addresses = {f"{info['ip']}-{port}" if info["transport"] == "ipc" else port for port in ports}
    os.register_at_fork(after_in_child=partial(_let_go, addresses))


def _let_go(addresses: set[str | int]) -> None:
    """Point the kernel's sockets at /dev/null. Closing them would free numbers that ZeroMQ uses."""
    with open(os.devnull, "rb") as nothing:
        for descriptor in map(int, os.listdir("/dev/fd")):
            if _local_address(descriptor) in addresses:
                os.dup2(nothing.fileno(), descriptor, inheritable=False)


def _local_address(descriptor: int) -> str | int | None:
    """A stream socket's path or port. An accepted connection has that of its listener."""
    try:
        end = socket.socket(type=_UNTOUCHED, fileno=descriptor)
    except OSError:  # It is no socket.
        return None
    try:
        if end.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) != socket.SOCK_STREAM:
            return None
        address: str | tuple[str, int] = end.getsockname()
        return address[1] if isinstance(address, tuple) else address
    finally:
        end.detach()
