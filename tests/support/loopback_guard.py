"""Refuses every connection and name look-up that leaves this computer, and records the attempt.
It also records each fault that the product logs, such as a lock that is taken out of order.

conftest.py copies this file onto PYTHONPATH as `sitecustomize`, so that it also guards the
kernels, servers and scripts that the tests start.
"""

import ipaddress
import logging
import os
import sys
from pathlib import Path


def is_loopback(host):
    if isinstance(host, bytes):
        host = host.decode()
    if host in (None, "", "localhost"):
        return True
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def install(record):
    def audit(event, arguments):
        if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
            host = arguments[1][0]
        elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
            host = arguments[0]
        else:
            return
        if not is_loopback(host):
            with record.open("a") as attempts:
                attempts.write(f"{event} {host} from {sys.orig_argv}\n")
            raise PermissionError(f"tests may reach only loopback, not {host}")

    class Faults(logging.Handler):
        def emit(self, fault):
            with record.open("a") as attempts:
                attempts.write(f"{self.format(fault)}\n")

    sys.addaudithook(audit)
    logging.getLogger("colab_persist_ext").addHandler(Faults(logging.CRITICAL))
    # Hugging Face's libraries would otherwise report their use.
    os.environ.update(HF_UPDATE_DOWNLOAD_COUNTS="0", HF_HUB_DISABLE_TELEMETRY="1")


if __name__ == "sitecustomize":
    install(Path(__file__).with_name("attempts.txt"))
