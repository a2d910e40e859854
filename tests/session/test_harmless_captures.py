"""Promise 12: with captures on, a cell does what it does in plain Python."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from colab_persist_ext import CellTimeoutError
from tests.session import saved
from tests.session.test_timed_variables import reclaim_during
from tests.support.sites import printed
from tests.support.waiting import until

pytestmark = pytest.mark.slow

# `seen.count` counts the times that `_witness` was pickled. In plain Python it soon says enough.
PRELUDE = """
import os, sys, time, types
sys.modules["seen"] = seen = types.ModuleType("seen"); seen.count = 0
class Witness:
    def __reduce__(self):
        seen.count += 1
        return int, ()
_witness = Witness()
def until_captured(times):
    end = seen.count + times
    yield
    while "COLAB_RUN_ID" in os.environ and seen.count < end:
        time.sleep(0.01)
        yield
"""
PROGRAMS = {
    "an alarm that falls due while a variable is pickled": """
import signal
class Slow:
    def __getstate__(self): time.sleep(3); return {}
def ring(*_): raise TimeoutError
slow = Slow(); signal.signal(signal.SIGALRM, ring)
signal.alarm(3)
for _ in range(100): time.sleep(0.01)
print("in time", signal.alarm(0) > 0)
try:
    signal.alarm(2)
    for _ in range(10**6): time.sleep(0.01)
except TimeoutError:
    print("rang")
del slow
""",
    "a signal from outside while a variable is pickled": """
import signal
class Sending:
    def __getstate__(self): os.kill(os.getpid(), signal.SIGUSR1); time.sleep(0.5); return {}
def stop(*_): raise LookupError
signal.signal(signal.SIGUSR1, stop)
try:
    sending = Sending()
    for _ in until_captured(10**6): pass
    sending.__getstate__()
except LookupError:
    del sending
    print("stopped")
""",
    "pickling code that damages its object": """
import random, threading
class Log:
    def __init__(self):
        self.file, self.cache, self.lock = open("log", "w"), {"k": [1]}, threading.RLock()
        self.inner, self.saves = types.SimpleNamespace(), 0
    def __getstate__(self):
        with self.lock:
            print("pickling", random.random())
            self.file.close(); self.cache["k"].clear(); self.saves += 1
            d = self.__dict__; d["file"] = None; del d["inner"]
            return d
    def __del__(self):
        self.file and self.file.close()
class Slotted:
    __slots__ = ("items",)
    def __reduce__(self): return list, (self.items.pop(),)
log, slotted = Log(), Slotted()
slotted.items = [[1]]
random.seed(0)
with log.lock:
    for _ in until_captured(2):
        log.file.write("x")
print(log.cache, log.saves, log.inner, log.file.closed, slotted.items, random.random())
""",
    "a sleep in C": """
import ctypes
libc = ctypes.CDLL(None)
print([libc.usleep(700_000) for _ in range(2)], libc.usleep(700_000))
print({libc.usleep(200_000) for _ in until_captured(2)})
""",
    "a function's locals": """
import weakref
class Large: pass
def train():
    large = Large(); alive = weakref.ref(large)
    for _ in until_captured(2): pass
    del large
    return alive() is None
def configured(rate):
    config = locals()
    for _ in until_captured(2): pass
    return sorted(config)
print(train(), configured(1))
""",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_cell_prints_what_plain_python_prints(site, name, tmp_path):
    code = PRELUDE + PROGRAMS[name]
    plain = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert plain.stdout, plain.stderr
    manager = site.manager(checkpoint_seconds=0.2)
    assert printed(manager, f"{unpaced()}{code}", timeout=120) == plain.stdout
    assert int(printed(manager, "print(seen.count)")) > 0


def unpaced(rest=2):
    """Captures rest for thirty times as long as they take, which would make a day take long."""
    return f"__import__('sys').modules['colab_persist_ext.vm.captures']._WORK_PER_PAUSE = {rest}\n"


SOAK = """
import gc, psutil, torch
from pathlib import Path
model = torch.nn.Linear(200, 200); optimizer = torch.optim.Adam(model.parameters())
ask = Path(os.environ["COLAB_STATE"]).with_name("asked")
def use():
    me = psutil.Process()
    sizes = [entry.stat().st_size for entry in ask.parent.rglob("*") if entry.is_file()]
    return me.memory_info().rss >> 20, me.num_fds(), me.num_threads(), sum(sizes) >> 20
def train(captures):
    for _ in until_captured(captures):
        optimizer.zero_grad(); model(torch.ones(200)).sum().backward(); optimizer.step()
        ask.touch()
    while any(t.name == "colab-persist-writer" for t in __import__("threading").enumerate()):
        time.sleep(0.01)
    gc.collect()
    return use()
print(*train(100)); print(*train(1400))
"""


@pytest.mark.timeout(900)
@pytest.mark.usefixtures("_torch")
def test_a_day_of_captures_in_one_cell_leaves_nothing_behind(local):
    manager = local.manager(checkpoint_seconds=5)
    text = printed(manager, unpaced(0) + PRELUDE + SOAK)
    print(text)
    early, late = (map(int, line.split()) for line in text.splitlines())
    memory, descriptors, threads, disk = (b - a for a, b in zip(early, late, strict=True))
    assert (memory <= 8, descriptors <= 2, threads <= 1, disk <= 1) == (True,) * 4
    assert "optimizer" in saved.names(local)


GAN = """
import torch
critic, generator = torch.nn.Linear(2, 1), torch.nn.Linear(2, 2)
judging, making = (torch.optim.Adam(net.parameters()) for net in (critic, generator))
def step(optimizer):
    critic(generator(torch.ones(2))).backward(); optimizer.step(); time.sleep(0.05)
for epoch in range(10):
    for batch in range(10**9):
        for _ in range(5):
            step(judging)
        step(making)
"""


@pytest.mark.usefixtures("_torch")
def test_a_gan_is_captured_between_two_of_its_whole_steps(local):
    manager, times = local.manager(checkpoint_seconds=0.4), set()

    def has_been_captured_thrice():
        manifest = saved.manifest(local)
        times.update([manifest["saved_at"]] if "batch" in saved.names(local) else [])
        return len(times) >= 3

    reclaim_during(local, manager, f"{unpaced()}import time{GAN}", has_been_captured_thrice)
    look = "print(*(int(next(iter(o.state.values()))['step']) for o in (judging, making)), batch)"
    critic, generator, batch = map(int, printed(manager, look).split())
    assert (critic, generator) == (5 * (batch + 1), batch + 1)


def test_a_variable_that_hangs_costs_the_cell_one_pause_and_its_timeout_holds(local, events):
    manager = local.manager(checkpoint_seconds=0.2, variable_seconds=1)
    code = "class Stuck:\n  def __reduce__(self): time.sleep(3600)\nstuck = Stuck()\n"
    manager.run_cell(f"{unpaced()}{PRELUDE}{code}for _ in until_captured(3): pass", listener=events)
    assert "stuck (it hung for 1 s)" in events.told
    manager.variable_seconds = 3600
    with pytest.raises(CellTimeoutError):
        manager.run_cell("other = Stuck()\nwhile True: time.sleep(0.01)", timeout=3)
    assert printed(manager, "del stuck, other; print('alive')") == "alive\n"


def test_a_value_that_another_thread_changes_is_said_to_be_mixed(local, events):
    code = """
import threading
still, growing = list(range(1000)), dict.fromkeys(map(str, range(50_000)))
def grow():
    while not globals().get("done"):
        growing[str(len(growing))] = []; time.sleep(0.001)
threading.Thread(target=grow).start()
for _ in until_captured(4): pass
"""
    manager = local.manager(checkpoint_seconds=0.2)
    manager.run_cell(unpaced() + PRELUDE + code, listener=events)
    assert "different: growing (another thread changed it" in events.told
    events.clear()
    manager.stop(listener=events)
    manager.run_cell("assert len(growing) > 50_000", listener=events)
    assert len(re.findall(r"as it was: growing \([^)]*may be mixed\)", events.told)) == 2


def test_a_capture_that_loses_a_variable_says_so_while_the_cell_runs(local, events):
    code = """
import numpy as np
class Net:
    def __init__(self): self.weights, self.is_broken = np.arange(3), False
    def __getstate__(self): return vars(self) if not self.is_broken else 1 / 0
model = Net()
with open("notes", "w") as file: pass
for _ in until_captured(1): pass
model.is_broken = True
while not os.path.exists("enough"): time.sleep(0.01)
"""
    manager, warning = local.manager(checkpoint_seconds=0.2), "Not saved: model (ZeroDivisionError"
    with ThreadPoolExecutor() as pool:
        running = pool.submit(manager.run_cell, PRELUDE + code, listener=events)
        try:
            until(lambda: running.done() or warning in events.told)
            assert not running.done()
            assert warning in " ".join(local.manager().status().runtimes[0].warnings)
        finally:
            (local.workspace() / "enough").touch()
    assert "file (" not in events.told
    manager.run_cell("del model")
    until(lambda: not manager.status().runtimes[0].warnings)
