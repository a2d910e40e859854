"""The order of locks, waits that speak, and the one backoff."""

import importlib
import itertools
import logging
import sys
import threading
from types import SimpleNamespace

import pytest
import websocket

from colab_persist_ext.base import backoff, logs, waits
from colab_persist_ext.base.backoff import Backoff
from colab_persist_ext.base.locks import Lock, Rank
from colab_persist_ext.events import Progress, StageEnded
from colab_persist_ext.jupyter import channel


@pytest.fixture
def take_faults(sandbox):
    """The faults so far, each of which would else fail the test."""

    def take():
        record = sandbox / "attempts.txt"
        text = record.read_text() if record.exists() else ""
        record.unlink(missing_ok=True)
        return text.count("Fault: ")

    return take


def test_only_the_stated_order_of_locks_is_no_fault(take_faults):
    places = [(rank, name) for rank in Rank for name in "ab"]
    for outer, inner in itertools.product(places[::5], places):
        with Lock(*outer), Lock(*inner):
            assert take_faults() == (inner <= outer)


def test_taking_a_lock_again_or_without_waiting_is_no_fault(take_faults):
    project = Lock(Rank.PROJECT)
    with project, Lock(), project, Lock(Rank.JOB).if_free() as is_free:
        assert is_free
    assert (take_faults(), project.is_mine) == (0, False)


def test_a_long_wait_for_a_lock_says_what_holds_it(events, monkeypatch):
    monkeypatch.setattr(waits, "QUIET_SECONDS", 0.01)
    lock, is_held, was_told = Lock(), threading.Event(), threading.Event()

    def hold():
        with lock.held_for("a save"):
            is_held.set()
            was_told.wait(60)

    threading.Thread(target=hold).start()
    is_held.wait()
    with waits.told_to(lambda event: (events(event), was_told.set())), lock:
        assert events == [Progress("wait", "Waiting for a save"), StageEnded("wait")]


@pytest.fixture
def clock(monkeypatch):
    def sleep(seconds):
        clock.now += seconds

    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now, sleep=sleep)
    monkeypatch.setattr(backoff, "time", clock)
    return clock


def test_retries_inside_retries_end_by_the_outer_deadline(clock):
    def fail():
        raise OSError

    def retried(attempt, seconds):
        return lambda: Backoff(0.1, 5, seconds).retry(attempt, OSError, "nobody")

    with pytest.raises(OSError):  # noqa: PT011
        retried(retried(fail, 180), 200)()
    assert clock.now == pytest.approx(180 + 200)  # The outer counts from its first failure.


def test_pauses_grow_to_their_limit_and_tries_are_counted(clock):
    moments = [clock.now for _ in Backoff(1, 4, tries=6).attempts()]
    pauses = [later - earlier for earlier, later in itertools.pairwise(moments)]
    assert pauses == pytest.approx([1, 2, 4, 4, 4], rel=0.21)


def test_a_step_is_logged_without_the_text_of_a_foreign_error(caplog):
    log = logging.getLogger("timing")
    with caplog.at_level(logging.INFO), pytest.raises(KeyError), logs.timed(log, "A step", True):
        raise KeyError("the user's data")
    assert caplog.messages[0].startswith("A step: KeyError after ")


@pytest.mark.parametrize("has_speedups", [True, False])
@pytest.mark.parametrize("size", [0, 5, 126, 70_000])
def test_a_frame_is_masked_with_or_without_tornados_help(monkeypatch, size, has_speedups):
    if has_speedups:
        importlib.import_module("tornado.speedups")
    else:
        monkeypatch.setitem(sys.modules, "tornado.speedups", None)
    data = bytes(itertools.islice(itertools.cycle(range(251)), size))
    wire = bytearray(channel._Frame(fin=1, opcode=2, data=data).format())
    assert wire[1] & 0x80

    def read(count):
        taken, wire[:count] = bytes(wire[:count]), b""
        return taken

    assert websocket.frame_buffer(read, True).recv_frame().data == data
