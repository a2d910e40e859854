"""Gives PyTorch the device `capped`, and reads its counters."""

import ctypes
import threading
import time
import types
from contextlib import contextmanager
from pathlib import Path

import torch

_library = ctypes.CDLL(str(Path(__file__).with_name("libcapped.so")))
capacity, allocated, sent_to_host, busy_nanoseconds, has_failed = (
    ctypes.c_int64.in_dll(_library, name)
    for name in ("capacity", "allocated", "sent_to_host", "busy_nanoseconds", "has_failed")
)
capacity.value = 6 << 30

_backend = types.ModuleType("capped")
vars(_backend).update(
    is_available=lambda: True,
    device_count=lambda: 1,
    current_device=lambda: 0,
    _is_in_bad_fork=lambda: False,
    manual_seed_all=lambda seed: None,
)
torch.utils.rename_privateuse1_backend("capped")
torch._register_device_module("capped", _backend)


def _host_bytes():
    return int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) << 10


@contextmanager
def measured():
    """Its result gets `seconds`, `device_seconds`, `sent` and `host`, the peak of new memory."""
    cost, done = types.SimpleNamespace(host=0), threading.Event()
    host, sent, busy = _host_bytes(), sent_to_host.value, busy_nanoseconds.value

    def sample():
        while not done.wait(0.002):
            cost.host = max(cost.host, _host_bytes() - host)

    sampler, began = threading.Thread(target=sample), time.perf_counter()
    sampler.start()
    try:
        yield cost
    finally:
        cost.seconds = time.perf_counter() - began
        done.set()
        sampler.join()
        cost.sent = sent_to_host.value - sent
        cost.device_seconds = (busy_nanoseconds.value - busy) / 1e9
