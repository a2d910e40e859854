"""A forked child can outlive its kernel. The next cell must get a new kernel all the same."""

import importlib.util
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from colab_persist_ext import KernelCrashedError
from tests.support.environments import unavailable
from tests.support.sites import printed

pytestmark = pytest.mark.slow

DAEMON = """
import os, socket, time, warnings
warnings.simplefilter("ignore", DeprecationWarning)
socket.setdefaulttimeout(60)
mine, its = socket.socketpair()
its.setblocking(True)
if not (child := os.fork()):
    os.setsid()
    its.send(b"ready")
    time.sleep(600)
    os._exit(0)
assert mine.recv(5) == b"ready" and os.get_blocking(its.fileno())
print(os.getpid(), child)
"""
# A killed worker frees its memory before its sockets, so a large one holds them for a while.
LOADER = """
import os, torch
samples = [bytes(4000) + bytes([n % 256]) for n in range(200_000)]
for batch in torch.utils.data.DataLoader(range(100), num_workers=1, collate_fn=list):
    os._exit(1)
"""


def next_cell_after(manager, crash):
    def both():
        with pytest.raises(KernelCrashedError):
            manager.run_cell(crash)
        return printed(manager, "print('new kernel')")

    with ThreadPoolExecutor() as pool:
        try:
            return pool.submit(both).result(90)
        finally:
            manager.close()  # This ends a call that hangs.


def served_by(process):
    return {end.laddr for end in process.net_connections("all") if end.laddr}


def test_a_daemon_lives_on_without_the_sockets_of_its_kernel(site):
    manager = site.manager(save_variables=False)
    kernel, daemon = (psutil.Process(int(pid)) for pid in printed(manager, DAEMON).split())

    assert len(served_by(kernel) - served_by(daemon)) >= 5  # Its channels, and the heartbeat.
    assert next_cell_after(manager, "os._exit(1)") == "new kernel\n"
    assert daemon.status() == psutil.STATUS_SLEEPING


def test_a_loaders_worker_does_not_swallow_the_next_cell(local):
    if not importlib.util.find_spec("torch"):
        unavailable("needs PyTorch")
    assert next_cell_after(local.manager(save_variables=False), LOADER) == "new kernel\n"
