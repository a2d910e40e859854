"""A free Drive lasts the night. Times are real, and every size is a thousandth of the real one."""

import json
import math
import random
import re
import shutil
from itertools import pairwise

import pytest

from colab_persist_ext.presentation.text import status_text
from colab_persist_ext.protocol import calls, wire
from colab_persist_ext.protocol.records import Report
from colab_persist_ext.vm.captures import CaptureFiles
from tests.simulation.drive import SCALE, simulated_with_drive
from tests.standin.drive import Bin

MINUTE, HOUR = 60, 3600
MB = 10**6 // SCALE
GB = 1000 * MB
BUDGET = 4 / SCALE


@pytest.fixture
def world(tmp_path):
    with simulated_with_drive(tmp_path) as world:
        world.clock.most_steps = 1
        yield world


def noise(size, seed):
    return random.Random(seed).randbytes(size)


class Training:
    """One cell that rewrites `size` bytes: four fifths as a variable, and the rest as a file."""

    def __init__(self, world, size=500 * MB, **settings):
        self._world, self._size = world, size
        self.manager = world.manager(checkpoint_gib_per_hour=BUDGET, **settings)
        self.began = world.clock.time()
        self.step = 0
        self.saves = {}  # When each checkpoint was made, in seconds since the start.
        self.warnings = {}  # Likewise, when each was first given.
        self.most_at_risk = 0  # The most work that a reclaim would have cost, in seconds.
        self._steps = {}
        self._resumed_from = None

    @property
    def now(self):
        return self._world.clock.time() - self.began

    @property
    def gaps(self):
        return [later - earlier for earlier, later in pairwise([*self.saves.values(), self.now])]

    @property
    def kinds(self):
        return {warning.kind for warning in self.warnings}

    def run(self, seconds):
        self.manager.start()
        self._world.live[0].train = lambda: self._train(self.now + seconds)
        self.manager.run_cell("machine.train()")

    def resumed_step(self):
        """The step that a new runtime comes back with, once its state is seen to be right."""
        self.manager.run_cell("pass")
        machine = self._world.live[0]
        variables = machine.kernels["default"].variables
        file = (machine.layout.workspace("default") / "last.pt").read_bytes()
        assert variables["weights"] + file == noise(self._size, variables["step"])
        return variables["step"]

    def _train(self, until):
        machine = self._world.live[0]
        kernel, desk, asked_at = (
            machine.kernels["default"],
            CaptureFiles(machine.layout, "default"),
            0,
        )
        while self.now < until:
            if is_asked := desk.asked_at != asked_at:  # As the agent does at a safe point.
                asked_at = desk.asked_at
                self._learn(machine)
                with desk.answering():
                    captured = kernel.call(calls.SaveNamespace(()))
                machine.ask(calls.NoteCapture("default", captured, None))
            self._world.clock.advance(1 if is_asked else MINUTE)
            self._world.drive.sync(after_each=self._imagine_reclaim)
            self._observe(wire.decode(Report, json.loads(machine.layout.status.read_bytes())))
        self._learn(machine)

    def _learn(self, machine):
        self.step += 1
        state, cut = noise(self._size, self.step), self._size * 4 // 5
        machine.kernels["default"].variables.update(step=self.step, weights=state[:cut])
        (machine.layout.workspace("default") / "last.pt").write_bytes(state[cut:])

    def _observe(self, report):
        for checkpoint in report.checkpoints:
            self.saves.setdefault(checkpoint.snapshot, checkpoint.created_at - self.began)
        for warning in report.warnings:
            self.warnings.setdefault(warning, self.now)
        since = self._resumed_from.created_at - self.began if self._resumed_from else 0
        self.most_at_risk = max(self.most_at_risk, self.now - since)

    def _imagine_reclaim(self):
        """After each single change at Google: its newest checkpoint is sound, and no step back."""
        stored, before = self._world.drive.repository, self._resumed_from
        newest = next(iter(stored.listing().checkpoints), None)
        if newest != before:
            assert newest
            assert newest.sequence > (before.sequence if before else 0)
            stored.restore(newest.snapshot, copy := self._world.folder / "copy")
            shutil.rmtree(copy)
            self._resumed_from = newest


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bin", "longest_gap", "fewest_saves"),
    [(Bin.LAST_VERSION, 20 * MINUTE, 150), (Bin.LAST_UPLOAD, 75 * MINUTE, 24)],
)
def test_500_mb_of_changing_state_last_a_day_on_15_gb(world, bin, longest_gap, fewest_saves):
    world.drive.limit(15 * GB, bin)
    training = Training(world)
    training.run(24 * HOUR)
    assert training.kinds == {"short_of_room"}
    assert len(training.saves) >= fewest_saves
    assert max(training.gaps) < longest_gap
    assert training.most_at_risk < longest_gap + world.drive.upload_seconds + 2 * MINUTE

    (first, told_at), *later = training.warnings.items()
    assert re.match(r"At this size, saves are every 1\d min so that Drive lasts .* 24 hours", first)
    assert told_at < min(training.saves.values()) + 4 * MINUTE  # Each tick is a minute here.
    assert len(later) == (bin is Bin.LAST_UPLOAD)
    assert all("frees no room" in text and at < 2 * HOUR for text, at in later)

    assert training.manager.stop().runtime_cleanup == "verified"
    assert training.resumed_step() == training.step


@pytest.mark.slow
@pytest.mark.parametrize("bin", Bin)
def test_a_reclaim_resumes_also_when_deletes_overtook_uploads_that_never_came(world, bin):
    world.drive.limit(5 * GB, bin)
    training = Training(world, max_seconds=6 * HOUR)
    training.run(10 * MINUTE)
    training.manager.save()
    training.run(10 * MINUTE)
    world.clock.advance(6 * MINUTE)  # The save at rest is confirmed, and it is not a manual one.
    confirmed, world.drive.upload_seconds = training.step, math.inf
    training.run(4 * HOUR)
    assert "save_failed" not in training.kinds
    assert set(training.saves) - {
        found.snapshot for found in training.manager.checkpoints().checkpoints
    }
    world.drive.reclaim()
    assert training.resumed_step() == confirmed


@pytest.mark.slow
def test_a_limit_on_the_runtime_leaves_more_for_each_hour_and_its_release_fits(world):
    world.drive.limit(8 * GB, Bin.LAST_UPLOAD)
    training = Training(world, max_seconds=5 * HOUR)
    training.run(5 * HOUR - 2 * MINUTE)
    assert training.kinds == {"short_of_room"}
    assert all("this runtime's 5 hours" in text for text in training.warnings)
    assert max(training.gaps) < 65 * MINUTE
    world.clock.advance(3 * MINUTE)
    assert world.fates == ["self-released"]
    assert training.resumed_step() == training.step


@pytest.mark.slow
def test_emptying_the_bin_once_is_not_taken_for_a_bin_that_stays_empty(world):
    world.drive.limit(8 * GB, Bin.LAST_UPLOAD)
    training = Training(world, max_seconds=12 * HOUR)
    training.run(7 * HOUR)
    assert world.drive.binned > GB
    world.drive.empty_bin()
    training.run(5 * HOUR - 5 * MINUTE)
    assert training.kinds == {"short_of_room"}
    assert training.manager.stop().runtime_cleanup == "verified"


def test_timed_saves_leave_room_for_the_variables_and_the_status_says_that_they_fail(world):
    world.drive.limit(1300 * MB, Bin.LAST_UPLOAD)
    training = Training(world)
    training.run(10 * MINUTE)
    assert len(training.saves) == 1
    status = status_text(training.manager.status())
    assert "leave room for a last one" in status
    assert "Saves every" not in status
    assert training.manager.stop().runtime_cleanup == "verified"
    assert training.resumed_step() == training.step


def test_saves_at_rest_make_their_own_room(world):
    world.drive.limit(2200 * MB, Bin.LAST_VERSION)
    manager = world.manager(checkpoint_seconds=HOUR)
    for step in range(6):
        manager.run_cell(f"import random; weights = random.Random({step}).randbytes({500 * MB})")
        world.clock.advance(6 * MINUTE)
        assert world.drive.repository.listing().checkpoints[0].sequence == step + 1
    assert manager.stop().runtime_cleanup == "verified"


def test_a_first_save_of_frozen_weights_does_not_delay_the_next(world):
    training = Training(world, size=20 * MB)
    training.manager.run_cell(f"import random; frozen = random.randbytes({3758 * MB})")
    training.run(10 * MINUTE)
    assert training.manager.checkpoints().checkpoints[-1].session_size > 3758 * MB
    assert len(training.saves) >= 4
    assert max(training.gaps) < 3 * MINUTE


def test_frozen_weights_of_over_half_the_room_are_saved_once_they_are_seen_to_be_frozen(world):
    world.drive.limit(15 * GB, Bin.LAST_VERSION)
    training = Training(world, size=20 * MB)
    training.manager.run_cell(f"import random; frozen = random.randbytes({8 * GB})")
    training.run(10 * MINUTE)
    assert len(training.saves) >= 2
    assert "save_failed" not in {w.kind for w in training.manager.status().runtimes[0].warnings}


def test_variables_that_are_rewritten_slow_the_pace(world):
    training = Training(world, size=GB)
    training.run(HOUR)
    assert 5 <= len(training.saves) <= 6  # The first, and then 1 GB each at 4 GiB an hour.
